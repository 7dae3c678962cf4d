"""The parent's hold on a nursery and its workers. It imports no JAX, so that a nursery can start first."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from . import launch, resources
from .messages import Died, Offer, Outcome, Outdated, Refused, Startup, Task, TimedOut, Wants, receive, send

_TICK = 0.1
_LONGEST_START = 300
_RECYCLE_ABOVE = 1536 << 20  # Resident bytes. XLA and JAX's caches give little back, and a new fork costs milliseconds.
_IDLE_LIMIT = 130_000_000  # Bytes of its own that a worker may hold while it has nothing to do.

_open: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _close_in_a_fork() -> None:
    """A fork of the parent would keep the workers alive, and could take their replies."""
    for end in list(_open):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_a_fork)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever the user gave `socket.setdefaulttimeout`.
    return pair


class LocalPool:
    """Workers on this machine: a pool, and its only machine."""

    def __init__(self) -> None:
        self.size, self._free, self._measured = 0, 0, -math.inf
        self._lock = threading.RLock()
        self._nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> None:
        """Start the nursery, unless it runs. This returns at once; the nursery then takes a second to import JAX."""
        with self._lock:
            if self._nursery and self._nursery[0].poll() is None:
                return
            self.stop()
            ours, theirs = _socket_pair()
            _open.add(ours)
            with theirs, contextlib.ExitStack() as undo:
                undo.enter_context(ours)
                self._nursery = launch.interpreter("nursery", [theirs.fileno()], new_session=True), ours
                undo.pop_all()

    def stop(self) -> None:
        """End the nursery and every worker. The pool can be started again."""
        with self._lock:
            if self._nursery:
                (process, control), self._nursery = self._nursery, None
                control.close()
                process.terminate()
                try:
                    process.wait(0.5)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()

    def machines(self) -> "list[LocalPool]":
        return [self]

    def free_memory(self) -> int:
        if time.monotonic() - self._measured > 2 * _TICK:
            self._free, self._measured = resources.free_memory(), time.monotonic()
        return self._free

    def accepts(self, kind: str | None) -> bool:
        return True

    def seat(self) -> "LocalSeat":
        return LocalSeat(self)

    def _send_to_nursery(self, descriptors: list[int]) -> None:
        self.start()
        assert self._nursery
        socket.send_fds(self._nursery[1], [b"w"], descriptors)

    def request_worker(self, modules: frozenset[str]) -> list[Connection]:
        """The parent's ends of a new worker's sockets: its status, its tasks and its stages."""
        with contextlib.ExitStack() as stack, self._lock:
            pairs = [[stack.enter_context(end) for end in _socket_pair()] for _ in range(3)]
            descriptors = [theirs.fileno() for _, theirs in pairs]
            try:
                self._send_to_nursery(descriptors)
            except ConnectionError:  # A dying process closes its sockets some time before it can be seen to have ended.
                self.stop()
                self._send_to_nursery(descriptors)
            ends = [Connection(ours.detach()) for ours, _ in pairs]
        _open.update(ends)
        ends[0].send_bytes(json.dumps(sorted(modules)).encode())
        return ends


class _Worker:
    def __init__(self, pool: LocalPool, task: Task) -> None:
        self.startup: Startup = task.startup
        # Stages have a socket that nobody waits on: waking up for each would be a large share of a small job.
        self._status, self._channel, self._stages = pool.request_worker(task.parcel.modules)
        os.set_blocking(self._stages.fileno(), False)
        self._process: psutil.Process | None = None
        self._holds: tuple[str, str] = ("", "")
        self.memory, self.stage, self.is_ready = 0, "start", False
        self._deadline, self._timeout = math.inf, math.inf

    def run(self, message: Task | Offer, on_stage: Callable[[str], None]) -> Outcome | Outdated | Wants:
        if isinstance(message, Task):
            self.stage, self._timeout = "start", message.timeout or math.inf
            self._deadline = time.monotonic() + _LONGEST_START

        def tick() -> None:
            self._look()
            if self.stage != "start":
                on_stage(self.stage)
            if time.monotonic() > self._deadline:
                raise TimeoutError

        try:
            if isinstance(message, Task) and not self.is_ready:
                send(self._channel, (message.startup, message.setting.environment))
                self._process = psutil.Process(self._next(self._status, tick))
                if isinstance(answer := self._next(self._channel, tick), Refused):
                    return answer
                self.is_ready = True
            send(self._channel, self._without_what_it_holds(message) if isinstance(message, Task) else message)
            outcome: Outcome | Outdated | Wants = self._next(self._channel, tick)
        except TimeoutError:
            return TimedOut(self.stage)
        except (EOFError, OSError, psutil.Error):
            self._look()
            return Died(self._cause_of_death(), self.stage, self.memory)
        self._look()
        return outcome

    def _without_what_it_holds(self, task: Task) -> Task:
        held, self._holds = self._holds, (task.setting.token, task.parcel.token)
        setting: Any = None if held[0] == task.setting.token else task.setting
        parcel: Any = None if held[1] == task.parcel.token else task.parcel
        return dataclasses.replace(task, setting=setting, parcel=parcel)

    def _next(self, source: Connection, tick: Callable[[], None]) -> Any:
        # A worker that left a child behind gives no EOF when it dies, so listen for the nursery's word too.
        while not (ready := wait({source, self._status}, _TICK)):
            tick()
        if source not in ready:
            raise EOFError
        return source.recv() if source is self._status else receive(source)

    def _look(self) -> None:
        """Bring `stage` and `memory` up to date. The job's time runs from its first stage."""
        was = self.stage
        with contextlib.suppress(OSError):
            self.stage = [was, *os.read(self._stages.fileno(), 4096).decode().split()][-1]
        if was == "start" != self.stage:
            self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(psutil.Error):
            self.memory = (self._process and self._process.memory_info().rss) or self.memory

    def own_memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._process.memory_full_info().uss if self._process else 0
        return self.memory

    def _cause_of_death(self) -> str:
        try:
            if self._process is None or not self._status.poll(2):
                return "was lost"
            code = self._status.recv()
        except (EOFError, OSError):
            return "was lost with its nursery"
        if code >= 0:
            return f"exited with status {code}"
        names = {int(number): number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def kill(self) -> None:
        """Safe from any thread: it only tells the nursery, whose report then wakes the thread that waits."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._status.fileno())) as status:
            status.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for end in self._status, self._channel, self._stages:
            end.close()


class LocalSeat:
    elsewhere = None

    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool
        self._worker: _Worker | None = None
        self._lock = threading.Lock()
        self.is_interrupted = False

    def run(self, task: Task, on_stage: Callable[[str], None], fresh: bool = False) -> Any:
        """An `Outcome`, or `Wants` if the task is from another machine."""
        if self._worker and (fresh or self._worker.startup != task.startup):
            self.vacate()
        for last_try in False, False, True:
            try:
                with self._lock:
                    if self.is_interrupted:
                        break
                    self._worker = self._worker or _Worker(self._pool, task)
            except OSError as error:
                outcome: Outcome | Outdated | Wants = Died(f"could not be started ({error})", "start", 0)
            else:
                outcome = self.tell(task, on_stage)
            # What happens before the job starts is not the job's doing.
            if isinstance(outcome, Died | TimedOut) and outcome.stage == "start":
                if last_try or isinstance(outcome, TimedOut):
                    how = outcome.how if isinstance(outcome, Died) else "hung"
                    return Refused(f"a worker {how} before it could begin", unfit=True)
            elif not isinstance(outcome, Outdated):
                return outcome
        return Refused("no worker could take it")

    def tell(self, message: Task | Offer, on_stage: Callable[[str], None]) -> Outcome | Outdated | Wants:
        """Send a message to the present worker, and wait for its answer."""
        worker = self._worker
        assert worker
        outcome = worker.run(message, on_stage)
        is_spent = not worker.is_ready or (worker.memory > _RECYCLE_ABOVE and not isinstance(outcome, Wants))
        if is_spent or isinstance(outcome, Died | TimedOut | Outdated):
            self.vacate()
        return outcome

    @property
    def is_occupied(self) -> bool:
        return self._worker is not None

    def rest(self) -> None:
        if self._worker and self._worker.own_memory() > _IDLE_LIMIT:
            self.vacate()

    def interrupt(self) -> None:
        with self._lock:
            self.is_interrupted = True
            if self._worker:
                self._worker.kill()

    def vacate(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.close()
            self._worker = None
