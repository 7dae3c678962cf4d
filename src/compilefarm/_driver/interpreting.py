"""Answers traced calls with the interpreter, until a program turns out to be hot and has an executable."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .. import _process
from .._digest import digest
from .._errors import log_ignored
from .._interpreter import allowance
from .._interpreter.plan import Planner
from .._interpreter.table import NoRule
from .._jax import capabilities, context, executing, jits
from .._jax.compiling import Provider
from .._jax.executing import Call
from .._signals import letting_signals_through
from .._storage import verdicts
from .._storage.store import Store
from .._unmocked import time
from .tally import Count, Tally

if TYPE_CHECKING:
    from .last_run import LastRun
    from .switching import Switch

_POLL = 1e-4  # Seconds.
_NOISE = 5e-3  # A shorter run counts by its estimate, so that the same programs turn hot in every run.


class Owner(Protocol):
    tally: Tally

    def settle(self) -> None: ...
    def tell(self, complaint: str) -> None: ...


class _Program:
    """What has become of one jaxpr. It must not hold the jaxpr."""

    def __init__(self, planner: Planner | None) -> None:
        self.planner = planner  # None once it is left to XLA.
        self.spent: float | None = None  # The first call does not count, since it pays for checks and imports.
        self.switch: Switch | None = None


class Interpreter:
    """Under "exact" a hot program is compiled on the spot. Under "all" calls go on while it compiles elsewhere."""

    def __init__(
        self, store: Store, mode: str, owner: Owner, last_run: "LastRun | None", provider: Provider | None = None
    ) -> None:
        """`provider` supplies the programs that are left to XLA, in place of the process's own."""
        self._store, self._owner, self._last_run, self._provider = store, owner, last_run, provider
        self._is_exact = mode == "exact"
        self._programs: weakref.WeakKeyDictionary[Any, _Program] = weakref.WeakKeyDictionary()
        self._sending = threading.RLock()

    @letting_signals_through
    def __call__(self, call: Call) -> Any:
        """The call's answer, or else what supplies its executable."""
        if (program := self._program(call)) is None:
            return self._provider
        if answer := self._answer(call, program, functools.partial(self._is_time_to_switch, call, program)):
            return answer
        switch, program.planner, program.switch = program.switch, None, None
        return (switch and switch.provider()) or self._provider

    @letting_signals_through
    def until(self, has_arrived: Callable[[], bool], call: Call) -> Any:
        """The answer to a call whose executable is on its way already, or None if it has to wait for that."""
        program = self._program(call)
        return program and self._answer(call, program, lambda _: has_arrived())

    def _program(self, call: Call) -> _Program | None:
        if verdicts.is_probing():
            return None
        self._owner.settle()
        if capabilities.why_not("interpreter"):
            return None
        return self._programs.get(call.jaxpr) or self._programs.setdefault(call.jaxpr, _Program(self._planner(call)))

    def _planner(self, call: Call) -> Planner | None:
        if self._is_exact:
            watcher = jits.watcher()
            # Some versions of JAX do not take a donated array that NumPy has a view of, and that cannot be seen.
            if call.donated or not executing.has_usual_arithmetic() or (watcher and watcher.wants_an_executable()):
                return None
        try:
            with np.errstate(all="ignore"), _process.collector_paused():
                planner = Planner(call.jaxpr, self._is_exact) if call.placement() else None
        except Exception:
            log_ignored(f"planning {call.name}")
            return None
        if not planner or not planner.plan.cost.is_worth_interpreting(self._is_exact):
            return None
        return planner if not self._is_exact or verdicts.interpreter_is_exact(self._store, self._owner.tell) else None

    def _answer(self, call: Call, program: _Program, should_stop: Callable[[float], bool]) -> Any:
        """`should_stop` is given the seconds that a hot call has taken so far. A run has no effects, so it may stop."""
        if (planner := program.planner) is None:
            return None
        cost, started = planner.plan.cost, time.perf_counter()
        left = cost.allowance(self._is_exact) - (program.spent or 0)
        if program.spent is None and self._last_run and self._last_run.is_noted(_as_hot(call)):
            left = 0

        def on_overrun() -> None:
            if should_stop(time.perf_counter() - started):
                raise NoRule("its executable is to serve")

        try:
            if (left <= 0 or program.switch) and should_stop(0):
                return None
            if (placement := call.placement()) is None:
                return None
            while not call.is_ready():  # XLA would not have the caller wait at all, so this must not wait for ever.
                if time.perf_counter() - started > cost.to_compile:
                    _note_that_it_could_be_interpreted()
                    return None
                time.sleep(_POLL)
            started = time.perf_counter()
            with np.errstate(all="ignore"), allowance.limited(left, on_overrun):
                answer = call.answer(planner.plan(*call.values()), placement)
        except Exception:
            log_ignored(f"interpreting {call.name}")
            return None
        seconds = time.perf_counter() - started
        if program.spent is None:
            program.spent = 0
            self._owner.tally.count(Count(interpreted=1))
        else:
            program.spent += call.OVERHEAD + (seconds if seconds > _NOISE else cost.seconds)
        return answer

    def _is_time_to_switch(self, call: Call, program: _Program, seconds: float) -> bool:
        """For a program that is hot. Under "all", the first time starts its compile."""
        with self._sending:
            if (planner := program.planner) is None:
                return True
            cost = planner.plan.cost
            if not program.switch:
                if not planner.has_its_constants():  # Only the interpreter still has them as the first call had.
                    program.spent = -math.inf
                    return seconds > 0
                if self._last_run:
                    self._last_run.note(_as_hot(call))
                if self._is_exact:
                    _note_that_it_could_be_interpreted()
                    return True
                from .switching import Switch  # A program with nothing hot never pays for importing this.

                program.switch = Switch(call, cost, self._store, self._owner)
            return program.switch.has_arrived() or (program.switch.has_failed and seconds > cost.to_compile)


def _note_that_it_could_be_interpreted() -> None:
    """Such an eager operation is quick to trace, so no worker is started to certify a key for it."""
    if watcher := jits.watcher():
        watcher.could_be_interpreted = context.is_outermost()


def _as_hot(call: Call) -> str:
    """A note for the next run, which outlasts most edits."""
    types = [(aval.shape, aval.dtype, aval.weak_type) for aval in (*call.jaxpr.in_avals[:8], *call.jaxpr.out_avals[:8])]
    equations = call.jaxpr.eqns if len(call.jaxpr.eqns) < 3 else ()  # These tell one eager slice from another.
    given = [value for each in equations for value in each.params.values() if type(value) is tuple]
    return digest(f"hot {call.name} {types} {[item for value in given for item in value if type(item) is int]}")
