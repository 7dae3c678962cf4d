"""Which job goes next. Plain code: it knows no processes, threads or clock."""

import enum
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

_Job = TypeVar("_Job")

# Autotuning picks kernels by timing them, and each worker's context takes memory, so few may share a GPU.
WORKERS_PER_GPU = 2


class Urgency(enum.IntEnum):
    WANTED = 0
    # The others only fill the cache. They go in the order asked, are never traced here, and say nothing.
    AHEAD = 1
    GUESS = 2


class Needs(NamedTuple):
    seconds: float = math.inf  # A job that has never been timed may be the longest.
    memory: int = 0
    gpus: frozenset[int] = frozenset()
    alone: bool = False
    urgency: Urgency = Urgency.WANTED


_Ticket = tuple[int, float, int]
_RETRY, _AWAITED = -2, -1


class Scheduler(Generic[_Job]):
    """Jobs that someone waits for go first, then the longest, then in the order asked. Work ahead goes last."""

    def __init__(self) -> None:
        # A lane holds jobs that are held back for the same reasons, so only its head need be looked at.
        self._lanes: defaultdict[Hashable, list[tuple[_Ticket, _Job]]] = defaultdict(list)
        self._queued: dict[_Job, tuple[_Ticket, Needs]] = {}
        self._postponed: dict[_Job, tuple[float, _Ticket, Needs]] = {}
        self._running: dict[_Job, tuple[_Ticket, Needs]] = {}
        self._gpus: Counter[int] = Counter()
        self._serial = itertools.count(1)
        self._capacity = self._reserved = self._guesses = self._alone = 0

    def __len__(self) -> int:
        """The number of jobs that have yet to start."""
        return len(self._queued) + len(self._postponed)

    def add(self, job: _Job, needs: Needs) -> None:
        self._enqueue(job, (needs.urgency, 0 if needs.urgency else -needs.seconds, next(self._serial)), needs)

    def _enqueue(self, job: _Job, ticket: _Ticket, needs: Needs) -> None:
        self._queued[job] = ticket, needs
        heapq.heappush(self._lanes[needs.gpus, needs.urgency], (ticket, job))

    def promote(self, job: _Job) -> None:
        if job in self._queued:
            self._enqueue(job, (_AWAITED, 0, next(self._serial)), self._queued[job][1])

    def remove(self, job: _Job) -> None:
        self._queued.pop(job, None)
        self._postponed.pop(job, None)

    def take(self, now: float, free_memory: int, workers: int) -> _Job | None:
        """The next job, or None if none may start yet. With nothing running, one always may."""
        for job in [job for job, (until, _, _) in self._postponed.items() if until <= now]:
            _, ticket, needs = self._postponed.pop(job)
            self._enqueue(job, (*ticket[:2], next(self._serial)), needs)
        heads = [
            head for lane in self._lanes.values() if (head := self._head(lane)) and self._has_room(head[1], workers)
        ]
        if not heads or self._alone:
            return None
        job = min(heads)[1]
        needs = self._queued[job][1]
        if not self._running:
            self._capacity = free_memory
        elif needs.alone or needs.memory > min(free_memory, self._capacity - self._reserved):
            return None
        self._running[job] = self._queued.pop(job)
        self._account(needs, +1)
        return job

    def _head(self, lane: list[tuple[_Ticket, _Job]]) -> tuple[_Ticket, _Job] | None:
        while lane and self._queued.get(lane[0][1], (None,))[0] != lane[0][0]:
            heapq.heappop(lane)
        return lane[0] if lane else None

    def _has_room(self, job: _Job, workers: int) -> bool:
        needs = self._queued[job][1]
        # Guesses leave a worker free for a job that someone really asks for.
        if needs.urgency is Urgency.GUESS and self._guesses >= max(workers - 1, 1):
            return False
        return all(self._gpus[gpu] < WORKERS_PER_GPU for gpu in needs.gpus)

    def _account(self, needs: Needs, sign: int) -> None:
        self._reserved += sign * needs.memory
        self._guesses += sign * (needs.urgency is Urgency.GUESS)
        self._alone += sign * needs.alone
        self._gpus.update(dict.fromkeys(needs.gpus, sign))

    def finish(self, job: _Job) -> None:
        self._release(job)
        # This may be the very job that a wanted one was postponed for.
        for other in [other for other, (_, ticket, _) in self._postponed.items() if ticket[0] <= Urgency.WANTED]:
            self._enqueue(other, *self._postponed.pop(other)[1:])

    def _release(self, job: _Job) -> tuple[_Ticket, Needs]:
        ticket, needs = self._running.pop(job)
        self._account(needs, -1)
        return ticket, needs

    def postpone(self, job: _Job, until: float) -> None:
        """Put a running job back, not to be taken before `until`."""
        self._postponed[job] = (until, *self._release(job))

    def retry_alone(self, job: _Job) -> None:
        """Put a running job back at the front, to run with nothing beside it."""
        _, needs = self._release(job)
        self._enqueue(job, (_RETRY, 0, next(self._serial)), needs._replace(alone=True))
