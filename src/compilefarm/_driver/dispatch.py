"""One job's trips to workers, on the thread of whichever slot takes it."""

import functools
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import printable, summary
from .._executors.machines import WorkerSlot
from .._executors.messages import Built, Counted, Died, Lost, Outcome, Raised, Refused, TimedOut
from .._executors.pool import Next
from .._reasons import Code, Fallback, Reason
from .._shipping import pickler
from .._shipping.unpickling import UnpickleContext
from .._steps.look_up import look_up
from .._steps.publish import publish
from .._steps.values import Found, Result, Span
from .._storage.sizes import format_size
from . import history
from .pipeline import Plan, route

if TYPE_CHECKING:
    from .batch import Batch

_UNUSUALLY_LONG = 300  # Seconds.
_MOST_LOSSES = 3  # A job that was on this many lost machines may be why they were lost.
_HINT = "`compilefarm explain` shows the lines that make it slow."
_DOING = {"unpack": "unpickling it", "trace": "tracing", "lower": "lowering", "compile": "compiling"}


class Trip(NamedTuple):
    """What came of it. With nothing found and no error in the result, the job is to be traced here."""

    result: Result
    found: Found | None = None
    census: Any = None
    spans: tuple[Span, ...] = ()
    compiled: bool = False  # A worker ran XLA for it, whether or not the executable can be used.
    raised: BaseException | None = None  # In the worker, where the fault may have been the copy's.
    dependencies: dict[str, str] = {}  # noqa: RUF012  (Of a trace that was refused. Nothing writes to it.)
    warnings: tuple[Callable[[], None], ...] = ()


class Dispatch:
    def __init__(self, batch: "Batch", plan: Plan, on_stage: Callable[[str], None]) -> None:
        assert plan.keyed and plan.order
        self._batch, self._request, self._keyed, self._on_stage = batch, plan.request, plan.keyed, on_stage
        self._task, self.needs, self._parts = plan.order
        self._store, self._result = batch.store(plan.request), Result(plan.request.label, "worker", plan.reason)
        self._spans: list[Span] = []
        self._has_killed_a_worker = self._has_hinted = False
        self._losses = 0
        self._began: float | None = None
        self._first_attempt: float | None = None

    def attempt(self, slot: WorkerSlot) -> "Next | Trip":
        self._first_attempt = self._first_attempt or time.monotonic()
        try:
            if self._task.only_counts:
                trip = self._build(slot)
            else:
                with self._store.lock(self._keyed.key, wait=False) as is_ours:
                    if not is_ours and time.monotonic() - self._first_attempt < (self._task.timeout or float("inf")):
                        return Next.LATER
                    trip = self._built_meanwhile() or self._build(slot)
        except Fallback as fallback:
            trip = self._hand_back(fallback.reason)
        if isinstance(trip, Next):
            self._on_stage("queued")
            return trip
        self._store.note_write()
        self._store.trim(self._batch.purpose.writes_per_trim)
        return trip._replace(spans=tuple(self._spans))

    def _built_meanwhile(self) -> Trip | None:
        found = None if self._has_killed_a_worker else look_up(self._keyed, self._store, self._batch.checker)
        return Trip(Result(self._request.label), found) if isinstance(found, Found) else None

    def _build(self, slot: WorkerSlot) -> "Next | Trip":
        self._began = None
        outcome = slot.run(self._task, self._note_stage, fresh=self._has_killed_a_worker)
        self._record(outcome)
        if isinstance(outcome, Died) and not self._has_killed_a_worker:
            self._has_killed_a_worker = True
            return Next.ALONE
        if slot.elsewhere and self._must_move(outcome, slot.elsewhere):
            return Next.ELSEWHERE
        return self._receive(outcome)

    def _must_move(self, outcome: Outcome, machine: str) -> bool:
        """Whether what another machine said is no answer for this process. The job may then be tied to this one."""
        self._losses += isinstance(outcome, Lost)
        match outcome:
            case Lost() if self._losses >= _MOST_LOSSES:
                doubt = Reason(Code.MACHINES_LOST, str(self._losses))
            case Lost() | Refused(unfit=True):
                return True
            case Refused():
                doubt = Reason(Code.MACHINE_REFUSED, machine, str(outcome.explained(self._keyed.snapshot.parts)))
            case Built() if unseen := outcome.evidence.unrepeatable:
                doubt = Reason(Code.MACHINE_UNSEEN, unseen, machine)
            case Built() | Raised() if differing := self._batch.checker.broken(outcome.evidence.dependencies, []):
                doubt = Reason(Code.MACHINE_DIFFERS, differing, machine)
            case _:
                return False
        if self._batch.pool.why_none_here:
            raise Fallback(*doubt)
        self._result, self.needs = self._result._replace(reason=doubt), self.needs._replace(kind=None)
        return True

    def _note_stage(self, stage: str) -> None:
        self._began = self._began or time.perf_counter()
        self._on_stage(stage)
        if time.perf_counter() - self._began > _UNUSUALLY_LONG and not (self._has_hinted or self.needs.urgency):
            self._has_hinted = True
            message = f"{self._request.label}: still {_DOING[stage]} after {_UNUSUALLY_LONG:g} s. {_HINT}"
            logging.getLogger("compilefarm").warning("%s", printable(message))

    def _record(self, outcome: Outcome) -> None:
        now = time.perf_counter()
        phases = outcome.seconds if isinstance(outcome, Built) else {"unused": now - (self._began or now)}
        start = now - sum(phases.values())
        for phase, seconds in phases.items():
            self._spans.append(Span(phase, start, seconds, True, threading.get_ident()))
            start += seconds

    def _receive(self, outcome: Outcome) -> Trip:
        label = self._request.label
        error: BaseException
        match outcome:
            case Built():
                return self._accept(outcome)
            case Counted(census, evidence):
                unseen = evidence.unrepeatable and Reason(Code.UNREPEATABLE, evidence.unrepeatable)
                return Trip(self._result._replace(reason=unseen or self._result.reason), census=census)
            case Refused():
                trip = self._hand_back(outcome.explained(self._keyed.snapshot.parts))
                return trip._replace(compiled=outcome.compiled, dependencies=outcome.dependencies or {})
            case Raised(would_harm_the_caller=True):
                return Trip(self._result._replace(error=self._error(outcome)))
            case Raised():
                return self._hand_back(Reason(Code.RAISED, outcome.summary), self._error(outcome))
            case Died(how, stage, memory):
                remedy = "Try workers=1, or more memory." if "SIGKILL" in how else "Plain jax.jit may crash on it too."
                size = f" at {format_size(memory)}" if memory else ""
                error = RuntimeError(
                    f"{label}: its worker {how}{size} while {_DOING[stage]}, on a second try, alone. {remedy}"
                )
            case TimedOut(stage):
                error = TimeoutError(
                    f"{label}: still {_DOING[stage]} after its timeout of {self._task.timeout:g} s. {_HINT}"
                )
        return Trip(self._result._replace(error=error, crashed_or_timed_out=True))

    def _hand_back(self, reason: Reason, raised: BaseException | None = None) -> Trip:
        result = self._result._replace(reason=reason)
        if self._has_killed_a_worker:
            message = f"{result.label}: it killed a worker, so it will not be tried in this process, and {reason}."
            result = result._replace(error=raised or RuntimeError(message))
        return Trip(result, raised=raised)

    def _accept(self, built: Built) -> Trip:
        found, (artifact, evidence) = Found(built.artifact, built.evidence), built[:2]
        result = self._result._replace(route=route("worker", built.compiled), peak_memory=built.peak_memory)
        self._store.complaints |= dict.fromkeys(built.complaints)
        if evidence.unrepeatable:
            result = result._replace(reason=Reason(Code.UNREPEATABLE, evidence.unrepeatable))
        else:
            publish(self._keyed.key, result.label, found, self._store)
        if self._parts:
            seconds = artifact.program.header["seconds"] + evidence.seconds
            history.remember(self._store, self._request, history.Build(self._parts, seconds, built.peak_memory))
        memos = {name: held for name, held in evidence.dependencies.items() if name.startswith("memo:")}
        if differing := self._batch.checker.broken(memos, self._keyed.objects):
            return self._hand_back(Reason(Code.MEMO_DIFFERS, differing))._replace(compiled=built.compiled)
        again = tuple(functools.partial(_warn_again, *warning) for warning in evidence.warnings)
        return Trip(result, found, compiled=built.compiled, warnings=again)

    def _error(self, raised: Raised) -> BaseException:
        try:
            error: BaseException = pickler.loads(
                raised.error, UnpickleContext(may_make_classes=False), self._keyed.objects
            )
            summary(error)
        except Exception:
            error = RuntimeError(raised.summary)
        BaseException.add_note(error, f"{self._request.label} raised this in a worker:\n{raised.traceback}")
        return error


_shown: dict[object, object] = {}


def _warn_again(module: str, name: str, message: str, file: str, line: int) -> None:
    category = getattr(sys.modules.get(module), name, UserWarning)
    warnings.warn_explicit(message, category, file, line, registry=_shown)  # type: ignore[arg-type]
