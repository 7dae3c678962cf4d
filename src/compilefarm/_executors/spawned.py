"""Workers for Windows: each is a fresh interpreter, reached through a named connection, with no fork server.

The connections are the standard library's. Those of `multiprocess` are the same, but importing it patches `pickle`.
"""

import contextlib
import pickle
import shutil
import socket
import sys
import threading
from multiprocessing import connection
from typing import Any, NoReturn

from .. import _process
from .._unmocked import os, subprocess, time
from . import launch
from .channel import send

_TICK = 0.02
_LONGEST_START = 60  # Seconds, until it listens. It imports JAX only after that.


class _Stream:
    """A connection, with those of a socket's methods that workers need."""

    def __init__(self, inner: Any) -> None:
        self._inner, self._unread = inner, memoryview(b"")
        self.fileno, self.close, self.sendall = inner.fileno, inner.close, self._send

    def _send(self, data: Any) -> None:
        if len(data):
            self._inner.send_bytes(data)

    def recv_into(self, buffer: memoryview) -> int:
        self._unread = self._unread or memoryview(self._inner.recv_bytes())
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def recv(self, size: int) -> bytes:
        """Whatever has arrived."""
        data = b""
        with contextlib.suppress(EOFError):
            while self._inner.poll():
                data += self._inner.recv_bytes()
        return data

    def setblocking(self, flag: bool) -> None:
        """`recv` never blocks, and the others always do."""

    def settimeout(self, seconds: float) -> None:
        """A connection has none."""


def start(is_silent: bool) -> list[Any]:
    """The parent's ends for a new worker, as a fork server would give them: its status, its tasks and its stages."""
    address, secret = connection.arbitrary_address(connection.default_family), os.urandom(32)  # type: ignore[attr-defined]
    folder = launch.private_folder()
    process = launch.interpreter("spawned", [], True, folder, is_silent, stdin=subprocess.PIPE)
    status, theirs = socket.socketpair()
    threading.Thread(target=_watch, args=[process, theirs, folder], name="compilefarm-worker", daemon=True).start()
    with contextlib.ExitStack() as undo:
        undo.enter_context(status)
        assert process.stdin
        with process.stdin:
            pickle.dump((address, secret), process.stdin)
        ends = [_Stream(undo.enter_context(_connect(address, secret, process))) for _ in range(2)]
        undo.pop_all()
    status.setblocking(True)
    return [status, *ends]


def _connect(address: str, secret: bytes, process: "subprocess.Popen[bytes]") -> Any:
    give_up = time.monotonic() + _LONGEST_START
    while process.poll() is None and time.monotonic() < give_up:
        with contextlib.suppress(FileNotFoundError, ConnectionError, EOFError):
            return connection.Client(address, authkey=secret)
        time.sleep(_TICK)
    raise OSError("it did not listen")


def _watch(process: "subprocess.Popen[bytes]", status: socket.socket, folder: str) -> None:
    """Report the worker's pid and then its exit status, and kill it if the other end is closed."""
    with status, contextlib.suppress(OSError):
        try:
            send(status, process.pid)
            while process.poll() is None and not connection.wait([status], 5 * _TICK):
                pass
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(folder, ignore_errors=True)
        send(status, process.returncode)


def main(parent: int) -> NoReturn:
    _process.is_worker = True
    address, secret = pickle.load(sys.stdin.buffer)
    abandoned = threading.Timer(_LONGEST_START, os._exit, [0])
    abandoned.start()
    with connection.Listener(address, authkey=secret) as listener:
        channel, stages = listener.accept(), listener.accept()
    abandoned.cancel()

    def leave_with_the_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            stages.recv_bytes()  # It never sends on this one.
        os._exit(0)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    from .._guards import confinement
    from . import worker

    confinement.begin(os.environ.pop(launch.FOLDER_VARIABLE))
    ends: list[Any] = [_Stream(channel), _Stream(stages)]
    worker.serve(None, *ends)
