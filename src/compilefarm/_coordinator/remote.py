"""The `worker` route, from the parent's side: pack a job, send it, and act on what comes back."""

import functools
import logging
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._cache import functions
from .._cache.entry import Entry
from .._cache.sizes import format_size
from .._errors import Detour, printable, summary
from .._keys.key import Observer
from .._shipping import pickler
from .._workers import resources
from .._workers.machines import Seat
from .._workers.messages import Built, Died, Lost, Outcome, Raised, Refused, Task, TimedOut
from .._workers.outfit import Outfitter
from . import cached, history
from .coordinator import Next
from .job import Job
from .scheduler import Needs

if TYPE_CHECKING:
    from .batch import Batch

_UNUSUALLY_LONG = 300  # Seconds.
_MOST_LOSSES = 3  # A job that was on this many lost machines may be why they were lost.
_HINT = "`compilefarm explain` shows the lines that make it slow."
_DOING = {"unpack": "unpickling it", "trace": "tracing", "lower": "lowering", "compile": "compiling"}


def prepare(batch: "Batch", observer: Observer, jobs: Sequence[Job]) -> "dict[Job, Errand]":
    options = batch.options
    by_function = defaultdict(list)
    for job in jobs:
        by_function[id(job.jitted)].append(job)
    keep = options.background or options.retrace == "verify"
    outfitter = functools.cache(
        lambda: Outfitter(observer, batch.store.root and batch.store.folder, options.background, keep)
    )
    errands: dict[Job, Errand] = {}
    for group in by_function.values():
        try:
            _pack(batch, outfitter(), group, errands)
        except Detour as detour:
            for job in group:
                try:
                    if len(group) == 1:
                        raise
                    _pack(batch, outfitter(), [job], errands)  # The fault may lie in one signature alone.
                except Detour:
                    batch.go_local(job, str(detour))
    return {job: errands[job] for job in jobs if job in errands}


def _pack(batch: "Batch", outfitter: Outfitter, jobs: list[Job], errands: "dict[Job, Errand]") -> None:
    for job, (task, gpus) in zip(jobs, outfitter.tasks(jobs, batch.options.timeout), strict=True):
        needs = Needs(memory=resources.WORKER_MEMORY, gpus=gpus, urgency=batch.options.urgency, kind=task.kind)
        parts = {}
        if batch.store.root is None:
            job.reason = "there is no cache"
        else:
            parts, last = history.labelled_parts(job, batch.surroundings), history.recall(batch.store, job)
            job.reason = job.reason or history.explain(last, parts)
            needs = needs._replace(seconds=last.seconds, memory=last.memory) if last else needs
        errands[job] = Errand(batch, job, task, needs, parts)


class Errand:
    """One job's trips to a worker."""

    def __init__(self, batch: "Batch", job: Job, task: Task, needs: Needs, parts: dict[str, str]) -> None:
        self._batch, self._job, self._task, self.needs, self._parts = batch, job, task, needs, parts
        self._is_abandoned = self._has_killed_a_worker = self._has_hinted = False
        self._losses = 0
        self._began: float | None = None
        self._first_attempt: float | None = None

    def again(self) -> "Errand":
        self._job.stage = "queued"
        return Errand(self._batch, self._job, self._task, self.needs, self._parts)

    def abandon(self) -> None:
        self._is_abandoned = True

    def attempt(self, seat: Seat) -> Next:
        batch, job = self._batch, self._job
        self._first_attempt = self._first_attempt or time.monotonic()
        try:
            with batch.store.lock(job.key, wait=False) as is_ours:
                if not is_ours and time.monotonic() - self._first_attempt < (self._task.timeout or float("inf")):
                    return Next.LATER
                if not self._has_killed_a_worker and (hit := cached.look_up(batch, job)):
                    cached.load(batch, *hit)
                    return Next.DONE
                job.route = "worker"
                self._began = None
                outcome = seat.run(self._task, self._on_stage, fresh=self._has_killed_a_worker)
                self._record(outcome)
                if self._is_abandoned:
                    return Next.DONE
                if isinstance(outcome, Died) and not self._has_killed_a_worker:
                    self._has_killed_a_worker = True
                    batch.advance(job, "queued")
                    return Next.ALONE
                if seat.elsewhere and self._must_move(outcome, seat.elsewhere):
                    batch.advance(job, "queued")
                    return Next.ELSEWHERE
                self._receive(outcome)
        except Detour as detour:
            self._go_local(str(detour))
        except Exception as error:  # This thread is the job's only hope of ending.
            batch.finish(job, error)
        return Next.DONE

    def _must_move(self, outcome: Outcome, machine: str) -> bool:
        """Whether what another machine said is no answer for this process. The job may then be tied to this one."""
        self._losses += isinstance(outcome, Lost)
        match outcome:
            case Lost() if self._losses >= _MOST_LOSSES:
                doubt = f"{self._losses} machines were lost while they had it"
            case Lost() | Refused(unfit=True):
                return True
            case Refused():
                assert self._job.snapshot
                self._job.was_compiled = outcome.compiled
                doubt = f"on {machine}, {outcome.explained(self._job.snapshot.parts)}"
            case Built(unrepeatable=str(unseen)):
                doubt = f"{unseen}, which may give something else on {machine}"
            case Built() | Raised() if differing := self._batch.checker.broken(outcome.dependencies, []):
                doubt = f"{differing} is not the same on {machine}"
            case _:
                return False
        if self._batch.coordinator.why_none_here:
            raise Detour(doubt)
        self._job.reason, self.needs = doubt, self.needs._replace(kind=None)
        return True

    def _on_stage(self, stage: str) -> None:
        if self._is_abandoned:
            return
        self._began = self._began or time.perf_counter()
        if stage != self._job.stage:
            self._batch.advance(self._job, stage)
        if time.perf_counter() - self._began > _UNUSUALLY_LONG and not (self._has_hinted or self.needs.urgency):
            self._has_hinted = True
            message = f"{self._job.label}: still {_DOING[stage]} after {_UNUSUALLY_LONG:g} s. {_HINT}"
            logging.getLogger("compilefarm").warning("%s", printable(message))

    def _record(self, outcome: Outcome) -> None:
        now = time.perf_counter()
        phases = outcome.seconds if isinstance(outcome, Built) else {"unused": now - (self._began or now)}
        start = now - sum(phases.values())
        for phase, seconds in phases.items():
            self._job.record(phase, start, seconds, in_worker=True)
            start += seconds

    def _go_local(self, reason: str, error: BaseException | None = None) -> None:
        if self._has_killed_a_worker:
            message = f"{self._job.label}: it killed a worker, so it will not be tried in this process, and {reason}."
            self._batch.finish(self._job, error or RuntimeError(message))
        else:
            self._batch.go_local(self._job, reason, error)

    def _receive(self, outcome: Outcome) -> None:
        batch, job = self._batch, self._job
        assert job.snapshot
        match outcome:
            case Built():
                self._built(outcome)
            case Refused(compiled=compiled, dependencies=dependencies):
                job.was_compiled, job.dependencies = compiled, dependencies or {}
                self._go_local(outcome.explained(job.snapshot.parts))
            case Raised(final=True):
                batch.finish(job, self._error(outcome))
            case Raised():
                self._go_local(f"it raised in a worker ({outcome.summary})", self._error(outcome))
            case Died(how, stage, memory):
                job.is_workers_fault = True
                remedy = "Try workers=1, or more memory." if "SIGKILL" in how else "Plain jax.jit may crash on it too."
                size = f" at {format_size(memory)}" if memory else ""
                message = f"{job.label}: its worker {how}{size} while {_DOING[stage]}, on a second try, alone. {remedy}"
                batch.finish(job, RuntimeError(message))
            case TimedOut(stage):
                job.is_workers_fault = True
                message = f"{job.label}: still {_DOING[stage]} after its timeout of {self._task.timeout:g} s."
                batch.finish(job, TimeoutError(f"{message} {_HINT}"))

    def _built(self, built: Built) -> None:
        batch, job = self._batch, self._job
        assert job.snapshot
        memos = {name: found for name, found in built.dependencies.items() if name.startswith("memo:")}
        job.was_compiled = built.compiled
        job.route, job.peak_memory = "worker" if built.compiled else "retraced", built.peak_memory
        batch.store.complaints |= dict.fromkeys(built.complaints)
        header: dict[str, Any] = {
            "name": job.label,
            "program": built.program_key,
            "dependencies": built.dependencies,
            "imports": built.imports,
            "seconds": built.seconds["trace"] + built.seconds["lower"],
        }
        entry = Entry.of(header, built.wiring)
        if built.unrepeatable:
            job.reason = f"{built.unrepeatable}, so it is traced every time"
        else:
            functions.add(batch.store, job.key, entry)
        if self._parts:
            seconds = built.program.header["seconds"] + header["seconds"]
            history.remember(batch.store, job, history.Build(self._parts, seconds, built.peak_memory))
        if differing := batch.checker.broken(memos, job.snapshot.fingerprint.objects):
            raise Detour(f"{differing} is not what a worker computes")
        batch.warnings += [functools.partial(_warn_again, *warning) for warning in built.warnings]
        cached.load(batch, job, entry, built.program)

    def _error(self, raised: Raised) -> BaseException:
        assert self._job.snapshot
        try:
            error: BaseException = pickler.loads(raised.error, known=self._job.snapshot.fingerprint.objects)
            summary(error)
        except Exception:
            error = RuntimeError(raised.summary)
        BaseException.add_note(error, f"{self._job.label} raised this in a worker:\n{raised.traceback}")
        return error


_shown: dict[object, object] = {}


def _warn_again(module: str, name: str, message: str, file: str, line: int) -> None:
    category = getattr(sys.modules.get(module), name, UserWarning)
    warnings.warn_explicit(message, category, file, line, registry=_shown)  # type: ignore[arg-type]
