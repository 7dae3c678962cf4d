"""Sees what no wrapper can: which code a trace runs, and what that code calls."""

import contextlib
import sys
import threading
from collections.abc import Callable, Container, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from .._files import OUR_FOLDER

# Before Python 3.12, the only native callables whose calls show are built-in functions and methods.
SEES_EVERY_CALL = sys.version_info >= (3, 12)
_LASTING = frozenset([BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, type])


class _Thread(threading.local):
    pauses = 0
    is_busy = False  # With the recorder's own work.


class Monitor:
    """`on_start` is told of each code object the first time that it starts, and says whether to watch its calls.

    `on_call` is told of each of those calls, with its frame, unless it is to a Python function. It says whether
    that callable is always harmless.
    """

    def __init__(
        self,
        on_start: Callable[[CodeType, dict[str, Any]], bool],
        on_call: Callable[[FrameType, Any], bool],
    ) -> None:
        self._on_start, self._on_call, self._is_watching = on_start, on_call, False
        self.thread = _Thread()
        self._harmless: set[Any] = set()
        self._on_return: dict[CodeType, Callable[[Any], None]] = {}
        self._before: dict[int, tuple[CodeType, Callable[[FrameType], None], Container[int]]] = {}  # By the code's id.
        self._at_start: dict[int, tuple[CodeType, Callable[[FrameType], None]]] = {}  # Likewise.
        if sys.version_info >= (3, 12):
            # It stays on, because each switch makes Python throw away all that it has specialised.
            self._tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
            events = sys.monitoring.events
            sys.monitoring.use_tool_id(self._tool, "compilefarm")
            sys.monitoring.register_callback(self._tool, events.PY_START, self._started)
            sys.monitoring.register_callback(self._tool, events.CALL, self._called)
            sys.monitoring.register_callback(self._tool, events.PY_RETURN, self._returned)
            sys.monitoring.register_callback(self._tool, events.INSTRUCTION, self._stepped)
            sys.monitoring.set_events(self._tool, events.PY_START)
        else:
            self._watches: dict[int, bool] = {}  # Whether each code object's calls are watched, by its id.
            self._seen: list[CodeType] = []  # This keeps those ids from being used again.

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

    def before(self, code: CodeType, offsets: Container[int], listener: Callable[[FrameType], None]) -> None:
        """From now on, tell the listener each time that one of these instructions is about to run."""
        self._before[id(code)] = code, listener, offsets
        if sys.version_info >= (3, 12):
            self._add_event(code, sys.monitoring.events.INSTRUCTION)

    def at_start(self, code: CodeType, listener: Callable[[FrameType], None]) -> None:
        """For `on_start` to call. Tell the listener of this start of the code, and of each later one."""
        self._at_start[id(code)] = code, listener

    def _is_listened_to(self, frame: FrameType) -> bool:
        """Tells the listener, if the instruction that is about to run has one."""
        _, listener, offsets = self._before[id(frame.f_code)]
        if frame.f_lasti in offsets and self._is_watching and not self.thread.pauses:
            listener(frame)
        return frame.f_lasti in offsets

    def _judge(self, frame: FrameType, function: Any) -> None:
        is_bound = type(function) is BuiltinFunctionType and not isinstance(function.__self__, ModuleType)
        if self._on_call(frame, function) and type(function) in _LASTING and not is_bound:
            self._harmless.add(function)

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
            if id(code) not in self._at_start and self._on_start(code, sys._getframe(1).f_globals):
                self._add_event(code, sys.monitoring.events.CALL)
            if id(code) not in self._at_start:
                return sys.monitoring.DISABLE
            return self._at_start[id(code)][1](sys._getframe(1))

        def _stepped(self, code: CodeType, offset: int) -> Any:
            return None if self._is_listened_to(sys._getframe(1)) else sys.monitoring.DISABLE

        def _called(self, code: CodeType, offset: int, function: Any, first: Any) -> None:
            if function is map or function is iter:  # They call their first argument, with no event.
                function = first if callable(first) else len
            kind = type(function)
            if kind is FunctionType or (kind in _LASTING and function in self._harmless):
                return
            if self._is_watching and not self.thread.pauses:
                self._judge(sys._getframe(1), function)

    else:
        # The trace function hears of each start. The profile function hears of much more, so it is set only while the
        # code that is running has its calls watched.

        def _switch(self, is_on: bool) -> None:
            sys.setprofile(None)
            for setting in sys.settrace, threading.settrace:
                setting(self._entered if is_on else None)

        def _entered(self, frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            if (is_watched := self._watches.get(id(code))) is None:
                if self.thread.pauses:
                    return None
                self._seen.append(code)
                is_watched = self._watches[id(code)] = self._on_start(code, frame.f_globals)
            if id(code) in self._at_start and self._is_watching and not self.thread.pauses:
                self._at_start[id(code)][1](frame)
            if not is_watched and sys.getprofile() is None:
                return None
            sys.setprofile(self._profile if is_watched else None)
            frame.f_trace_lines, frame.f_trace_opcodes = False, id(code) in self._before
            return self._left

        def _left(self, frame: FrameType, event: str, argument: Any) -> None:
            if event == "opcode":
                self._is_listened_to(frame)
            elif event == "return":
                self._returned(frame.f_code, 0, argument)
                sys.setprofile(self._profile if frame.f_back and self._watches.get(id(frame.f_back.f_code)) else None)

        def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
            if event == "c_call" and argument not in self._harmless and self._watches.get(id(frame.f_code)):
                self._judge(frame, argument) if self._is_watching and not self.thread.pauses else None
