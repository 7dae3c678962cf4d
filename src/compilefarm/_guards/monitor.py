"""Sees what no wrapper can: which code a trace runs, and what that code calls."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from .._files import OUR_FOLDER

# Before Python 3.12, the only native callables whose calls show are built-in functions and methods.
SEES_EVERY_CALL = sys.version_info >= (3, 12)


class _Thread(threading.local):
    pauses = 0
    is_busy = False  # With the recorder's own work.


class Monitor:
    """`on_start` is told of each code object the first time that it starts, and says whether to watch its calls.

    `on_call` is told of each of those calls, with its frame, unless it is to a Python function that is not `notable`.
    """

    def __init__(
        self, on_start: Callable[[CodeType, dict[str, Any]], bool], on_call: Callable[[FrameType, Any], None]
    ) -> None:
        self._on_start, self._on_call, self._is_watching = on_start, on_call, False
        self.thread = _Thread()
        self.notable: dict[CodeType, FunctionType] = {}
        self._on_return: dict[CodeType, Callable[[Any], None]] = {}
        if sys.version_info >= (3, 12):
            # It stays on, because each switch makes Python throw away all that it has specialised.
            self._tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
            events = sys.monitoring.events
            sys.monitoring.use_tool_id(self._tool, "compilefarm")
            sys.monitoring.register_callback(self._tool, events.PY_START, self._started)
            sys.monitoring.register_callback(self._tool, events.CALL, self._called)
            sys.monitoring.register_callback(self._tool, events.PY_RETURN, self._returned)
            sys.monitoring.set_events(self._tool, events.PY_START)
        else:
            self._seen: dict[int, tuple[CodeType, bool]] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.thread.pauses += 1
        try:
            yield
        finally:
            self.thread.pauses -= 1

    @contextlib.contextmanager
    def watching(self, on_return: dict[CodeType, Callable[[Any], None]]) -> Iterator[None]:
        """`on_return` are told what these code objects return."""
        self._on_return, self._is_watching = on_return, True
        try:
            self._switch(True)
            yield
        finally:
            self._is_watching = False
            self._switch(False)

    def _returned(self, code: CodeType, offset: int, value: Any) -> None:
        if self._is_watching and not self.thread.pauses and code in self._on_return:
            self._on_return[code](value)

    if sys.version_info >= (3, 12):

        def _switch(self, is_on: bool) -> None:
            for code in self._on_return if is_on else ():
                self._add_event(code, sys.monitoring.events.PY_RETURN)

        def _add_event(self, code: CodeType, event: int) -> None:
            sys.monitoring.set_local_events(self._tool, code, sys.monitoring.get_local_events(self._tool, code) | event)

        def _started(self, code: CodeType, offset: int) -> Any:
            if code.co_filename.startswith(OUR_FOLDER):
                return sys.monitoring.DISABLE
            if not self._is_watching or self.thread.pauses:
                return None
            if self._on_start(code, sys._getframe(1).f_globals):
                self._add_event(code, sys.monitoring.events.CALL)
            return sys.monitoring.DISABLE

        def _called(self, code: CodeType, offset: int, function: Any, first: Any) -> None:
            is_plain = type(function) is FunctionType and function.__code__ not in self.notable
            if not is_plain and self._is_watching and not self.thread.pauses:
                self._on_call(sys._getframe(1), function)
                if function is map or function is iter:  # They call their first argument, with no event.
                    self._on_call(sys._getframe(1), first if callable(first) else function)

    else:

        def _switch(self, is_on: bool) -> None:
            for setting in sys.setprofile, threading.setprofile:
                setting(self._profile if is_on else None)

        def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
            if event == "c_return" or self.thread.pauses:
                return
            seen = self._seen.get(id(frame.f_code))
            if event == "call":
                if seen is None:
                    self._seen[id(frame.f_code)] = frame.f_code, self._on_start(frame.f_code, frame.f_globals)
                if (function := self.notable.get(frame.f_code)) and (caller := frame.f_back):
                    self._profile(caller, "c_call", function)
            elif event == "c_call":
                if seen and seen[1]:
                    self._on_call(frame, argument)
            elif self._on_return and event == "return":
                self._returned(frame.f_code, 0, argument)
