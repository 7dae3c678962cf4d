"""The fork server: a fresh interpreter that imports JAX, starts no backend, and so may fork workers in milliseconds.

A request brings three sockets. The worker gets two. On the third the fork server reports the worker's pid and later its
exit status, and the parent closes it to have the worker killed. So a parent that dies kills its workers.
"""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, NoReturn

import multiprocess

from .. import _libraries as libraries
from .. import _process
from .._errors import ignoring_errors
from .._fingerprint import packages
from .._guards import confinement
from .._jax import capabilities, private
from . import launch, worker
from .channel import adopt, receive, send

_TICK = 0.5
_FOR_LOWERING = ["jaxlib.mlir.dialects.mhlo", "jaxlib.mlir.dialects.builtin"]  # JAX imports them at first use.


class _ForkServer:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control, self._parent = control, parent
        self._executors: dict[socket.socket, Any] = {}
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)

    def serve(self) -> NoReturn:
        signal.set_wakeup_fd(self._bell.fileno())
        for number in signal.SIGCHLD, signal.SIGTERM:
            signal.signal(number, lambda *_: None)
        try:
            # A fork of the parent may keep its end of the sockets open, so watch the parent's id too.
            while os.getppid() == self._parent:
                ready = wait([self._control, self._alarm, *self._executors], _TICK)
                if self._alarm in ready and signal.SIGTERM in self._alarm.recv(4096):
                    break
                for status in [
                    status for status, process in self._executors.items() if status in ready or _ended(process)
                ]:
                    self._bury(status)
                if self._control in ready and not self._start_worker():
                    break
        finally:
            for process in self._executors.values():
                _kill(process)
            for status in list(self._executors):
                self._bury(status)
            confinement.end()
            os._exit(0)

    def _start_worker(self) -> bool:
        message, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
        if not message:
            return False
        status, *ends = map(adopt, descriptors)
        with contextlib.suppress(EOFError, OSError):
            _preload(receive(status))
            if sys.platform == "linux" and private.backend_started() is False:
                process = self._fork(ends, status)
            else:
                process = launch.interpreter("worker", descriptors[1:], False, confinement.folder)
            self._executors[status] = process
            send(status, process.pid)
        for end in ends:
            end.close()
        return True

    def _fork(self, ends: list[socket.socket], status: socket.socket) -> Any:
        def run() -> None:
            signal.set_wakeup_fd(-1)
            for number in signal.SIGCHLD, signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
            inherited: list[Any] = [self._control, self._alarm, self._bell, status, *self._executors]
            for end in inherited:
                end.close()
            worker.serve(server, *ends)

        server = os.getpid()
        process = multiprocess.get_context("fork").Process(target=run)
        process.start()
        return process

    def _bury(self, status: socket.socket) -> None:
        process = self._executors.pop(status)
        _kill(process)
        if isinstance(process, subprocess.Popen):
            code = process.wait()
        else:
            process.join()
            code = process.exitcode
            process.close()
        with status, contextlib.suppress(OSError):
            send(status, code)


def _ended(process: Any) -> bool:
    return (process.poll() if isinstance(process, subprocess.Popen) else process.exitcode) is not None


def _kill(process: Any) -> None:
    """Kill a worker, and whatever it left running in its process group."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _preload(modules: Sequence[str]) -> None:
    """Import libraries here, once, and not in every worker. A failure will show again in the worker."""
    for name in modules:
        top = name.partition(".")[0]
        if name not in sys.modules and packages.requirements(top).isdisjoint(libraries.START_A_BACKEND):
            with ignoring_errors("importing a library ahead of the workers"):
                importlib.import_module(name)


def main(parent: int, descriptor: int) -> NoReturn:
    _process.is_worker = True
    capabilities.losses()  # This imports the private modules that a worker will need.
    _preload(_FOR_LOWERING)
    confinement.begin(os.environ.pop(launch.FOLDER_VARIABLE))
    _ForkServer(adopt(descriptor), parent).serve()
