"""Hands queued jobs to workers: one thread for each seat in use, on any machine, each blocked on its own worker."""

import atexit
import contextlib
import enum
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from .. import _process
from .._workers import resources
from .._workers.machines import Machine, Nowhere, Pool, Seat
from .scheduler import Needs, Scheduler, Vacancy

if TYPE_CHECKING:
    from .._workers.cluster.pool import ClusterPool
    from .._workers.pool import LocalPool

_POLL = 0.05


class Next(enum.Enum):
    DONE = enum.auto()
    LATER = enum.auto()  # Another process is building the same thing.
    ALONE = enum.auto()  # Its worker died.
    ELSEWHERE = enum.auto()  # Its machine was lost, or would not do.


class Errand(Protocol):
    """A job, as far as the coordinator cares."""

    needs: Needs

    def attempt(self, seat: Seat) -> Next: ...

    def abandon(self) -> None:
        """Called from any thread. What the current attempt brings back, if there is one, is of no interest."""


_live: "weakref.WeakSet[Coordinator]" = weakref.WeakSet()


class Coordinator:
    """Starts workers as jobs need them. Each leaves after `linger` idle seconds, and the nursery after the last."""

    def __init__(self, workers: int | None, linger: float, cluster: Any = None) -> None:
        self.workers, self._linger, self._keeps_nursery = workers, linger, False
        self.is_closed = False
        self._scheduler: Scheduler[Errand] = Scheduler()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._staff: Counter[Machine] = Counter()
        self._running: dict[Errand, Seat] = {}
        self._abandoned: set[Errand] = set()
        self._local: LocalPool | None = None
        self._cluster: ClusterPool | None = None
        self._nowhere = Nowhere(self._why_stranded)
        self._owner = os.getpid()
        if cluster is not None:
            from .._workers.cluster import pool

            self._cluster = pool.ClusterPool(cluster, on_change=self._fill_seats)
        _live.add(self)

    @property
    def why_none_here(self) -> str | None:
        """Why this machine can have no workers."""
        if self.workers == 0:
            return "workers is 0"
        if _process.is_worker:
            return "it was requested inside a worker"
        if sys.platform == "win32" or not sys.executable or getattr(sys, "frozen", False):
            return "workers need a Python interpreter on a POSIX system"
        return None

    @property
    def why_no_workers(self) -> str | None:
        return None if self._cluster else self.why_none_here

    def _why_stranded(self, kind: str | None) -> str | None:
        return self._cluster.why_stranded(kind) if self._cluster and kind else self.why_none_here

    @property
    def is_usable(self) -> bool:
        return not self.is_closed and self._owner == os.getpid()

    @property
    def lingers(self) -> bool:
        return self._linger > 0

    @property
    def seats_in_use(self) -> int:
        return len(self._threads)

    def new_notices(self) -> list[str]:
        return self._cluster.new_notices() if self._cluster else []

    def keep_nursery(self) -> None:
        """Start the nursery now, and keep it until `close`."""
        self._keeps_nursery = True
        self.warm_up()

    def warm_up(self) -> None:
        """Have the nursery import JAX while the caller does something else."""
        if not self.why_none_here:
            with contextlib.suppress(OSError):  # Each job meets the same error, and goes local with it as the reason.
                self._local_pool().start()

    def _local_pool(self) -> "LocalPool":
        from .._workers.pool import LocalPool

        with self._changed:
            self._local = self._local or LocalPool()
            if not self._staff[self._local]:
                self._local.size = self.workers or resources.affordable_workers()
            return self._local

    def submit(self, errands: Iterable[Errand]) -> None:
        with self._changed:
            for errand in errands:
                self._scheduler.add(errand, errand.needs)
            self._fill_seats()
            self._changed.notify_all()
            self._stop_if_unused()

    def _fill_seats(self) -> None:
        with self._changed:
            if self.is_closed or not len(self._scheduler):
                return
            pools: list[Pool | None] = [self._nowhere if self.why_none_here else self._local_pool(), self._cluster]
            jobs = len(self._scheduler) + len(self._running)
            for machine in [machine for pool in pools if pool for machine in pool.machines()]:
                for _ in range(min(machine.size, jobs) - self._staff[machine]):
                    thread = threading.Thread(target=self._serve, args=[machine], name="compilefarm-seat", daemon=True)
                    thread.start()
                    self._threads.add(thread)
                    self._staff[machine] += 1

    def promote(self, errand: Errand) -> None:
        with self._changed:
            self._scheduler.promote(errand)

    def cancel(self, errands: Iterable[Errand]) -> None:
        with self._changed:
            for errand in errands:
                self._scheduler.remove(errand)
                if errand in self._running:
                    errand.abandon()
                    self._abandoned.add(errand)
                    self._running[errand].interrupt()
            self._changed.notify_all()

    def close(self) -> None:
        """Drop the queue and end every worker."""
        if not self.is_usable:
            return
        with self._changed:
            self.is_closed = True
            self.cancel(list(self._running))
            threads, give_up = list(self._threads), time.monotonic() + 10 * _POLL
        for thread in threads:
            thread.join(max(give_up - time.monotonic(), 0))
        pools: list[Pool | None] = [self._local, self._cluster]
        for pool in filter(None, pools):
            pool.stop()

    def _stop_if_unused(self) -> None:
        if self._local and not self._staff[self._local] and not self._keeps_nursery:
            self._local.stop()

    def _serve(self, machine: Machine) -> None:
        seat = machine.seat()
        while errand := self._take(machine, seat):
            step = errand.attempt(seat)
            with self._changed:
                del self._running[errand]
                if errand in self._abandoned:
                    self._abandoned.remove(errand)
                    seat.vacate()
                    seat, step = machine.seat(), Next.DONE
                self._put_back(errand, step)
            del errand  # An idle thread must not keep a job's arrays alive.

    def _put_back(self, errand: Errand, step: Next) -> None:
        if step is Next.DONE:
            self._scheduler.finish(errand)
        elif step is Next.LATER:
            self._scheduler.postpone(errand, time.monotonic() + _POLL)
        elif step is Next.ALONE:
            self._scheduler.retry_alone(errand)
        else:
            self._scheduler.retry(errand, errand.needs)
            self._fill_seats()
            self._changed.notify_all()

    def _take(self, machine: Machine, seat: Seat) -> Errand | None:
        """The next job for this thread's seat. None means that the seat has been given up."""
        idle_since = None
        with self._changed:
            while not self.is_closed and machine.size:
                now, vacancy = time.monotonic(), Vacancy(machine, machine.size, machine.free_memory(), machine.accepts)
                if errand := self._scheduler.take(now, vacancy):
                    self._running[errand] = seat
                    return errand
                if idle_since is None:
                    idle_since = now
                    if self._linger or len(self._scheduler):
                        seat.rest()
                if not len(self._scheduler) and now >= idle_since + self._linger:
                    break
                poll = _POLL * (1 + len(self._threads) // 32)
                self._changed.wait(poll if len(self._scheduler) else idle_since + self._linger - now)
            seat.vacate()
            self._threads.discard(threading.current_thread())
            self._staff[machine] -= 1
            if not self._staff[machine]:
                del self._staff[machine]
                self._scheduler.forget(machine)
            if len(self._scheduler):
                self._changed.notify_all()
            self._stop_if_unused()
        return None


_SHARED_LINGER = 10
_shared: dict[int | None, Coordinator] = {}


def shared(workers: int | None) -> Coordinator:
    """The coordinator for jobs that turn up one at a time. Its workers stay a little, in case more come."""
    if workers not in _shared or not _shared[workers].is_usable:
        _shared[workers] = Coordinator(workers, _SHARED_LINGER)
    return _shared[workers]


@atexit.register
def _close_all() -> None:
    for coordinator in list(_live):
        coordinator.close()
