"""The parent's hold on a fork server and its workers. It imports no JAX, so that a fork server can start first."""

import contextlib
import dataclasses
import itertools
import math
import multiprocessing.connection
import selectors
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import _process
from .._files import reopen_standard_streams
from .._reasons import Code, Reason
from .._storage import locks
from .._unmocked import time
from . import launch, processes, resources, spare, spawned
from .channel import receive, send
from .messages import WAITS, Died, Offer, Outcome, Outdated, Refused, Startup, Task, TimedOut, Wants

_TICK = 0.1
_LONGEST_START = _LONGEST_TRANSFER = 300
_RECYCLE_ABOVE = 1536 << 20  # Resident bytes. XLA and JAX's caches give little back, and a new fork costs milliseconds.
_IDLE_LIMIT = 130_000_000  # Bytes of its own that a worker may hold while it has nothing to do.

_open: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _close_in_a_fork() -> None:
    """A fork of the parent would keep the workers alive, and could take their replies."""
    for end in list(_open):
        end.close()


_process.in_each_fork(_close_in_a_fork)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    reopen_standard_streams()
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever the user gave `socket.setdefaulttimeout`.
    return pair


def _readable(ends: list[Any], timeout: float) -> list[Any]:
    """Only Windows has a use for `multiprocessing`'s way, which reads a clock that a test may have stopped."""
    if sys.platform == "win32":
        return multiprocessing.connection.wait(ends, timeout)
    with selectors.PollSelector() as selector:
        for end in ends:
            selector.register(end, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


class _Overdue(Exception):
    pass


class Host:
    """This machine, as one that has workers."""

    def __init__(self, is_silent: bool = False) -> None:
        self._is_silent = is_silent
        self.size, self._free, self._measured = 0, 0, -math.inf
        self._lock, self.slots_made = threading.RLock(), itertools.count()
        self._fork_server: spare.Server | None = None
        self.may_be_stuck = False  # A request for a worker was given up before the fork server answered it.
        # The last worker that could not start: what it was for, and why. The request's other jobs need not try.
        self.failure: tuple[Any, Refused] | None = None

    def start(self) -> None:
        """Start the fork server, unless it runs. This returns at once, and the server takes a second to import JAX."""
        with self._lock:
            if self.is_serving:
                return
            self.stop()
            self._fork_server, self.may_be_stuck = spare.take(self._is_silent) or self._launch(), False

    def _launch(self) -> spare.Server:
        ours, theirs = _socket_pair()
        _open.add(ours)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            folder = launch.private_folder()
            process = launch.interpreter("fork_server", [theirs.fileno()], True, folder, self._is_silent)
            undo.pop_all()
        return spare.Server(process, ours, spare.circumstances(self._is_silent), folder)

    def stop(self, may_keep: bool = False) -> None:
        """End the fork server and every worker. One that has no worker `may_keep` going, as the spare."""
        with self._lock:
            server, self._fork_server = self._fork_server, None
            if server and not (may_keep and not self.may_be_stuck and spare.keep(server)):
                server.end()

    @property
    def is_started(self) -> bool:
        return self._fork_server is not None

    @property
    def pid(self) -> int | None:
        server = self._fork_server
        return server.process.pid if server else None

    @property
    def is_serving(self) -> bool:
        server = self._fork_server
        return not launch.CAN_PASS_DESCRIPTORS or bool(server and server.process.poll() is None)

    def free_memory(self) -> int:
        if time.monotonic() - self._measured > 5 * _TICK:
            self._free, self._measured = resources.free_memory(), time.monotonic()
        return self._free

    def accepts(self, kind: str | None) -> bool:
        return True

    def slot(self) -> "HostSlot":
        return HostSlot(self)

    def _send_to_fork_server(self, descriptors: list[int]) -> None:
        self.start()
        assert self._fork_server
        socket.send_fds(self._fork_server.control, [b"w"], descriptors)

    def request_worker(self, modules: tuple[str, ...]) -> tuple[list[socket.socket], list[socket.socket]]:
        """The parent's ends of a new worker's sockets, for its status, its tasks and its stages, and then its own.

        Those must stay open until it answers, because macOS loses a descriptor that is closed on its way.
        """
        if not launch.CAN_PASS_DESCRIPTORS:
            return spawned.start(self._is_silent), []
        with contextlib.ExitStack() as stack, self._lock:
            pairs = [[stack.enter_context(end) for end in _socket_pair()] for _ in range(3)]
            descriptors = [theirs.fileno() for _, theirs in pairs]
            try:
                self._send_to_fork_server(descriptors)
            except ConnectionError:  # A dying process closes its sockets some time before it can be seen to have ended.
                self.stop()
                self._send_to_fork_server(descriptors)
            send(pairs[0][0], modules)
            stack.pop_all()
        _open.update(end for pair in pairs for end in pair)
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]


class _Worker:
    def __init__(self, host: Host, task: Task) -> None:
        self.startup: Startup = task.startup
        # Stages have a socket that nobody waits on: waking up for each would be a large share of a small job.
        (self._status, self._channel, self._stages), self._in_transit = host.request_worker(task.parcel.modules)
        self._host, self._ticks_stopped = host, 0
        self._channel.settimeout(_LONGEST_TRANSFER)
        self._stages.setblocking(False)
        self._worker_pid: int | None = None
        self._holds: tuple[str, str] = ("", "")
        self.memory, self.stage, self.is_ready = 0, "start", False
        self.memory_at_start = 0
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
                raise _Overdue
            self._ticks_stopped = (self._ticks_stopped + 1) * bool(self._pid and processes.is_stopped(self._pid))
            if self._ticks_stopped * _TICK > locks.SILENCE:
                if self._in_transit:
                    self._host.stop()
                raise EOFError
            if self._in_transit and not self._host.is_serving:
                raise EOFError

        try:
            if isinstance(message, Task) and not self.is_ready:
                self._worker_pid = self._next(self._status, tick)
                while self._in_transit:
                    self._in_transit.pop().close()
                send(self._channel, (message.startup, message.caller.environment))
                if isinstance(answer := self._next(self._channel, tick), Refused):
                    return answer
                self.is_ready = True
            send(self._channel, self._without_what_it_holds(message) if isinstance(message, Task) else message)
            outcome: Outcome | Outdated | Wants = self._next(self._channel, tick)
        except _Overdue:
            return TimedOut(self.stage)
        except (EOFError, OSError):
            self._look()
            return Died(self._cause_of_death(), self.stage, self.memory)
        self._look()
        return outcome

    @property
    def _pid(self) -> int | None:
        """That of the process which owes an answer."""
        return self._worker_pid or self._host.pid

    def _without_what_it_holds(self, task: Task) -> Task:
        held, self._holds = self._holds, (task.caller.token, task.parcel.token)
        caller: Any = None if held[0] == task.caller.token else task.caller
        parcel: Any = None if held[1] == task.parcel.token else task.parcel
        return dataclasses.replace(task, caller=caller, parcel=parcel)

    def _next(self, source: socket.socket, tick: Callable[[], None]) -> Any:
        # A worker that left a child behind gives no EOF when it dies, so listen for the fork server's word too.
        while not (ready := _readable(list({source, self._status}), _TICK)):
            tick()
        if source not in ready:
            raise EOFError
        return receive(source)

    def _look(self) -> None:
        """Bring `stage` and `memory` up to date. The job's time runs from its first stage."""
        was, words = self.stage, []
        with contextlib.suppress(OSError):
            words = self._stages.recv(4096).decode().split()
        self.stage = [was, *(word for word in words if word != WAITS)][-1]
        if was == "start" != self.stage:
            self._deadline = time.monotonic() + self._timeout
        if WAITS in words:  # The holder may be suspended, which is no fault of the function's.
            self._deadline += locks.SILENCE + 1
        self.memory = (self._worker_pid and processes.memory(self._worker_pid)) or self.memory

    def own_memory(self) -> int:
        return processes.memory(self._worker_pid, only_its_own=True) if self._worker_pid else 0

    def _cause_of_death(self) -> str:
        if self._ticks_stopped:
            return "was suspended"
        try:
            if self._worker_pid is None or not _readable([self._status], 2):
                return "was lost"
            code = receive(self._status)
        except (EOFError, OSError):
            return "was lost with its fork server"
        if code >= 0:
            return f"exited with status {code}"
        names = {int(number): number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def kill(self) -> None:
        """Safe from any thread: it only tells the fork server, whose report then wakes the thread that waits."""
        with contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._host.may_be_stuck |= bool(self._in_transit)
        for end in self._status, self._channel, self._stages, *self._in_transit:
            end.close()


class HostSlot:
    elsewhere = None

    def __init__(self, host: Host) -> None:
        self._host, self._number = host, next(host.slots_made)
        self._worker: _Worker | None = None
        self._lock = threading.Lock()
        self.is_interrupted = False

    def run(self, task: Task, on_stage: Callable[[str], None], fresh: bool = False) -> Any:
        """An `Outcome`, or `Wants` if the task is from another machine."""
        if task.alternatives:  # Each slot keeps to one GPU, so that it keeps its worker.
            task = dataclasses.replace(task, startup=task.alternatives[self._number % len(task.alternatives)])
        if self._worker and (fresh or self._worker.startup != task.startup):
            self.vacate()
        demand, failure = (task.caller.token, task.startup, task.parcel.modules), self._host.failure
        if not self._worker and failure and failure[0] == demand:
            return failure[1]
        outcome = self._run(task, on_stage)
        if not self._worker and isinstance(outcome, Refused) and outcome.unfit:
            self._host.failure = demand, outcome
        return outcome

    def _run(self, task: Task, on_stage: Callable[[str], None]) -> Any:
        for last_try in False, False, True:
            try:
                with self._lock:
                    if self.is_interrupted:
                        break
                    self._worker = self._worker or _Worker(self._host, task)
            except OSError as error:
                outcome: Outcome | Outdated | Wants = Died(f"could not be started ({error})", "start", 0)
            else:
                outcome = self.tell(task, on_stage)
            # What happens before the job starts is not the job's doing.
            if isinstance(outcome, Died | TimedOut) and outcome.stage == "start":
                if last_try or isinstance(outcome, TimedOut):
                    how = outcome.how if isinstance(outcome, Died) else "hung"
                    return Refused(Reason(Code.WORKER_FAILED, f"{how} before it could begin"), unfit=True)
            elif not isinstance(outcome, Outdated):
                return outcome
        return Refused(Reason(Code.WORKER_FAILED, "could not take it"))

    def tell(self, message: Task | Offer, on_stage: Callable[[str], None]) -> Outcome | Outdated | Wants:
        """Send a message to the present worker, and wait for its answer."""
        worker = self._worker
        assert worker
        outcome = worker.run(message, on_stage)
        if worker.startup.gpus and not isinstance(outcome, Wants):  # By now it has CUDA's libraries, as any would.
            worker.memory_at_start = worker.memory_at_start or worker.memory
        has_grown = worker.memory - worker.memory_at_start > _RECYCLE_ABOVE
        is_spent = not worker.is_ready or (has_grown and not isinstance(outcome, Wants))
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
