"""Sends each call that plain JAX is tracing through the pipeline too, in the background, for a worker's certificate."""

import atexit
import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future

from .._errors import ignoring_errors
from .._executors import resources
from .._executors.host import Host
from .._executors.pool import WorkerPool
from .._executors.scheduler import Urgency
from .._executors.tasks import TaskBuilder
from .._fingerprint import packages
from .._fingerprint.snapshot import Observer
from .._guards.guard import Guard
from .._reasons import Code, Fallback, Reason
from .._steps.certify import CompiledHere
from .._steps.values import Keyed, Result
from .._storage import functions
from .._storage.store import Store
from . import pipeline, progress
from .batch import Batch, Purpose
from .job import Job
from .orders import with_orders
from .pipeline import Plan, Progress

_PURPOSE = Purpose(background=True, loads=False, urgency=Urgency.AHEAD, is_for_plain_jit=True)
_LINGER = 60
_PATIENCE = 30  # Seconds that exit waits for a worker, besides a multiple of what the traces took in the caller.


class Certification:
    """One function key. Whichever of its two traces ends last decides what is stored."""

    def __init__(self, certifier: "Certifier", batch: Batch, plan: Plan) -> None:
        self._certifier, self._batch, self._plan = certifier, batch, plan
        self._answer = batch.dispatch(None, plan, Progress(Result(plan.request.label)))
        self.missed = plan.reason
        self.done: Future[Reason | None] = Future()  # With why the key was not certified.
        self.seconds = 0.0  # That the caller took to trace.

    def compare(self, here: CompiledHere, on_difference: Callable[[], None]) -> None:
        def conclude(answer: "Future[Progress]") -> None:
            assert self._plan.keyed
            reason: Reason | None = Reason(Code.WORKER_FAILED, "did not finish")
            with self._certifier.publishing, ignoring_errors("certifying a key"):
                if self._plan.keyed.key in self._certifier.withdrawn:
                    reason = Reason(Code.TRACE_REUSED)
                elif not answer.cancelled():
                    reason = pipeline.certify(self._batch, self._plan, answer.result(), here)
            if reason and reason.code is Code.TRACES_DIFFER:
                on_difference()
            self.end(reason)

        self._answer.add_done_callback(conclude)

    def end(self, reason: Reason | None = None) -> None:
        """A trace that has begun is left to finish, since stopping it would cost its worker."""
        del self._batch, self._plan, self._answer  # They hold the user's objects.
        self.done.set_result(reason)


class Certifier:
    """It has two workers, so that the evidence for JAX's own operations holds no library's state."""

    def __init__(self, store: Store) -> None:
        host, workers = Host(is_silent=True), resources.requested_workers(None)
        self._pools = {own: WorkerPool(0 if workers == 0 else 1, _LINGER, host=host) for own in (False, True)}
        self._store, self._pages = store, functions.Pages()
        self._builder: TaskBuilder | None = None
        self._reached: frozenset[str] = frozenset()
        self._differing: frozenset[str] = frozenset()  # The subjects of installed state that is not as workers have it.
        self._pending: set[Certification] = set()
        self.withdrawn: set[str] = set()
        self.publishing = threading.Lock()
        atexit.register(self.finish)  # It runs before the pools are closed, since they registered first.

    @property
    def is_usable(self) -> bool:
        return self._pools[True].is_usable

    def start(self, plan: Plan, observer: Observer, differing: Guard | None) -> Certification:
        """No earlier job of the worker's will have read `differing`. Raises `Fallback` if the job cannot go to one."""
        assert plan.keyed
        pool, job = self._pools[plan.keyed.snapshot.fingerprint.is_jaxs_own], Job.of(plan.request)
        if obstacle := pool.why_none_here:
            raise Fallback(*obstacle)
        pool.keep_fork_server()
        self._differing |= {differing.subject} if differing else set()
        batch = Batch([job], pool, _PURPOSE, store=self._store, pages=self._pages)
        builder = self._builder = TaskBuilder(observer, background=True, keep=True, earlier=self._builder)
        wants_a_new_worker = self._needs_a_new_worker(plan.keyed)
        plan = with_orders(batch, observer, {job: plan}, builder)[job]
        builder.let_go()
        if not plan.order:
            assert plan.reason
            pipeline.remember(batch, plan, Progress(Result(plan.request.label, reason=plan.reason)))
            raise Fallback(*plan.reason)
        task = dataclasses.replace(plan.order.task, avoided=self._differing)
        order = plan.order._replace(task=task, wants_a_new_worker=wants_a_new_worker)
        certification = Certification(self, batch, plan._replace(order=order))
        self._pending.add(certification)
        certification.done.add_done_callback(lambda _: self._pending.discard(certification))
        return certification

    def _needs_a_new_worker(self, keyed: Keyed) -> bool:
        """A worker's evidence includes what its earlier jobs read, so they must have used no other libraries."""
        if keyed.snapshot.fingerprint.is_jaxs_own:
            return False
        before = self._reached
        self._reached = packages.with_requirements({"jax", *keyed.snapshot.fingerprint.modules})
        return bool(before - self._reached - sys.stdlib_module_names - {"compilefarm"})

    def finish(self) -> None:
        """Wait for the keys that are still being certified. Ctrl-C skips this, and so does an exit that it caused."""
        pending = [each for each in self._pending.copy() if each.seconds] if self.is_usable else []
        if not pending or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            return
        waiting, give_up = [each.done for each in pending], time.monotonic() + _PATIENCE
        with contextlib.suppress(KeyboardInterrupt):
            if (left := futures.wait(waiting, 1).not_done) and progress.is_watched():
                print(
                    f"compilefarm: finishing {len(left)} key(s) for the next run. Ctrl-C skips this.", file=sys.stderr
                )
            futures.wait(left, give_up + 10 * sum(each.seconds for each in pending) - time.monotonic())
