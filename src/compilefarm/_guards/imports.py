"""The user's modules that a trace is the first to import.

The caller repeats the import, which is right only if the trace leaves them as they were imported.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._fingerprint.graph import Graph
from .._fingerprint.walk import fingerprint
from .._reasons import Code, Fallback, Reason


class FirstImports:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.objects: list[Any] = []  # All that the modules reach.
        self._digest, self._depth = "", 0
        self._objection: Reason | None = None

    @contextlib.contextmanager
    def importing(self, unwatched: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        """One module may change another as it is imported, so they are compared only between whole imports."""
        if not self._depth:
            with unwatched():
                self._look(may_have_changed=False)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                with unwatched():
                    self._look(may_have_changed=True)

    def _look(self, may_have_changed: bool) -> None:
        if not self.names or self._objection:
            return
        try:
            found = fingerprint(Graph(), {f"`{name}`": sys.modules.get(name) for name in self.names})
        except Fallback as fallback:
            self._objection = fallback.reason
            return
        if found.digest != self._digest and not may_have_changed:
            self._objection = Reason(Code.SIDE_EFFECTS, f"it imports `{self.names[-1]}`, and changes what that holds")
        self._digest, self.objects = found.digest, found.objects

    def require_repeatable(self, writes_objects: bool) -> None:
        """After the trace. Raises `Fallback`. An import may have made or read those writes, in an unknown order."""
        self._look(may_have_changed=False)
        if self._objection:
            raise Fallback(*self._objection)
        if self.names and writes_objects:
            raise Fallback(Code.SIDE_EFFECTS, f"it both imports `{self.names[-1]}` and writes")
