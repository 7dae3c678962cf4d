"""The jobs of one request: keys them, looks them up, hands them to a driver, and waits for them."""

import collections
import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from .._executors import pool as pools
from .._executors.pool import PoolClosed, WorkerPool
from .._executors.scheduler import Urgency
from .._jax import capabilities
from .._keys.dependencies import Checker, random_states
from .._keys.snapshot import Observer
from .._reasons import Code, Fallback, Reason
from .._steps.key import key
from .._steps.look_up import look_up
from .._steps.values import Found, Request, Stopwatch
from .._storage.store import WRITES_PER_TRIM, CacheOption, Store, resolve_folder
from . import history, pipeline
from .driver import Course, Driver, Elsewhere, Here
from .job import Job
from .pipeline import Plan

if TYPE_CHECKING:
    from .dispatch import Trip

_TICK = 0.5
_LARGE = 1 << 14  # Bytes, compressed. Loading a smaller program beside Python code only fights for the GIL.


class Purpose(NamedTuple):
    """What the caller wants of a batch, whatever the user's options are."""

    background: bool = False
    loads: bool = True  # False only fills the cache, and keeps no executable in this process.
    urgency: Urgency = Urgency.WANTED
    # If set, compiling is forbidden. It turns the reason why a job would have to into the error.
    forbid: Callable[[str], Exception] | None = None
    only_counts: bool = False  # Workers take a census of each trace, hits included, and go no further.

    @property
    def writes_per_trim(self) -> int:
        """A caller who waits trims at the end. Nobody may ever wait for background work."""
        return 1 if self.background else WRITES_PER_TRIM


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
    """Its jobs share a context. `course` is what becomes of each once it has been looked up."""

    def __init__(
        self,
        jobs: Sequence[Job],
        pool: WorkerPool,
        purpose: Purpose,
        course: Callable[["Batch", Job, Plan], Course] = pipeline.course,
    ) -> None:
        self.jobs, self.pool, self.purpose, self._course = jobs, pool, purpose, course
        self.checker = Checker()
        self.random_states = random_states() if purpose.background else None
        self.absent: frozenset[str] = frozenset()
        self.went_to_workers = False
        self._driver = Driver(jobs, purpose.background)
        self._stores: dict[CacheOption, Store] = {}
        self._warnings: collections.deque[Callable[[], None]] = collections.deque()

    def store(self, request: Request) -> Store:
        cache = request.policy.cache
        return self._stores.get(cache) or self._stores.setdefault(cache, Store(resolve_folder(cache)))

    def start(self) -> None:
        """Set each job on its course. Nothing is traced here until every job has its key and its task."""
        with self.pool.held():
            with collector_paused():
                plans = self._plans() if self.jobs else {}
            for job, plan in plans.items():
                self._driver.start(job, self._course(self, job, plan))
        while self.purpose.background and self._driver.work_here():
            pass
        self._speak()

    def _plans(self) -> dict[Job, Plan]:
        """Those of the jobs that could not be started at once."""
        observer, plans = Observer(self.jobs[0].request.context), {}
        for job in self.jobs:
            plan = self._plan(job.request, observer)
            is_large = plan.found and len(plan.found.artifact.program.packed) > _LARGE
            if is_large and job.request.policy.retrace == "auto" and not self.purpose.only_counts:
                self._driver.start(job, self._course(self, job, plan))
            else:
                plans[job] = plan
        self.absent = frozenset(observer.graph.bindings.absent)
        if for_workers := {job: plan for job, plan in plans.items() if self._is_for_a_worker(plan)}:
            from .orders import with_orders  # A request that only hits never pays for importing this.

            plans |= with_orders(self, observer, for_workers)
        return plans

    def _plan(self, request: Request, observer: Observer) -> Plan:
        plan, store = Plan(request, Stopwatch()), self.store(request)
        try:
            with plan.watch.phase("key"):
                plan = plan._replace(keyed=(keyed := key(request, observer)))
                found = look_up(keyed, store, self.checker)
        except Fallback as fallback:
            return plan._replace(keyed=None, reason=fallback.reason)
        if isinstance(found, Found):
            return plan._replace(found=found)
        obstacle = self.pool.why_no_workers or capabilities.lacking("jit_hook")
        if not obstacle and not self.purpose.forbid:
            self.pool.warm_up()
            return plan._replace(reason=found)
        missed = found or (
            (last := history.recall(store, request)) and history.explain(last, history.labelled_parts(request, keyed))
        )
        reason = (obstacle or Reason(Code.NOT_CACHED))._replace(missed=missed)
        return plan._replace(keyed=None, reason=reason)

    def _is_for_a_worker(self, plan: Plan) -> bool:
        return bool(plan.keyed and (not plan.found or (self.purpose.only_counts and not self.pool.why_no_workers)))

    def in_worker(self, job: Job, plan: Plan) -> "Generator[Here | Elsewhere, Any, Trip]":
        """A job that outlives its farm keeps its task, and goes on when someone wants it."""
        self.went_to_workers = True
        future = self._dispatch(job, plan)
        while True:
            try:
                trip: Trip = yield Elsewhere(future, "queued", plan.reason)
            except PoolClosed:
                future = yield Here(functools.partial(self._dispatch, job, plan))
            else:
                self._warnings += trip.warnings
                return trip

    def _dispatch(self, job: Job, plan: Plan) -> "Future[Trip]":
        from .dispatch import Dispatch

        if not self.pool.is_usable:
            self.pool = pools.shared(self.pool.workers)
        return self.pool.submit(Dispatch(self, plan, functools.partial(self._driver.note_stage, job)))

    def run(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Start, and wait. If the caller is interrupted, the work stops."""
        try:
            self.start()
            meanwhile()
            self.wait(self.jobs)
        except BaseException:
            self.cancel()
            raise

    def wait(self, jobs: Iterable[Job], block: bool = True) -> bool:
        """Whether these jobs are done. Whoever waits does the work that has to happen on the caller's thread."""
        for job in jobs if block and (self.purpose.background or len(self.jobs) == 1) else ():
            self.pool.promote(self._driver.future_of(job))
        for job in jobs:
            while not job.is_done:
                self._driver.wait(job, _TICK * block)
                self._pass_on_notices()
                if not block and not job.is_done:
                    return False
        for store in self._stores.values():
            store.trim()
        self._speak()
        return True

    def cancel(self) -> None:
        self._driver.cancel()

    def warn(self, message: str) -> None:
        """Warn from the thread that waits, where the user's filters expect it."""
        self._warnings.append(functools.partial(warnings.warn, message, stacklevel=1))

    def _pass_on_notices(self) -> None:
        """At once, since a build on a cluster may go on for hours."""
        for notice in () if self.purpose.urgency else self.pool.new_notices():
            warnings.warn(notice, stacklevel=1)

    def _speak(self) -> None:
        self._pass_on_notices()
        for store in self._stores.values():
            for complaint in store.new_complaints():
                self.warn(complaint)
        while self._warnings and not self.purpose.urgency:
            self._warnings.popleft()()
