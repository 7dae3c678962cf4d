"""Two ways to see what no wrapper can: which code a trace runs, and whether native code reads a file."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .._files import OUR_FOLDER

_TOOL = 4  # One of the two that `sys.monitoring` has not set aside for debuggers, coverage and profilers.
_stat = os.stat  # Before anything wraps it.


class Monitor:
    """Tells of each code object, with its globals, the first time that it starts while this is watching."""

    def __init__(self, on_start: Callable[[CodeType, dict[str, Any]], None]) -> None:
        self._on_start, self._is_watching = on_start, False
        self.pauses = 0
        self._seen: dict[int, CodeType] = {}
        if sys.version_info >= (3, 12):
            # It stays on, because each switch makes Python throw away all that it has specialised.
            sys.monitoring.use_tool_id(_TOOL, "compilefarm")
            sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, self._started)
            sys.monitoring.set_events(_TOOL, sys.monitoring.events.PY_START)

    if sys.version_info >= (3, 12):

        def _started(self, code: CodeType, offset: int) -> Any:
            if self._is_watching and not self.pauses:
                self._on_start(code, sys._getframe(1).f_globals)
            elif not code.co_filename.startswith(OUR_FOLDER):
                return None
            return sys.monitoring.DISABLE

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        seen = self._seen

        def called(frame: FrameType, event: str, argument: Any) -> None:
            if id(frame.f_code) not in seen and not self.pauses:
                seen[id(frame.f_code)] = frame.f_code
                self._on_start(frame.f_code, frame.f_globals)

        settings = (sys.settrace, threading.settrace) if sys.version_info < (3, 12) else ()
        self._is_watching = True
        try:
            for setting in settings:
                setting(called)
            yield
        finally:
            for setting in settings:
                setting(None)
            self._is_watching = False


class NativeReads:
    """Linux counts the bytes that a process reads. Any beyond the files that Python opened were read by native code."""

    def __init__(self) -> None:
        self.were_made, self._excess, self._own = False, 0, 0
        try:
            self._counters: int | None = os.open("/proc/self/io", os.O_RDONLY)
        except OSError:
            self._counters = None

    def _bytes_read(self) -> int:
        if self._counters is None:
            return 0
        text = os.pread(self._counters, 256, 0)
        self._own += len(text)
        return int(text.split(None, 2)[1]) - self._own + len(text)

    def allow(self, file: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            self._excess -= _stat(file).st_size

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._excess = -self._bytes_read()
        yield
        self.were_made = self._excess + self._bytes_read() > 0

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        before, excess = self._bytes_read(), self._excess
        try:
            yield
        finally:
            self._excess = excess - (self._bytes_read() - before)
