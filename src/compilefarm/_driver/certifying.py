"""Sends each call that plain JAX is tracing through the pipeline too, in the background, for a worker's certificate."""

import atexit
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from .._errors import ignoring_errors
from .._executors import resources
from .._executors.host import Host
from .._executors.messages import Parcel
from .._executors.pool import WorkerPool
from .._executors.scheduler import Urgency
from .._executors.tasks import TaskBuilder
from .._fingerprint import packages
from .._fingerprint.snapshot import Observer
from .._guards import state
from .._guards.check import Checker
from .._guards.guard import Guard
from .._reasons import Code, Fallback, Reason
from .._steps.certify import CompiledHere
from .._steps.values import Keyed, Result
from .._storage import functions
from .._storage.entry import Entry
from .._storage.store import Store
from .._unmocked import time
from .._waiting import wait_at_exit
from . import history, pipeline
from .batch import Batch, Purpose
from .job import Job
from .orders import with_orders
from .pipeline import Plan, Progress

_PURPOSE = Purpose(background=True, loads=False, urgency=Urgency.AHEAD, is_for_plain_jit=True)
_LINGER = 60
# Exit waits for as many seconds as skipping the traces would save in a few runs, and for a worker to start.
_RUNS_TO_PAY_BACK, _TO_START_A_WORKER = 3, 10
_MOST_BYTES = 256 << 20  # That the queued jobs may keep alive. A job that does not fit is left to a later run.


def _sizes(parcel: Parcel) -> dict[int, int]:
    """Of the memory that it keeps alive, by address."""
    pieces = [np.frombuffer(piece, np.uint8) for piece in (parcel.data, *(each.raw() for each in parcel.buffers))]
    return {piece.ctypes.data: piece.size for piece in pieces}


class Certification:
    """One function key. Whichever of its two traces ends last decides what is stored."""

    def __init__(self, certifier: "Certifier", batch: Batch, plan: Plan) -> None:
        self._certifier, self._batch, self._plan = certifier, batch, plan
        self._answer: Future[Progress] | None = None
        assert plan.order
        self.missed, self.held = plan.reason, _sizes(plan.order.task.parcel)
        self.done: Future[Reason | None] = Future()  # With why the key was not certified.
        self.seconds = 0.0  # That the caller took to trace.

    def send(self) -> None:
        """Raises `Fallback`, and ends, if its answer could not be stored."""
        if not self._answer:
            if not self._certifier.can_store:
                self.end()
                raise Fallback(Code.NO_CACHE)
            self._patchers_sent = len(self._certifier.patchers)
            self._answer = self._batch.dispatch(
                None, self._certifier.for_its_worker(self._plan), Progress(Result(self._plan.request.label))
            )

    def compare(self, here: CompiledHere, on_difference: Callable[[], None]) -> None:
        def conclude(answer: "Future[Progress]") -> None:
            assert self._plan.keyed
            with ignoring_errors("looking for patches"):
                if self._lacks_an_import(answer.result()):
                    self._answer = None
                    self.send()
                    return self.compare(here, on_difference)
            reason: Reason | None = Reason(Code.WORKER_FAILED, "did not finish")
            with self._certifier.publishing, ignoring_errors("certifying a key"):
                if self._plan.keyed.key in self._certifier.withdrawn:
                    reason = Reason(Code.TRACE_REUSED)
                elif not answer.cancelled():
                    reason = pipeline.certify(self._batch, self._plan, answer.result(), here)
            if reason and reason.code is Code.TRACES_DIFFER:
                on_difference()
            self.end(reason)

        assert self._answer
        self._answer.add_done_callback(conclude)

    def _lacks_an_import(self, answer: Progress) -> bool:
        """Whether to try again in a worker that has imported the installed modules that have patched this process."""
        assert self._plan.keyed
        read_page, fingerprint = self._batch.page_reader(self._plan.request), self._plan.keyed.snapshot.fingerprint
        evidence = answer.certificate and answer.certificate.evidence
        broken = evidence and Checker(fingerprint.is_jaxs_own).check(evidence, fingerprint, read_page, ())
        self._certifier.patchers |= dict.fromkeys(state.patchers(broken) if broken else ())
        return bool(broken) and len(self._certifier.patchers) > self._patchers_sent

    def end(self, reason: Reason | None = None) -> None:
        """A trace that has begun is left to finish, since stopping it would cost its worker."""
        del self._batch, self._plan, self._answer  # They hold the user's objects.
        self.done.set_result(reason)


class Certifier:
    """It has two workers, so that the evidence for JAX's own operations holds no library's state."""

    def __init__(self, store: Store, on_wait: Callable[[float], None]) -> None:
        host, workers = Host(is_silent=True), resources.requested_workers(None)
        self._pools = {own: WorkerPool(0 if workers == 0 else 1, _LINGER, host=host) for own in (False, True)}
        self._store, self._on_wait, self._pages = store, on_wait, functions.Pages()
        self.patchers: dict[str, None] = {}  # Installed modules whose code has been found in another package.
        self._imported: dict[bool, tuple[str, ...]] = dict.fromkeys(self._pools, ())  # Those that each worker has.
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

    def prepare(self, plan: Plan, observer: Observer, differing: Guard | None) -> Certification:
        """No earlier job of the worker's will have read `differing`. Raises `Fallback` if the job cannot go to one."""
        assert plan.keyed
        pool, job = self._pools[plan.keyed.snapshot.fingerprint.is_jaxs_own], Job.of(plan.request)
        if obstacle := pool.why_none_here:
            raise Fallback(*obstacle)
        self._differing |= {differing.subject} if differing else set()
        batch = Batch([job], pool, _PURPOSE, store=self._store, pages=self._pages)
        # Large arrays are not copied. If one changes before it is sent, the worker's fingerprint shows that.
        builder = self._builder = TaskBuilder(observer, background=True, keep=False, earlier=self._builder)
        plan = with_orders(batch, observer, {job: plan}, builder)[job]
        builder.let_go()
        if not plan.order:
            assert plan.reason
            pipeline.remember(batch, plan, Progress(Result(plan.request.label, reason=plan.reason)))
            raise Fallback(*plan.reason)
        held = _sizes(plan.order.task.parcel)
        for other in self._pending.copy():
            held |= other.held
        if sum(held.values()) > _MOST_BYTES:
            raise Fallback(Code.QUEUE_FULL)
        task = dataclasses.replace(plan.order.task, avoided=self._differing)
        order = plan.order._replace(task=task)
        certification = Certification(self, batch, plan._replace(order=order))
        self._pending.add(certification)
        certification.done.add_done_callback(lambda _: self._pending.discard(certification))
        return certification

    @functools.cached_property
    def can_store(self) -> bool:
        self._store.write(history.KIND, "0" * 32, Entry.of({"name": "a test of the cache"}))
        return self._store.takes_entries

    def for_its_worker(self, plan: Plan) -> Plan:
        assert plan.keyed and plan.order
        is_own, task, patchers = plan.keyed.snapshot.fingerprint.is_jaxs_own, plan.order.task, tuple(self.patchers)
        self._pools[is_own].keep_fork_server()
        is_new = self._needs_a_new_worker(plan.keyed) or self._imported[is_own] != patchers
        self._imported[is_own], task = patchers, dataclasses.replace(task, patchers=patchers)
        return plan._replace(order=plan.order._replace(task=task, wants_a_new_worker=is_new))

    def _needs_a_new_worker(self, keyed: Keyed) -> bool:
        """A worker's evidence includes what its earlier jobs read, so they must have used no other libraries."""
        if keyed.snapshot.fingerprint.is_jaxs_own:
            return False
        before = self._reached
        self._reached = packages.with_requirements({"jax", *keyed.snapshot.fingerprint.modules})
        return bool(before - self._reached - sys.stdlib_module_names - {"compilefarm"})

    def finish(self) -> None:
        """Wait for the keys that are still being certified."""
        pending = [each for each in self._pending.copy() if each.seconds] if self.is_usable else []
        limit = _TO_START_A_WORKER + _RUNS_TO_PAY_BACK * sum(each.seconds for each in pending)
        started = time.perf_counter()
        wait_at_exit([each.done for each in pending], "finishing {} key(s) for the next run", limit)
        self._on_wait(time.perf_counter() - started)
        for each in pending:
            each.seconds = 0  # Nobody waits for it twice.
