"""Workers that trace, in the background and in silence, what plain JAX is tracing in the caller."""

import atexit
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future

from .._executors import resources
from .._executors.host import Host
from .._executors.machines import WorkerSlot
from .._executors.messages import Lowered, Outcome, Raised, Refused, Task
from .._executors.pool import WorkerPool
from .._executors.scheduler import Needs, Urgency
from .._executors.tasks import TaskBuilder, lowering_only
from .._fingerprint import packages
from .._fingerprint.snapshot import Observer
from .._guards.installed import Page
from .._reasons import Code, Fallback, Reason
from .._steps.certify import CompiledHere, certified
from .._steps.publish import publish, publish_refusal
from .._steps.values import Keyed, Request
from .._storage import functions
from .._storage.entry import Entry
from .._storage.store import Store
from . import progress
from .pipeline import REMEMBERED

_LINGER = 60
_PATIENCE = 30  # Seconds that exit waits for a worker, besides a multiple of what the traces took in the caller.


class _Readings:
    """The installed state that a worker has read. It counts against all its later jobs, if the caller's differs."""

    def __init__(self) -> None:
        self.differing: set[str] = set()  # As dependencies.
        self.pages: Sequence[Entry] = ()
        self._decode = functools.cache(Page.decode)

    def is_tainted(self) -> bool:
        states = [state.split(":", 3)[1:] for state in self.differing.copy()]
        pages = (self._decode(entry.body()).sketches for entry in self.pages if states)
        return any(name in page.get((module, path), ()) for page in pages for module, path, name in states)


class Certification:
    """One function key. Whichever of its two traces ends last decides what is published."""

    needs = Needs(urgency=Urgency.AHEAD)

    def __init__(self, certifier: "Certifier", task: Task, keyed: Keyed, is_fresh: bool, store: Store) -> None:
        self._certifier, self._task, self._is_fresh, self._store = certifier, task, is_fresh, store
        self._readings = certifier.readings[keyed.snapshot.fingerprint.is_jaxs_own]
        self._key, self._name, self._parts = keyed.key, task.name, keyed.snapshot.parts
        self.future: Future[Outcome]
        self.done: Future[Reason | None] = Future()  # With why the key was not certified.
        self.seconds = 0.0  # That the caller took to trace.

    def attempt(self, slot: WorkerSlot) -> Outcome:
        task = self._task
        del self._task  # It holds copies of the function's arrays.
        outcome = slot.run(task, lambda stage: None, self._is_fresh or self._readings.is_tainted())
        self._certifier.pages.update(getattr(outcome, "pages", {}))
        if isinstance(outcome, Lowered):
            self._readings.pages = [self._certifier.pages[name] for name in outcome.evidence.pages]
        return outcome

    def compare(self, here: CompiledHere, written: frozenset[str], on_difference: Callable[[], None]) -> None:
        def conclude(future: "Future[Outcome]") -> None:
            reason: Reason | None = Reason(Code.WORKER_FAILED, "did not finish")
            with contextlib.suppress(Exception, futures.CancelledError), self._certifier.publishing:
                reason = self._conclude(future.result(), here, written)
            if reason and reason.code is Code.TRACES_DIFFER:
                on_difference()
            self.done.set_result(reason)

        self.future.add_done_callback(conclude)

    def drop(self) -> None:
        """It is left to finish if it has begun, since stopping it would cost its worker."""
        self.done.set_result(None)

    def _conclude(self, outcome: Outcome, here: CompiledHere, written: frozenset[str]) -> Reason | None:
        dependencies: dict[str, str] | None = None
        match outcome:
            case _ if self._key in self._certifier.withdrawn:
                return Reason(Code.TRACE_REUSED)
            case Lowered() if outcome.evidence.unrepeatable:
                reason = Reason(Code.UNREPEATABLE, outcome.evidence.unrepeatable)
                dependencies = outcome.evidence.dependencies
            case Lowered(certificate):
                if certificate.written <= written and (found := certified(certificate, here)):
                    self._certifier.pages.put(certificate.evidence.pages, self._store)
                    publish(self._key, self._name, found, self._store)
                    return None
                reason, dependencies = Reason(Code.TRACES_DIFFER), certificate.evidence.dependencies
            case Refused():
                reason = outcome.explained(self._parts)
                dependencies = outcome.dependencies if reason.code in REMEMBERED else None
            case Raised():
                reason, dependencies = Reason(Code.RAISED, outcome.summary), outcome.evidence.dependencies
            case _:
                reason, dependencies = Reason(Code.WORKER_FAILED, "died while it traced"), {}
        if dependencies is not None:
            publish_refusal(self._key, self._name, reason, dependencies, self._store)
        return reason


class Certifier:
    """It has two workers, so that the evidence for JAX's own operations holds no library's state."""

    def __init__(self) -> None:
        host, workers = Host(is_silent=True), resources.requested_workers(None)
        self._pools = {own: WorkerPool(0 if workers == 0 else 1, _LINGER, host=host) for own in (False, True)}
        self._builder: TaskBuilder | None = None
        self._reached: frozenset[str] = frozenset()
        self._pending: set[Certification] = set()
        self.pages = functions.Pages()
        self.readings = {own: _Readings() for own in self._pools}
        self.withdrawn: set[str] = set()
        self.publishing = threading.Lock()
        atexit.register(self.finish)  # It runs before the pools are closed, since they registered first.

    @property
    def is_usable(self) -> bool:
        return self._pools[True].is_usable

    def start(self, request: Request, keyed: Keyed, observer: Observer, store: Store, state: str) -> Certification:
        """The worker will not have read `state`, if that is given. Raises `Fallback` if the job cannot go to one."""
        fingerprint = keyed.snapshot.fingerprint
        pool = self._pools[fingerprint.is_jaxs_own]
        if obstacle := pool.why_none_here:
            raise Fallback(*obstacle)
        pool.keep_fork_server()
        if state:
            self.readings[fingerprint.is_jaxs_own].differing.add(state)
        builder = self._builder = TaskBuilder(observer, background=True, keep=True, earlier=self._builder)
        task, _ = builder.task(request, keyed, builder.parcel([(request, keyed)]), 0, None, only_counts=False)
        builder.let_go()
        task = lowering_only(task, is_silent=True)
        certification = Certification(self, task, keyed, self._needs_a_new_worker(keyed), store)
        certification.future = pool.submit(certification)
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
