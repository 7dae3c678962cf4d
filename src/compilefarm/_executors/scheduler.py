"""Which job goes next. Plain code: it knows no processes, threads or clock."""

import enum
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

_Job = TypeVar("_Job")


class Urgency(enum.IntEnum):
    WANTED = 0
    # The others only fill the cache. They go in the order asked, are never traced here, and say nothing.
    AHEAD = 1
    GUESS = 2


class Needs(NamedTuple):
    seconds: float = math.inf  # A job that has never been timed may be the longest.
    memory: int = 0
    urgency: Urgency = Urgency.WANTED
    kind: str | None = None  # Machines accept or refuse jobs by this.


class Vacancy(NamedTuple):
    """A free slot, and what its machine is like just now."""

    machine: object
    slots: int
    free_memory: int
    accepts: Callable[[str | None], bool] = lambda kind: True


_Ticket = tuple[int, float, int]
_RETRY, _AWAITED = -2, -1


class _Load(Generic[_Job]):
    """What runs on one machine."""

    def __init__(self) -> None:
        self.jobs = self.capacity = self.reserved = self.guesses = 0
        self.alone: list[_Job] = []  # Each has the machine to itself, in turn, before any other job starts there.

    def account(self, needs: Needs, sign: int) -> None:
        self.jobs += sign
        self.reserved += sign * needs.memory
        self.guesses += sign * (needs.urgency is Urgency.GUESS)

    def has_room(self, needs: Needs, slots: int) -> bool:
        # Guesses leave a worker free for a job that someone really asks for.
        return needs.urgency is not Urgency.GUESS or self.guesses < max(slots - 1, 1)


class Scheduler(Generic[_Job]):
    """Jobs that someone waits for go first, then the longest, then in the order asked. Work ahead goes last."""

    def __init__(self) -> None:
        # A lane holds jobs that are held back for the same reasons, so only its head need be looked at.
        self._lanes: defaultdict[Hashable, list[tuple[_Ticket, _Job]]] = defaultdict(list)
        self._queued: dict[_Job, tuple[_Ticket, Needs]] = {}
        self._postponed: dict[_Job, tuple[float, _Ticket, Needs]] = {}
        self._retries: dict[_Job, tuple[Needs, _Load[_Job]]] = {}
        self._running: dict[_Job, tuple[_Ticket, Needs, _Load[_Job]]] = {}
        self._loads: defaultdict[object, _Load[_Job]] = defaultdict(_Load)
        self._serial = itertools.count(1)

    def __len__(self) -> int:
        """The number of jobs that have yet to start."""
        return len(self._queued) + len(self._postponed) + len(self._retries)

    def add(self, job: _Job, needs: Needs) -> None:
        self._enqueue(job, (needs.urgency, 0 if needs.urgency else -needs.seconds, next(self._serial)), needs)

    def _enqueue(self, job: _Job, ticket: _Ticket, needs: Needs) -> None:
        self._queued[job] = ticket, needs
        heapq.heappush(self._lanes[needs.urgency, needs.kind], (ticket, job))

    def promote(self, job: _Job) -> None:
        if job in self._queued:
            self._enqueue(job, (_AWAITED, 0, next(self._serial)), self._queued[job][1])

    def remove(self, job: _Job) -> None:
        self._queued.pop(job, None)
        self._postponed.pop(job, None)
        if job in self._retries:
            self._retries.pop(job)[1].alone.remove(job)

    def take(self, now: float, vacancy: Vacancy) -> _Job | None:
        """The next job for this slot, or None if none may start there yet. On an idle machine, memory stops none."""
        for job in [job for job, (until, _, _) in self._postponed.items() if until <= now]:
            self._resume(job)
        load = self._loads[vacancy.machine]
        if load.alone:
            if load.jobs:
                return None
            job = load.alone[0]
            return self._start(job, (_RETRY, 0, next(self._serial)), self._retries.pop(job)[0], load)
        heads = [
            (ticket, job, needs)
            for ticket, job, needs in filter(None, map(self._head, self._lanes.values()))
            if vacancy.accepts(needs.kind) and load.has_room(needs, vacancy.slots)
        ]
        if not heads:
            return None
        ticket, job, needs = min(heads)
        if not load.jobs:
            load.capacity = vacancy.free_memory
        elif needs.memory > min(vacancy.free_memory, load.capacity - load.reserved):
            return None
        del self._queued[job]
        return self._start(job, ticket, needs, load)

    def _head(self, lane: list[tuple[_Ticket, _Job]]) -> tuple[_Ticket, _Job, Needs] | None:
        while lane and self._queued.get(lane[0][1], (None,))[0] != lane[0][0]:
            heapq.heappop(lane)
        return (*lane[0], self._queued[lane[0][1]][1]) if lane else None

    def _start(self, job: _Job, ticket: _Ticket, needs: Needs, load: _Load[_Job]) -> _Job:
        self._running[job] = ticket, needs, load
        load.account(needs, +1)
        return job

    def _end(self, job: _Job) -> tuple[_Ticket, Needs, _Load[_Job]]:
        ticket, needs, load = self._running.pop(job)
        load.account(needs, -1)
        if job in load.alone:
            load.alone.remove(job)
        return ticket, needs, load

    def _resume(self, job: _Job) -> None:
        _, ticket, needs = self._postponed.pop(job)
        self._enqueue(job, (*ticket[:2], next(self._serial)), needs)

    def finish(self, job: _Job) -> None:
        self._end(job)
        # This may be the very job that a wanted one was postponed for.
        for other in [other for other, (_, ticket, _) in self._postponed.items() if ticket[0] <= Urgency.WANTED]:
            self._resume(other)

    def postpone(self, job: _Job, until: float) -> None:
        """Put a running job back, not to be taken before `until`."""
        self._postponed[job] = (until, *self._end(job)[:2])

    def retry(self, job: _Job, needs: Needs) -> None:
        """Put a running job back at the front, for any machine that accepts it now."""
        self._end(job)
        self._enqueue(job, (_RETRY, 0, next(self._serial)), needs)

    def retry_alone(self, job: _Job) -> None:
        """Put a running job back, to run with nothing beside it. Only its own machine is held up."""
        _, needs, load = self._end(job)
        self._retries[job] = needs, load
        load.alone.append(job)

    def forget(self, machine: object) -> None:
        """A machine has gone. The jobs that waited for it are for the others."""
        for job in self._loads.pop(machine, _Load()).alone:
            if job in self._retries:
                self._enqueue(job, (_RETRY, 0, next(self._serial)), self._retries.pop(job)[0])
