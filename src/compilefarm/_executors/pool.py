"""Hands queued jobs to workers: one thread for each slot in use, on any machine, each blocked on its own worker."""

import atexit
import contextlib
import enum
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any, Protocol

from .. import _process
from .._errors import summary
from .._reasons import Code, Reason
from .._unmocked import os, time
from . import resources
from .machines import Machine, Nowhere, WorkerSlot
from .scheduler import Needs, Scheduler, Vacancy

if TYPE_CHECKING:
    from .cluster.membership import Cluster
    from .host import Host

_POLL = 0.05


class Next(enum.Enum):
    """Why a job goes back into the queue."""

    LATER = enum.auto()  # Another process is building the same thing.
    ALONE = enum.auto()  # Its worker died.
    ELSEWHERE = enum.auto()  # Its machine was lost, or would not do.


class Work(Protocol):
    """A job, as far as the pool cares."""

    needs: Needs

    def attempt(self, slot: WorkerSlot) -> Any:
        """A `Next`, or else the job's value."""


class PoolClosed(Exception):
    pass


_live: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()


class WorkerPool:
    """Starts workers as jobs need them. Each leaves after `linger` idle seconds, and the fork server after the last."""

    def __init__(self, workers: int | None, linger: float, cluster: Any = None, host: "Host | None" = None) -> None:
        self.workers, self._linger, self._keeps_fork_server = workers, linger, False
        self._is_closed, self._holds = False, 0
        self._scheduler: Scheduler[Future[Any]] = Scheduler()
        self._changed = threading.Condition()
        self._work: dict[Future[Any], Work] = {}
        self._running: dict[Future[Any], WorkerSlot] = {}
        self._threads: set[threading.Thread] = set()
        self._slots_in_use: Counter[Machine] = Counter()
        self._host = host
        self._cluster: Cluster | None = None
        self._nowhere = Nowhere(self._why_stranded)
        self._owner = os.getpid()
        self.for_the_cluster: set[str] = set()  # Kinds of job that come here only if it has no machine for them.
        if cluster is not None:
            from .cluster import membership

            self._cluster = membership.Cluster(cluster, on_change=self._fill_slots)
        _live.add(self)

    @property
    def why_none_here(self) -> Reason | None:
        """Why this machine can have no workers."""
        if self.workers == 0:
            return Reason(Code.WORKERS_OFF)
        if _process.is_worker:
            return Reason(Code.INSIDE_WORKER)
        if not sys.executable or getattr(sys, "frozen", False):
            return Reason(Code.NO_INTERPRETER)
        return None

    @property
    def why_no_workers(self) -> Reason | None:
        return None if self._cluster else self.why_none_here

    def _why_stranded(self, kind: str | None) -> Reason | None:
        return self._cluster.why_stranded(kind) if self._cluster and kind else self.why_none_here

    def _is_for_here(self, kind: str | None) -> bool:
        return kind not in self.for_the_cluster or self._why_stranded(kind) is not None

    @property
    def is_usable(self) -> bool:
        return not self._is_closed and self._owner == os.getpid()

    @property
    def has_cluster(self) -> bool:
        return self._cluster is not None

    @property
    def lingers(self) -> bool:
        return self._linger > 0

    @property
    def slots_in_use(self) -> int:
        return len(self._threads)

    def new_notices(self) -> list[str]:
        return self._cluster.new_notices() if self._cluster else []

    def keep_fork_server(self) -> None:
        """Start the fork server now, and keep it until `close`."""
        self._keeps_fork_server = True
        self.warm_up()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Let no worker leave for lack of work, since more is about to be submitted."""
        with self._changed:
            self._holds += 1
        try:
            yield
        finally:
            with self._changed:
                self._holds -= 1
                self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if self._host and not (self._slots_in_use[self._host] or self._holds or self._keeps_fork_server):
            self._host.stop(may_keep=True)

    def warm_up(self) -> None:
        """Have the fork server import JAX while the caller does something else."""
        if not self.why_none_here:
            with contextlib.suppress(OSError):  # Each job meets the same error, and goes local with it as the reason.
                self._this_machine().start()

    def _this_machine(self) -> "Host":
        from .host import Host

        with self._changed:
            if not self._host:
                self._host = Host()
            if not self._host.is_started:
                self._host.size = self.workers or resources.affordable_workers()
            return self._host

    def submit(self, work: Work) -> "Future[Any]":
        """Cancelling the future ends the work, even if a worker has begun it."""
        future: Future[Any] = Future()
        with self._changed:
            if self._is_closed:
                future.set_exception(PoolClosed())
                return future
            self._work[future] = work
            self._scheduler.add(future, work.needs)
            self._fill_slots()
            self._changed.notify_all()
        future.add_done_callback(self._drop)
        return future

    def promote(self, future: "Future[Any] | None") -> None:
        with self._changed:
            if future:
                self._scheduler.promote(future)

    def _drop(self, future: "Future[Any]") -> None:
        with self._changed:
            self._work.pop(future, None)
            self._scheduler.remove(future)
            if future in self._running:
                self._running[future].interrupt()

    def _fill_slots(self) -> int:
        """Returns how many jobs have yet to start."""
        with self._changed:
            if self._is_closed or not len(self._scheduler):
                return 0
            here = self._nowhere if self.why_none_here else self._this_machine()
            for machine in [here, *(self._cluster.machines() if self._cluster else ())]:
                for _ in range(min(machine.size, len(self._work)) - self._slots_in_use[machine]):
                    thread = threading.Thread(target=self._serve, args=[machine], name="compilefarm-slot", daemon=True)
                    thread.start()
                    self._threads.add(thread)
                    self._slots_in_use[machine] += 1
            return len(self._scheduler)

    def close(self) -> None:
        """End every worker. The futures of unfinished work get `PoolClosed`."""
        if not self.is_usable:
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            futures, threads, give_up = list(self._work), list(self._threads), time.monotonic() + 10 * _POLL
        for future in futures:
            _settle(future, PoolClosed())
        for thread in threads:
            thread.join(max(give_up - time.monotonic(), 0))
        if self._host:
            self._host.stop(may_keep=not self._threads)
        if self._cluster:
            self._cluster.stop()

    def _serve(self, machine: Machine) -> None:
        slot = machine.slot()
        try:
            while taken := self._take(machine, slot):
                future, work = taken
                try:
                    value = work.attempt(slot)
                except Exception as error:
                    value = error
                with self._changed:
                    if was_dropped := future not in self._work:
                        slot.vacate()
                        slot = machine.slot()
                    self._put_back(future, work, None if was_dropped else value)
                    del self._running[future]
                if not isinstance(value, Next):
                    _settle(future, value)
                del taken, future, work, value  # An idle thread must not keep a job's arrays alive.
        except BaseException as error:
            with self._changed:
                self._give_up(machine, slot)
                own = [future for future, other in self._running.items() if other is slot]
                for future in own:
                    del self._running[future]
                    self._scheduler.finish(future)
                stranded = own if self._threads else list(self._work)
            for future in stranded:
                failure = RuntimeError(f"a thread of compilefarm's died ({summary(error)}). Request the job again.")
                failure.__cause__ = error
                _settle(future, failure)

    def _put_back(self, future: "Future[Any]", work: Work, value: Any) -> None:
        if value is Next.LATER:
            self._scheduler.postpone(future, time.monotonic() + _POLL)
        elif value is Next.ALONE:
            self._scheduler.retry_alone(future)
        elif value is Next.ELSEWHERE:
            self._scheduler.retry(future, work.needs)
            self._fill_slots()
            self._changed.notify_all()
        else:
            self._scheduler.finish(future)

    def _take(self, machine: Machine, slot: WorkerSlot) -> "tuple[Future[Any], Work] | None":
        """The next job for this thread's slot. None means that the slot has been given up."""
        idle_since, accepts = None, self._is_for_here if machine is self._host else machine.accepts
        with self._changed:
            while not self._is_closed and machine.size:
                now, vacancy = time.monotonic(), Vacancy(machine, machine.size, machine.free_memory(), accepts)
                if future := self._scheduler.take(now, vacancy):
                    self._running[future] = slot
                    return future, self._work[future]
                if idle_since is None:
                    idle_since = now
                    if self._linger or len(self._scheduler):
                        slot.rest()
                is_expecting = len(self._scheduler) or self._holds
                if not is_expecting and now >= idle_since + self._linger:
                    break
                poll = _POLL * (1 + len(self._threads) // 32)
                self._changed.wait(poll if is_expecting else idle_since + self._linger - now)
            self._give_up(machine, slot)
        return None

    def _give_up(self, machine: Machine, slot: WorkerSlot) -> None:
        slot.vacate()
        self._threads.discard(threading.current_thread())
        self._slots_in_use[machine] -= 1
        if not self._slots_in_use[machine]:
            del self._slots_in_use[machine]
            self._scheduler.forget(machine)
            self._stop_if_unused()
        if len(self._scheduler):
            self._changed.notify_all()


def _settle(future: "Future[Any]", value: Any) -> None:
    """Never call this under the pool's lock: the future's callbacks take their driver's."""
    with contextlib.suppress(InvalidStateError):  # It was cancelled, or the pool has closed.
        future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)


_SHARED_LINGER = 10
_shared: dict[int | None, WorkerPool] = {}


def shared(workers: int | None) -> WorkerPool:
    """The pool for jobs that turn up one at a time. Its workers stay a little, in case more come."""
    if workers not in _shared or not _shared[workers].is_usable:
        _shared[workers] = WorkerPool(workers, _SHARED_LINGER)
    return _shared[workers]


@atexit.register
def _close_all() -> None:
    for pool in list(_live):
        pool.close()
