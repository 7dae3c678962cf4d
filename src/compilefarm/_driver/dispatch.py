"""One job's trips to workers, on the thread of whichever slot takes it."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._errors import log_ignored, printable, summary
from .._executors import startups
from .._executors.host import HostSlot
from .._executors.machines import WorkerSlot
from .._executors.messages import Built, Counted, Died, Lost, Lowered, Offer, Outcome, Raised, Refused, TimedOut, Wants
from .._executors.pool import Next
from .._guards.guard import Evidence, Guard
from .._reasons import Code, Fallback, Reason
from .._shipping import pickler
from .._shipping.unpickling import UnpickleContext
from .._sizes import format_size
from .._steps.accept import accept
from .._steps.look_up import look_up
from .._steps.values import Found, Result, Span
from .._storage import programs
from .._storage.store import CacheWarning
from .._unmocked import time
from . import history
from .pipeline import Plan, Progress

if TYPE_CHECKING:
    from .batch import Batch

_UNUSUALLY_LONG = 300  # Seconds.
_MOST_LOSSES = 3  # A job that was on this many lost machines may be why they were lost.
_HINT = "`compilefarm explain` shows the lines that make it slow."
_DOING = {"unpack": "unpickling it", "trace": "tracing", "lower": "lowering", "compile": "compiling"}
_DOING["compile+write"] = _DOING["compile"]


class Dispatch:
    def __init__(self, batch: "Batch", plan: Plan, progress: Progress, on_stage: Callable[[str], None]) -> None:
        assert plan.keyed and plan.order
        self._batch, self._request, self._keyed, self._on_stage = batch, plan.request, plan.keyed, on_stage
        self._order, self._task, self.needs = plan.order, plan.order.task, plan.order.needs
        self._store, self._watch = batch.store(plan.request), plan.watch
        self._progress = progress._replace(found=None, result=Result(plan.request.label, "worker", plan.reason))
        self._has_killed_a_worker = self._has_hinted = False
        self._losses = 0
        self._began: float | None = None
        self._first_attempt: float | None = None

    def attempt(self, slot: WorkerSlot) -> Next | Progress:
        self._first_attempt = self._first_attempt or time.monotonic()
        try:
            if self._task.startup.gpus and not slot.elsewhere and (obstacle := startups.why_compile_here(False)):
                raise Fallback(*obstacle)  # No machine of the cluster would take it.
            if self._task.only_counts or self._task.startup.platform:
                return self._build(slot)
            with self._store.lock(self._keyed.key, wait=False) as is_ours:
                if not is_ours and time.monotonic() - self._first_attempt < (self._task.timeout or float("inf")):
                    return Next.LATER
                step = (self._may_look_again and self._built_meanwhile()) or self._build(slot)
        except Fallback as fallback:
            step = self._hand_back(fallback.reason)
        if isinstance(step, Next):
            self._on_stage("queued")
        self._store.note_write()
        self._store.trim(self._batch.purpose.writes_per_trim)
        return step

    @property
    def _may_look_again(self) -> bool:
        """An entry that was passed over for its state would be found again here, where that cannot be checked."""
        return not (self._has_killed_a_worker or self._task.avoided or self._order.has_passed_over_an_entry)

    def _built_meanwhile(self) -> Progress | None:
        found = look_up(self._keyed, self._store, self._batch.checker, checks_state=False)
        if not isinstance(found, Found):
            return None
        reason = self._progress.result.reason if self._progress.is_traced else None
        return self._progress._replace(found=found, result=Result(self._request.label, reason=reason))

    def _build(self, slot: WorkerSlot) -> Next | Progress:
        self._began = None
        outcome: Any = slot.run(
            self._task, self._note_stage, self._has_killed_a_worker or self._order.wants_a_new_worker
        )
        if isinstance(outcome, Wants):
            assert isinstance(slot, HostSlot)
            outcome = slot.tell(Offer(programs.obtain(self._store, outcome.program_keys)), self._note_stage)
        self._batch.pages.update(getattr(outcome, "pages", {}))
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
            case Built() | Raised() if differing := self._not_the_same(outcome.evidence):
                doubt = Reason(Code.MACHINE_DIFFERS, str(differing), machine)
            case _:
                return False
        if self._batch.pool.why_none_here:
            raise Fallback(*doubt)
        self._progress, self.needs = self._with(reason=doubt), self.needs._replace(kind=None)
        return True

    def _not_the_same(self, evidence: Evidence) -> Guard | None:
        return self._batch.checker.check(evidence, self._keyed.snapshot.fingerprint)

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
            self._watch.spans.append(Span(phase, start, seconds, True, threading.get_ident()))
            start += seconds

    def _with(self, **changes: Any) -> Progress:
        return self._progress._replace(result=self._progress.result._replace(**changes))

    def _receive(self, outcome: Outcome) -> Progress:
        label = self._request.label
        error: BaseException
        match outcome:
            case Built():
                return self._accept(outcome)
            case Lowered(certificate):
                return self._progress._replace(certificate=certificate)
            case Counted(survey, evidence, _):
                found = Found(None, evidence)  # type: ignore[arg-type]
                return self._progress._replace(survey=survey, found=found)
            case Refused():
                progress = self._hand_back(outcome.explained(self._keyed.snapshot.parts))
                is_compiled = progress.is_compiled or outcome.compiled
                return progress._replace(is_compiled=is_compiled, evidence=outcome.evidence)
            case Raised() if self._task.startup.gpus and "RESOURCE_EXHAUSTED" in outcome.summary:
                return self._hand_back(Reason(Code.EXCLUSIVE_DEVICE, "a GPU with so little memory left"))
            case Raised(would_harm_the_caller=True):
                return self._with(error=self._error(outcome))
            case Raised():
                progress = self._hand_back(Reason(Code.RAISED, outcome.summary), self._error(outcome))
                return progress._replace(evidence=outcome.evidence)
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
        return self._with(error=error, crashed_or_timed_out=True)

    def _hand_back(self, reason: Reason, raised: BaseException | None = None) -> Progress:
        if self._has_killed_a_worker:
            message = (
                f"{self._request.label}: it killed a worker, so it will not be tried in this process, and {reason}."
            )
            return self._with(reason=reason, error=raised or RuntimeError(message))
        return self._with(reason=reason)._replace(raised=raised, evidence=None)

    def _accept(self, built: Built) -> Progress:
        # A quick job has reported no stage, and must not look queued once it is stored. Later jobs wait for this stage.
        self._on_stage("compile+write")
        (artifact, evidence), key, label = built[:2], self._keyed.key, self._request.label
        found, progress = Found(artifact, evidence), self._with(peak_memory=built.peak_memory)
        self._store.complaints |= dict.fromkeys(built.complaints, CacheWarning)
        accept(evidence, key, label, self._store, artifact, self._batch.pages)
        if self._order.parts:
            seconds = artifact.program.header["seconds"] + evidence.seconds
            build = history.Build(self._order.parts, seconds, built.peak_memory)
            history.remember(self._store, self._order.history_index, label, build)
        is_compiled = progress.is_compiled or built.compiled
        return progress._replace(
            found=found, is_traced=True, is_compiled=is_compiled, is_from_a_new_worker=built.is_first
        )

    def _error(self, raised: Raised) -> BaseException:
        try:
            error: BaseException = pickler.loads(
                raised.error, UnpickleContext(may_make_classes=False), self._keyed.objects
            )
            summary(error)
        except Exception:
            log_ignored("unpickling a worker's exception")
            error = RuntimeError(raised.summary)
        BaseException.add_note(error, f"{self._request.label} raised this in a worker:\n{raised.traceback}")
        return error
