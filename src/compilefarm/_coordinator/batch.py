"""The jobs of one request: sorts them onto routes, and waits for them."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._cache.store import Store
from .._errors import Detour
from .._jax import capabilities
from .._jax.context import Context
from .._keys import key
from .._keys.dependencies import Checker, random_states
from .._keys.key import Observer
from . import cached, coordinator, history, local
from .coordinator import Coordinator
from .job import UNSETTLED, Job
from .scheduler import Urgency


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    retrace: str = "auto"
    salt: str | None = None
    background: bool = False
    # False only fills the cache, and keeps no executable in this process.
    loads: bool = True
    urgency: Urgency = Urgency.WANTED
    # If set, compiling is forbidden, and this gives the error for a job that would have to.
    forbid: Callable[[Job], Exception] | None = None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage. One full collection costs as much as a hundred hits."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Batch:
    def __init__(self, jobs: Sequence[Job], store: Store, farm: Coordinator, options: Options) -> None:
        self.jobs, self.store, self.options = jobs, store, options
        self.coordinator = farm
        self.checker = Checker()
        self.warnings: list[Callable[[], None]] = []
        self.is_cancelled = False
        self._changed = threading.Condition()
        self._errands: dict[Job, Any] = {}
        self._position = {job: position for position, job in enumerate(jobs)}
        self._for_here: dict[Job, BaseException | None] = {}
        self._settled = 0
        self._unfinished = len(jobs)
        self._writes = 0

    def start(self) -> None:
        """Take each job's snapshot and set it on its way. Nothing is traced here until all the snapshots are taken."""
        if not any(job.signature for job in self.jobs):
            for job in self.jobs:
                self.go_local(job, job.reason)
        else:
            self._route_all()
        if self.options.background:
            self._trace_here(self._take_all(), late=False)
        self._warn()

    def _route_all(self) -> None:
        self.context = Context.current()
        self.surroundings = key.surroundings(self.options.salt)
        self.random_states = random_states() if self.options.background else None
        observer = Observer(self.context)
        hits: list[cached.Hit] = []
        misses: list[Job] = []
        with collector_paused():
            for job in self.jobs:
                try:
                    self._route(job, observer, hits, misses)
                except Detour as detour:
                    self.go_local(job, str(detour))
            self.absent = frozenset(observer.graph.bindings.absent)
            if misses:
                from . import remote  # A request that only hits never pays for importing this.

                self._errands = remote.prepare(self, observer, misses)
        if self.options.retrace == "verify":
            local.trace_for_verifying(self)
        for hit in hits:
            cached.load(self, *hit)
        if misses:
            self.coordinator.submit([errand for job, errand in self._errands.copy().items() if not job.is_done])

    def _route(self, job: Job, observer: Observer, hits: "list[cached.Hit]", misses: list[Job]) -> None:
        if job.signature is None:
            raise Detour(job.reason)
        job.context = self.context
        if self.options.retrace == "always":
            raise Detour('retrace is "always"')
        with job.timing("key"):
            job.snapshot = observer.snapshot(job.jitted, job.signature)
            job.key = key.function_key(job.snapshot, self.surroundings)
            hit = cached.look_up(self, job)
        if hit and hit.is_large and self.options.retrace != "verify":
            cached.load(self, *hit)
        elif hit:
            hits.append(hit)
        elif reason := self.coordinator.why_no_workers or capabilities.lacking("jit_hook"):
            raise Detour(history.because(self.store, job, self.surroundings, reason))
        elif self.options.forbid:
            job.reason = history.because(self.store, job, self.surroundings, "it is not in the cache")
            self.finish(job, self.options.forbid(job))
        else:
            if not misses:
                self.coordinator.warm_up()
            misses.append(job)

    def run(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Start, and wait. If the caller is interrupted, the work stops."""
        try:
            self.start()
            meanwhile()
            self.wait(self.jobs)
        except BaseException:
            self.cancel()
            raise

    @property
    def has_errands(self) -> bool:
        """Whether a job is on its way to a worker."""
        return bool(self._errands)

    def advance(self, job: Job, stage: str) -> None:
        with self._changed:
            job.stage = stage
            if self._for_here:
                self._changed.notify_all()

    def go_local(self, job: Job, reason: str, error: BaseException | None = None) -> None:
        """Queue a job to be traced here. `error` is what it raised in a worker, if that is why."""
        job.reason = reason
        if self.options.urgency:
            return self.finish(job, Detour(reason))
        with self._changed:
            job.stage, job.route = "local", "local"
            self._for_here[job] = error
            self._changed.notify_all()

    def finish(self, job: Job, error: BaseException | None = None) -> None:
        with self._changed:
            if job.is_done:
                return
            self._unfinished -= 1
            self._writes += job.route != "cached"
            # Trim before the last job is seen to be done, so that the cap holds when the caller goes on.
            if self._writes and (not self._unfinished or self._writes >= Store.WRITES_PER_TRIM):
                self._writes = 0
                self.store.trim()
            job.error, job.stage = error, "done"
            job.snapshot = job.lowered = job.example = None
            self._errands.pop(job, None)
            if self.options.background or self._for_here or not self._unfinished:
                self._changed.notify_all()

    def wait(self, jobs: Sequence[Job], block: bool = True) -> bool:
        """Whether these jobs are done. Whoever waits does the tracing that has to happen in this process."""
        for job in jobs if block and (self.options.background or len(jobs) == 1) else ():
            if errand := self._errands.get(job):
                self.coordinator.promote(errand)
        for job in jobs:
            while not job.is_done:
                with self._changed:
                    self._resume()
                    due = self._due(job)
                    if not due and not job.is_done:
                        if not block:
                            return False
                        self._changed.wait(0.5)
                self._pass_on_notices()
                self._trace_here(due, late=self.options.background)
        self._warn()
        return True

    def _resume(self) -> None:
        """Jobs that outlive their farm keep their snapshots, and go on when someone wants them."""
        if self._errands and not self.coordinator.is_usable:
            self.coordinator = coordinator.shared(self.coordinator.workers)
            self._errands = {
                job: errand.again() for job, errand in self._errands.items() if job.stage in (*UNSETTLED, "compile")
            }
            self.coordinator.submit(self._errands.values())

    def _due(self, awaited: Job) -> dict[Job, BaseException | None]:
        if self.options.background:
            return self._take_all() if awaited in self._for_here else {}
        if not self._for_here:
            return {}
        # Tracing here may have side effects, so it follows the order of the request.
        while self._settled < len(self.jobs) and self.jobs[self._settled].stage not in UNSETTLED:
            self._settled += 1
        return self._take_all(before=self._settled)

    def _take_all(self, before: float = float("inf")) -> dict[Job, BaseException | None]:
        with self._changed:
            due = sorted(
                (job for job in self._for_here if self._position[job] < before), key=self._position.__getitem__
            )
            return {job: self._for_here.pop(job) for job in due}

    def _trace_here(self, due: dict[Job, BaseException | None], late: bool) -> None:
        try:
            if late and due:
                local.fail_if_changed(self, due)
            for job in list(due):
                if not job.is_done:
                    local.build(self, job)
                del due[job]
        finally:
            with self._changed:
                self._for_here |= due  # After Ctrl-C, a later wait takes them up again.

    def cancel(self) -> None:
        self.is_cancelled = True
        self.coordinator.cancel(list(self._errands.values()))

    def warn(self, message: str) -> None:
        """Warn from the thread that waits, where the user's filters expect it."""
        self.warnings.append(functools.partial(warnings.warn, message, stacklevel=1))

    def _pass_on_notices(self) -> None:
        """At once, since a build on a cluster may go on for hours."""
        for notice in () if self.options.urgency else self.coordinator.new_notices():
            warnings.warn(notice, stacklevel=1)

    def _warn(self) -> None:
        self._pass_on_notices()
        for complaint in self.store.new_complaints():
            self.warn(complaint)
        while self.warnings and not self.options.urgency:
            self.warnings.pop(0)()
