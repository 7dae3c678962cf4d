"""Takes a hot program to an executable while its calls are interpreted: from the cache, a thread or a worker."""

import functools
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .._errors import log_ignored
from .._executors import pool as pools
from .._executors import resources, tasks
from .._executors.machines import WorkerSlot
from .._executors.messages import Died, Offer, Raised
from .._executors.pool import Next
from .._executors.scheduler import Needs
from .._executors.threads import compilers
from .._fingerprint.target import program_keys
from .._interpreter.allowance import Cost
from .._jax import compiling
from .._jax.compiling import Program, Provider
from .._jax.executing import Call
from .._storage import programs
from .._storage.entry import Entry
from .._storage.store import Store
from .._unmocked import time
from .tally import Count

if TYPE_CHECKING:
    from .interpreting import Owner

# A compile on a thread cannot be killed, and exit has to wait for it. So only the smallest programs get one.
_MOST_EQUATIONS_FOR_A_THREAD = 100
# A compile has far overrun after this many times its estimate, and this many seconds more.
_OVERRUN, _GRACE = 4, 2


class _WorkerLost(Exception):
    """The compile might take this process down as well."""


class _Attempt:
    """One program's compile in a worker. Its value is an entry, or None if only this process can compile it."""

    def __init__(self, program: Program, store: Store, cost: Cost) -> None:
        self._key, self._store, self._task = (
            program_keys(program.parts(compiling.wants_names_in_keys()))[0],
            store,
            tasks.of_program(program.name, program.pack()),
        )
        self.needs = Needs(cost.to_compile, resources.WORKER_MEMORY)
        self.started: float | None = None

    def attempt(self, slot: WorkerSlot) -> Next | Entry | None:
        with self._store.lock(self._key, wait=False) as is_ours:
            if not is_ours:
                return Next.LATER
            if entry := programs.find(self._store, self._key):
                return entry
            outcome: Any = slot.run(self._task, self._note_stage)
            if isinstance(outcome, Died) or (isinstance(outcome, Raised) and outcome.would_harm_the_caller):
                raise _WorkerLost(outcome.how if isinstance(outcome, Died) else "ran out of memory")
            if entry := outcome.program if isinstance(outcome, Offer) else None:
                self._store.write(programs.KIND, self._key, entry)
                self._store.share(programs.KIND, self._key)
                self._store.trim()
            return entry

    def _note_stage(self, stage: str) -> None:
        """A worker that is slow to start says nothing about the program, so the clock starts with the compile."""
        if stage == "compile" and not self.started:
            self.started = time.monotonic()


class Switch:
    """It lowers the program at once. All else happens while the caller goes on."""

    def __init__(self, call: Call, cost: Cost, store: Store, owner: "Owner") -> None:
        self._name, self._cost, self._store, self._owner = call.name, cost, store, owner
        self._pool = pools.shared(resources.requested_workers(None))
        self._program, self._loaded, self.has_failed = call.program(), None, False
        self._compiles: list[Future[Any]] = []
        self._watched: _Attempt | None = None  # The compile that is to be raced if it overruns.
        self._is_unfinished = False
        is_small = cost.equations <= _MOST_EQUATIONS_FOR_A_THREAD
        if self._program.needs_jax() or self._is_cached(self._program):
            return
        self._is_unfinished = True
        self._rival = None if is_small else self._program.with_fast_preset()
        if self._rival and self._is_cached(self._rival):
            self._compiles.append(compilers.submit(self._compile_here, self._rival))
        elif is_small or self._pool.why_none_here:
            self._compiles.append(compilers.submit(self._compile_here, self._program))
        else:
            self._watched = self._send(self._program)
        owner.tally.count(Count(unfinished=1))

    def _is_cached(self, program: Program) -> bool:
        return bool(programs.obtain(self._store, program_keys(program.parts(compiling.wants_names_in_keys()))))

    def _send(self, program: Program) -> _Attempt:
        self._compiles.append(future := self._pool.submit(attempt := _Attempt(program, self._store, self._cost)))
        future.add_done_callback(
            lambda done: self._count(None if done.cancelled() or done.exception() else done.result())
        )
        return attempt

    def _compile_here(self, program: Program) -> Any:
        supplier = programs.Supplier(self._store, self._name)
        loaded = supplier(program)
        if supplier.entry and not supplier.was_cached:
            self._store.share(programs.KIND, supplier.key)
        elif supplier.entry:
            compiling.serialize_as(loaded, supplier.entry.body)
        self._count(supplier.entry)
        return loaded

    def _count(self, entry: Entry | None) -> None:
        if entry:
            self._finish(Count(compiles=1, compiling=entry.header["seconds"]))

    def _finish(self, count: Count) -> None:
        if self._is_unfinished:
            self._is_unfinished = False
            self._owner.tally.count(count + Count(unfinished=-1))

    def has_arrived(self) -> bool:
        for future in [future for future in self._compiles if future.done()]:
            self._compiles.remove(future)
            self._take(future)
        started = self._watched and self._watched.started
        if started and self._rival and time.monotonic() - started > _GRACE + _OVERRUN * self._cost.to_compile:
            self._watched, _ = None, self._send(self._rival)
        return not self._compiles and not self.has_failed

    def _take(self, future: "Future[Any]") -> None:
        loaded = None
        try:
            if isinstance(loaded := future.result(), Entry):
                entry, loaded = loaded, None
                compiling.serialize_as(loaded := self._program.load(entry.body()), entry.body)
        except _WorkerLost as lost:
            if not self._compiles:
                self.has_failed = True
                self._owner.tell(f"{self._name} stays interpreted, since the worker that was compiling it {lost}.")
        except Exception:  # XLA serializes some executables that it cannot load. JAX reports any other error again.
            log_ignored(f"compiling {self._name}")
        self._loaded, self._watched = self._loaded or loaded, None
        while loaded and self._compiles:
            self._compiles.pop().cancel()

    def provider(self) -> Provider | None:
        """Waits for the executable. None if it is to be got in the usual way."""
        while not self.has_arrived() and self._compiles:
            futures.wait(self._compiles, 0.1, futures.FIRST_COMPLETED)
        if not self._loaded:
            self._finish(Count())
        return functools.partial(_if_same, self._program, self._loaded) if self._loaded else None


def _if_same(expected: Program, loaded: Any, program: Program) -> Any:
    """A call with other devices or options has another program for the same jaxpr."""
    is_same = program.module is expected.module or program.module_digest == expected.module_digest
    has_same_options = compiling.digest_options(program.options) == compiling.digest_options(expected.options)
    return loaded if is_same and has_same_options and program.devices == expected.devices else None
