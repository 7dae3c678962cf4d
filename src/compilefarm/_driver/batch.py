"""The jobs of one request: keys them, looks them up, hands them to a driver, and waits for them."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .. import _process
from .._executors import pool as pools
from .._executors.pool import PoolClosed, WorkerPool
from .._executors.scheduler import Urgency
from .._fingerprint.snapshot import Observer
from .._guards import writes
from .._guards.check import Checker
from .._guards.inner import is_any_among
from .._guards.outside import random_states
from .._jax import capabilities
from .._jax.context import traced_functions
from .._jax.program import Lowering
from .._reasons import Code, Fallback, Reason
from .._steps.key import key
from .._steps.look_up import look_up
from .._steps.trace import trace_request
from .._steps.values import Found, Policy, Request, Stopwatch
from .._storage import functions
from .._storage.store import WRITES_PER_TRIM, CacheOption, Store, resolve_folder
from .._waiting import awaited
from . import history, pipeline
from .driver import Course, Driver, Elsewhere, Here
from .epochs import Epochs
from .job import Job
from .pipeline import Plan, Progress

_TICK = 0.5
_WRITABLE = ("variable", "environment", "file", "exists")  # The kinds of guard that an earlier job can break.
_NEED_JAXS_TRACE = (Code.NEW_OBJECT, Code.INNER_WRITES)  # Other calls of the program must share it.
_LARGE = 1 << 14  # Bytes, compressed. Loading a smaller program beside Python code only fights for the GIL.


class Purpose(NamedTuple):
    """What the caller wants of a batch, whatever the user's options are."""

    background: bool = False
    loads: bool = True  # False only fills the cache, and keeps no executable in this process.
    urgency: Urgency = Urgency.WANTED
    # If set, compiling is forbidden. It turns the reason why a job would have to into the error.
    forbid: Callable[[str], Exception] | None = None
    only_counts: bool = False  # Workers survey each trace, hits included, and compile nothing.
    is_for_plain_jit: bool = False  # JAX serves the call. A worker traces it too, in silence, for a certificate.

    @property
    def writes_per_trim(self) -> int:
        """A caller who waits trims at the end. Nobody may ever wait for background work."""
        return 1 if self.background else WRITES_PER_TRIM


class Batch:
    """Its jobs share a context. `course` is what becomes of each once it has been looked up."""

    def __init__(
        self,
        jobs: Sequence[Job],
        pool: WorkerPool,
        purpose: Purpose,
        course: Callable[["Batch", Job, Plan], Course] = pipeline.course,
        store: Store | None = None,
        pages: functions.Pages | None = None,
    ) -> None:
        self.jobs, self.pool, self.purpose, self._course = jobs, pool, purpose, course
        self._checker: Checker | None = Checker()
        self.random_states = random_states() if purpose.background and purpose.loads else None
        self.absent: frozenset[str] = frozenset()
        self.went_to_workers = self.may_change_objects = self._has_worked_ahead = False
        self.pages = functions.Pages() if pages is None else pages
        self._changes, self._written = 0, list[Any]()
        self._epochs = Epochs()
        self._digests: dict[Job, str] = {}  # Of the snapshots that went to workers, and that JAX has not traced.
        self.keys: dict[Job, str] = {}  # The function keys of those jobs.
        self._traced_by_jax: set[Any] = set()  # The jobs whose calls JAX has traced here, by function and signature.
        self._observer: Observer | None = None
        self._driver = Driver(jobs, purpose.background)
        self._stores: dict[CacheOption, Store] = {jobs[0].request.policy.cache: store} if store else {}
        self._warnings: collections.deque[Callable[[], None]] = collections.deque()

    @property
    def checker(self) -> Checker:
        checker = self._checker = self._checker or Checker()
        return checker

    def store(self, request: Request) -> Store:
        cache = request.policy.cache
        return self._stores.get(cache) or self._stores.setdefault(cache, Store(resolve_folder(cache)))

    def start(self) -> None:
        """Set each job on its course. Nothing is traced here until every job has its key and its task."""
        with self.pool.held():
            with _process.collector_paused():
                plans = self._plans() if self.jobs else {}
            self._start(plans)
        while self.purpose.background and self._driver.work_here():
            pass
        self._speak()

    def _start(self, plans: dict[Job, Plan]) -> None:
        for job, plan in plans.items():
            self._driver.start(job, self._course(self, job, plan))

    def _plans(self) -> dict[Job, Plan]:
        """Those of the jobs that could not be started at once."""
        observer, plans, all_hit = Observer(self.jobs[0].request.context), {}, not self.purpose.only_counts
        for job in self.jobs:
            plans[job] = plan = self._plan(job.request, observer, may_fetch=True)
            all_hit &= bool(plan.found) and plan.request.policy.retrace == "auto"
            self.may_change_objects |= not all_hit
            if all_hit and plan.found and plan.found.evidence.written and self.purpose.loads:
                # The later jobs are keyed on what it writes.
                self._start(plans)
                self._wait_for(list(plans))
                observer, plans = Observer(observer.context), {}
            elif all_hit and plan.found and len(plan.found.artifact.program.packed) > _LARGE:
                self._start({job: plans.pop(job)})
        for job in [job for job, plan in plans.items() if plan.fetch]:
            plans[job] = plan = self._look_up(plans[job])
            if (
                plan.found
                and self.purpose.loads
                and not self.purpose.only_counts
                and plan.request.policy.retrace == "auto"
            ):
                self._start({job: plans.pop(job)})
        self.absent = frozenset(observer.graph.bindings.absent)
        return self._with_orders(plans, observer)

    def _with_orders(self, plans: dict[Job, Plan], observer: Observer) -> dict[Job, Plan]:
        for_workers = {job: plan for job, plan in plans.items() if self._is_for_a_worker(plan)}
        if not for_workers:
            return plans
        from .orders import with_orders  # A request that only hits never pays for importing this.

        if self.purpose.background and self.purpose.loads:
            keys = [plan.keyed for plan in for_workers.values() if plan.keyed]
            self.checker.freeze({module for keyed in keys for module in keyed.snapshot.fingerprint.modules})
        return plans | with_orders(self, observer, for_workers)

    def _plan(
        self, request: Request, observer: Observer, watch: Stopwatch | None = None, may_fetch: bool = False
    ) -> Plan:
        plan = Plan(request, watch or Stopwatch(), self._changes)
        try:
            with plan.watch.phase("key"):
                keyed = key(request, observer)
        except Fallback as fallback:
            return plan._replace(reason=fallback.reason)
        return self._look_up(plan._replace(keyed=keyed, request=request._replace(policy=keyed.policy)), may_fetch)

    def _look_up(self, plan: Plan, may_fetch: bool = False) -> Plan:
        """A miss may start a fetch from the remote. Looking it up again waits for that."""
        request, keyed, store = plan.request, plan.keyed, self.store(plan.request)
        assert keyed
        try:
            with plan.watch.phase("key"):
                if plan.fetch:
                    awaited(plan.fetch)
                found = look_up(keyed, store, self.checker)
        except Fallback as fallback:
            return plan._replace(keyed=None, reason=fallback.reason)
        if isinstance(found, Found):
            return plan._replace(found=found)
        if may_fetch and store.remote:
            return plan._replace(fetch=store.remote.fetch(store, functions.KIND, keyed.key))
        obstacle = self.pool.why_no_workers or capabilities.lacking("jit_hook")
        if not obstacle and not self.purpose.forbid:
            self.pool.warm_up()
            return plan._replace(reason=found.reason)
        last = None if found.reason else history.recall(store, request)
        missed = history.explain(last, history.labelled_parts(request, keyed)) if last else found.reason
        return plan._replace(keyed=None, reason=(obstacle or Reason(Code.NOT_CACHED))._replace(missed=missed))

    def _is_for_a_worker(self, plan: Plan) -> bool:
        return bool(plan.keyed and (not plan.found or (self.purpose.only_counts and not self.pool.why_no_workers)))

    def in_worker(
        self, job: Job, plan: Plan, progress: Progress, may_block: bool = True
    ) -> Generator[Here | Elsewhere, Any, Progress]:
        """A job that outlives its farm keeps its task, and goes on when someone wants it."""
        assert plan.keyed
        self.keys[job] = plan.keyed.key
        if self.purpose.background and not is_any_among(self._traced_earlier, plan.keyed.objects):
            self._digests[job] = plan.keyed.snapshot.digest
        self.went_to_workers, dispatch = True, functools.partial(self.dispatch, job, plan, progress)
        future = dispatch() if may_block else (yield Here(dispatch))
        while True:
            try:
                arrived: Progress = yield Elsewhere(future, "queued", plan.reason)
            except PoolClosed:
                future = yield Here(dispatch)
            else:
                return arrived

    def dispatch(self, job: Job | None, plan: Plan, progress: Progress) -> "Future[Progress]":
        from .dispatch import Dispatch

        if not self.pool.is_usable:
            self.pool = pools.shared(self.pool.workers)
        return self.pool.submit(Dispatch(self, plan, progress, lambda stage: self._driver.note_stage(job, stage)))

    def page_reader(self, request: Request) -> Callable[[str], bytes | None]:
        return self.pages.reader(self.store(request))

    # The caller's objects. These run on the caller's thread, in the order of the jobs.

    @functools.cached_property
    def _traced_earlier(self) -> set[int]:
        """JAX would reuse its traces of these functions, though they may predate an edit."""
        return traced_functions()

    def may_trace_beside_its_worker(self, job: Job) -> bool:
        """Whether a trace here is of what was requested. If so, that trace's effects are the only ones to happen."""
        request = job.request
        if not job.is_with_a_worker or not request.signature or request.policy.retrace != "auto":
            return False
        with contextlib.suppress(Fallback):
            if not self.is_traced_by_jax(request):
                now = Observer(request.context, self.absent).snapshot(request.jitted, request.signature)
                self._traced_by_jax |= (
                    {(id(request.jitted), request.signature)} if now.digest == self._digests.get(job) else set()
                )
        return self.is_traced_by_jax(request)

    def is_traced_by_jax(self, request: Request) -> bool:
        return bool(self._traced_by_jax) and (id(request.jitted), request.signature) in self._traced_by_jax

    def trace_here(self, plan: Plan, reason: Reason | None) -> tuple[Lowering, list[writes.Write]]:
        """With what the trace wrote, if it is to be certified."""
        self._note_change()
        request = plan.request
        if self.is_traced_by_jax(request):
            return trace_request(request, None, plan.watch), []
        keyed = writes.Journal(plan.keyed.objects) if plan.keyed and plan.order and plan.order.only_lowers else None
        lowering = self._epochs.trace(request, plan.watch, is_shared=bool(reason and reason.code in _NEED_JAXS_TRACE))
        return lowering, keyed.writes() if keyed else []

    def replay(self, made: list[Any]) -> None:
        if made:
            self._note_change()
            self._epochs.begin()
            self._written += writes.touched(made)
            writes.replay(made)

    def _note_change(self) -> None:
        self._changes, self._observer = self._changes + 1, None
        if not self.purpose.background:
            self._checker = None

    def has_overtaken(self, plan: Plan, found: Found | None) -> bool:
        """Whether the jobs before this one have changed what it reads, since it was keyed."""
        assert plan.keyed
        if plan.changes == self._changes:
            return False
        if self.purpose.background:  # The user may have changed anything meanwhile, and is free to.
            return not set(map(id, self._written)).isdisjoint(map(id, plan.keyed.objects))
        with contextlib.suppress(Fallback):
            now = key(plan.request._replace(policy=Policy()), self._observing(plan.request))
            is_same = now.snapshot.digest == plan.keyed.snapshot.digest
            return not is_same or bool(
                found and self.checker.check(found.evidence, now.snapshot.fingerprint, None, _WRITABLE)
            )
        return True

    def _observing(self, request: Request) -> Observer:
        self._observer = self._observer or Observer(request.context)
        return self._observer

    def plan_again(self, job: Job, plan: Plan) -> Plan:
        """The first time, the later jobs are traced again too, side by side, since most writes happen only once."""
        later = [Job.of(other.request) for other in self.jobs if other is not job and not other.is_done]
        if self._written and later and not self._has_worked_ahead and not self.purpose.background:
            self._has_worked_ahead = True
            Batch(later, self.pool, Purpose(background=True, loads=False, urgency=Urgency.AHEAD)).start()
        with job.request.context.applied():
            observer = Observer(job.request.context)
            return self._with_orders({job: self._plan(job.request, observer, plan.watch)}, observer)[job]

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
        with self.pool.held():  # A job may have to go to a worker again.
            if not self._wait_for(jobs, block):
                return False
        for store in self._stores.values():
            store.trim()
        self._speak()
        return True

    def _wait_for(self, jobs: Iterable[Job], block: bool = True) -> bool:
        for job in jobs:
            while not job.is_done:
                self._driver.wait(job, _TICK * block)
                self._pass_on_notices()
                if not block and not job.is_done:
                    return False
        return True

    def cancel(self) -> None:
        self._driver.cancel()

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Warn from the thread that waits, where the user's filters expect it."""
        self._warnings.append(functools.partial(warnings.warn, message, category, stacklevel=1))

    def _pass_on_notices(self) -> None:
        """At once, since a build on a cluster may go on for hours."""
        for notice in () if self.purpose.urgency else self.pool.new_notices():
            warnings.warn(notice, stacklevel=1)

    def _speak(self) -> None:
        self._pass_on_notices()
        for store in self._stores.values():
            for complaint in store.new_complaints():
                self.warn(complaint, store.complaints[complaint])
        while self._warnings and not self.purpose.urgency:
            self._warnings.popleft()()
