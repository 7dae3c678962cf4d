"""Threads for work that releases the GIL: loading, compiling and transfers.

`ThreadPoolExecutor` runs its whole queue at exit, and a daemon thread that is still inside XLA crashes the process.
"""

import atexit
import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import _process
from ._errors import summary

_STACK = 64 << 20  # XLA recurses over long programs. Untouched pages cost nothing.
_LINGER = 0.2


class Threads:
    """Exit waits for the calls that are running, unless they are to be abandoned."""

    def __init__(self, name: str, most: Callable[[], int], is_abandoned: bool = False) -> None:
        self._name, self._limit = name, most
        self._reset()
        if not is_abandoned:
            atexit.register(self._finish_running_calls)
        _process.in_each_fork(self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._most = self._idle = 0

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        with self._changed:
            self._most = self._most or self._limit()
            self._queue.append(functools.partial(_run, future, function, *arguments))
            self._changed.notify()
            if len(self._queue) > self._idle and len(self._threads) < self._most:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                previous = threading.stack_size(_STACK)
                try:
                    thread.start()
                finally:
                    threading.stack_size(previous)
                self._threads.add(thread)
        return future

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._queue or self._most < 0, _LINGER)
                self._idle -= 1
                if not self._queue or self._most < 0:
                    self._threads.discard(threading.current_thread())
                    return
                call = self._queue.popleft()
            call()
            del call

    def _finish_running_calls(self) -> None:
        with self._changed:
            self._most, running = -1, list(self._threads)
            self._changed.notify_all()
        _process.is_ending = True
        for thread in running:
            thread.join()
        _process.is_ending = False
        self._queue.clear()
        self._most = 0  # A later exit handler may still call a Function.


def _run(future: "Future[Any]", function: Callable[..., Any], *arguments: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            value = function(*arguments)
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # A callback, say, has called `sys.exit`. The thread lives on.
            future.set_exception(RuntimeError(f"it raised {summary(error)} on a thread of compilefarm's"))
        else:
            future.set_result(value)
