"""Hands queued jobs to workers: one thread for each seat in a pool, each blocked on its own worker."""

import atexit
import contextlib
import enum
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from .. import _process
from .._workers import resources
from .scheduler import Needs, Scheduler

if TYPE_CHECKING:
    from .._workers.pool import LocalPool, Seat

_POLL = 0.05


class Next(enum.Enum):
    DONE = enum.auto()
    LATER = enum.auto()  # Another process is building the same thing.
    ALONE = enum.auto()  # Its worker died.


class Errand(Protocol):
    """A job, as far as the coordinator cares."""

    needs: Needs

    def attempt(self, seat: "Seat") -> Next: ...

    def abandon(self) -> None:
        """Called from any thread. What the current attempt brings back, if there is one, is of no interest."""


_live: "weakref.WeakSet[Coordinator]" = weakref.WeakSet()


class Coordinator:
    """Starts workers as jobs need them. Each leaves after `linger` idle seconds, and the nursery after the last."""

    def __init__(self, workers: int | None, linger: float) -> None:
        self.workers, self._linger, self._keeps_nursery = workers, linger, False
        self.is_closed = False
        self._scheduler: Scheduler[Errand] = Scheduler()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._running: dict[Errand, Seat] = {}
        self._abandoned: set[Errand] = set()
        self._pool: LocalPool | None = None
        self._size, self._free, self._measured = 0, 0, -1.0
        self._owner = os.getpid()
        _live.add(self)

    @property
    def why_no_workers(self) -> str | None:
        if self.workers == 0:
            return "workers is 0"
        if _process.is_worker:
            return "it was requested inside a worker"
        if sys.platform == "win32" or not sys.executable or getattr(sys, "frozen", False):
            return "workers need a Python interpreter on a POSIX system"
        return None

    @property
    def is_usable(self) -> bool:
        return not self.is_closed and self._owner == os.getpid()

    @property
    def lingers(self) -> bool:
        return self._linger > 0

    def keep_nursery(self) -> None:
        """Start the nursery now, and keep it until `close`."""
        self._keeps_nursery = True
        if not self.why_no_workers:
            self.warm_up()

    def warm_up(self) -> "LocalPool":
        """Have the nursery import JAX while the caller does something else."""
        from .._workers.pool import LocalPool

        with self._changed:
            pool = self._pool = self._pool or LocalPool()
        with contextlib.suppress(OSError):  # Each job meets the same error, and goes local with it as the reason.
            pool.start()
        return pool

    def submit(self, errands: Iterable[Errand]) -> None:
        with self._changed:
            for errand in errands:
                self._scheduler.add(errand, errand.needs)
            if not self._threads:
                self._size = self.workers or resources.affordable_workers()
            for _ in range(min(self._size, len(self._scheduler) + len(self._running)) - len(self._threads)):
                thread = threading.Thread(
                    target=self._serve, args=[self.warm_up()], name="compilefarm-seat", daemon=True
                )
                self._threads.add(thread)
                thread.start()
            self._changed.notify_all()
            self._stop_if_unused()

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
            threads = list(self._threads)
        for thread in threads:
            thread.join(0.2)
        if self._pool:
            self._pool.stop()

    def _stop_if_unused(self) -> None:
        if self._pool and not self._threads and not self._keeps_nursery:
            self._pool.stop()

    def _serve(self, pool: "LocalPool") -> None:
        seat = pool.seat()
        while errand := self._take(seat):
            step = errand.attempt(seat)
            with self._changed:
                del self._running[errand]
                if errand in self._abandoned:
                    self._abandoned.remove(errand)
                    seat.vacate()
                    seat, step = pool.seat(), Next.DONE
                if step is Next.LATER:
                    self._scheduler.postpone(errand, time.monotonic() + _POLL)
                elif step is Next.ALONE:
                    self._scheduler.retry_alone(errand)
                else:
                    self._scheduler.finish(errand)
            del errand  # An idle thread must not keep a job's arrays alive.

    def _take(self, seat: "Seat") -> Errand | None:
        """The next job for this thread's seat. None means that the seat has been given up."""
        idle_since = None
        with self._changed:
            while not self.is_closed:
                now = time.monotonic()
                if now - self._measured > 4 * _POLL:
                    self._free, self._measured = resources.free_memory(), now
                if errand := self._scheduler.take(now, self._free, self._size):
                    self._running[errand] = seat
                    return errand
                if idle_since is None:
                    idle_since = now
                    if self._linger or len(self._scheduler):
                        seat.rest()
                if not len(self._scheduler) and now >= idle_since + self._linger:
                    break
                self._changed.wait(_POLL if len(self._scheduler) else idle_since + self._linger - now)
            seat.vacate()
            self._threads.discard(threading.current_thread())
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
