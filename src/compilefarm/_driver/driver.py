"""The driver: it owns the state of a batch's jobs, and changes it only as it takes events from one queue.

A job's course is a generator, which yields each piece of work and is sent its value. Between two yields it runs under
the driver's lock, so it must not block or touch the disk there. Before its first yield it may.
"""

import collections
import functools
import heapq
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._reasons import Reason
from .._steps.values import Result
from .job import Job

# At these stages a job may yet need the caller's thread, so later jobs wait for their turn on it.
_UNSETTLED = ("queued", "unpack", "trace", "lower", "compile+write", "write", "here")


class Here(NamedTuple):
    """Work for the thread that waits for the job. Such work may have side effects, so it follows the jobs' order."""

    call: Callable[[], Any]
    may_write: bool = True  # To the caller's objects. Later jobs wait for their turn only if it may.


class Elsewhere(NamedTuple):
    """Work that an executor has taken."""

    future: "Future[Any]"
    stage: str
    reason: Reason | None = None


Course = Generator[Here | Elsewhere, Any, Result]


class Driver:
    def __init__(self, jobs: Sequence[Job], in_background: bool) -> None:
        self._jobs, self._in_background = jobs, in_background
        self._changed = threading.Condition()
        self._events: collections.deque[Callable[[], None]] = collections.deque()
        self._is_handling = False
        self._courses: dict[Job, Course] = {}
        self._futures: dict[Job, Future[Any]] = {}
        self._for_here: list[tuple[int, Here]] = []  # A heap, by position.
        self._positions = {job: position for position, job in enumerate(jobs)}
        self._first_unsettled = 0

    def start(self, job: Job, course: Course) -> None:
        try:
            work: Here | Elsewhere | Result = next(course)
        except StopIteration as ended:
            work = ended.value
        self._post(self._take_up, job, course, work)

    def note_stage(self, job: Job | None, stage: str) -> None:
        self._post(self._set_stage, job, stage)

    def future_of(self, job: Job) -> "Future[Any] | None":
        return self._futures.get(job)

    def cancel(self) -> None:
        with self._changed:
            futures, self._futures = self._futures, {}
        for future in futures.values():
            future.cancel()

    def wait(self, job: Job, timeout: float) -> None:
        """Do the work that is due on this thread. If there is none, wait for some, or for the job to end."""

        def is_due() -> bool:
            return self._has_work_due() and (job.stage in ("here", "check") or not self._in_background)

        with self._changed:
            self._changed.wait_for(lambda: job.is_done or is_due(), timeout)
            was_due = is_due()
        while was_due and self.work_here():
            pass

    def work_here(self) -> bool:
        """Do one round of the work that is due on this thread, and say whether there was any."""
        due: collections.deque[tuple[int, Here]] = collections.deque()
        with self._changed:
            while self._has_work_due():
                due.append(heapq.heappop(self._for_here))
        was_any = bool(due)
        try:
            while due:
                future: Future[Any] = Future()
                try:
                    future.set_result(due[0][1].call())
                except Exception as error:
                    future.set_exception(error)
                self._post(self._resume, self._jobs[due.popleft()[0]], future)
        finally:
            with self._changed:
                for item in due:  # After Ctrl-C, a later wait takes them up again.
                    heapq.heappush(self._for_here, item)
        return was_any

    def _has_work_due(self) -> bool:
        if not self._for_here or self._in_background:
            return bool(self._for_here)
        while self._first_unsettled < len(self._jobs) and self._jobs[self._first_unsettled].stage not in _UNSETTLED:
            self._first_unsettled += 1
        return self._for_here[0][0] <= self._first_unsettled

    def _post(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Queue an event. Whichever thread finds the driver idle handles the queue, which saves waking another."""
        with self._changed:
            self._events.append(functools.partial(handler, *arguments))
            if self._is_handling:
                return
            self._is_handling = True
            try:
                while self._events:
                    self._events.popleft()()
            finally:
                self._is_handling = False
            if self._for_here or self._in_background or not self._courses:
                self._changed.notify_all()

    def _set_stage(self, job: Job | None, stage: str) -> None:
        if job and job in self._futures:
            job.stage = stage

    def _arrived(self, job: Job, future: "Future[Any]") -> None:
        if self._futures.get(job) is future:
            del self._futures[job]
            self._resume(job, future)

    def _resume(self, job: Job, future: "Future[Any]") -> None:
        course = self._courses.pop(job)
        try:
            error = future.exception()
            work: Here | Elsewhere | Result = course.throw(error) if error else course.send(future.result())
        except StopIteration as ended:
            work = ended.value
        self._take_up(job, course, work)

    def _take_up(self, job: Job, course: Course, work: Here | Elsewhere | Result) -> None:
        if isinstance(work, Result):
            job.request, job.result, job.stage = job.request._replace(example=None), work, "done"
            return
        self._courses[job] = course
        if isinstance(work, Here):
            heapq.heappush(self._for_here, (self._positions[job], work))
            job.stage = "here" if work.may_write else "check"
            return
        self._futures[job], job.stage = work.future, work.stage
        job.result = job.result._replace(reason=work.reason)
        work.future.add_done_callback(functools.partial(self._post, self._arrived, job))
