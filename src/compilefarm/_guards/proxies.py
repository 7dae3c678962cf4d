"""What a trace is given in place of native objects, whose own methods cannot be wrapped."""

import contextlib
import os
from collections.abc import Callable
from typing import Any


class Entropy(int):
    """Random bits for NumPy to seed a generator with. `RandomState(seed)` asks for some too, and drops them at once."""

    on_dropped: Callable[[], None]

    def __del__(self) -> None:
        self.on_dropped()


class Arguments(list[str]):
    """`sys.argv`."""


class _Entry:
    """A `DirEntry`."""

    def __init__(self, entry: Any) -> None:
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._entry.path, follow_symlinks=follow_symlinks)


class Listing(contextlib.closing):  # type: ignore[type-arg]
    def __init__(self, listing: Any) -> None:
        super().__init__(listing)
        self.close = listing.close

    def __enter__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> _Entry:
        return _Entry(next(self.thing))  # type: ignore[attr-defined]


class Stream:
    """`sys.stdout` or `sys.stderr`. It tells of each write, and of each question, such as for its encoding."""

    def __init__(self, stream: Any, on_write: Callable[[], None], on_question: Callable[[str], None]) -> None:
        self._stream, self._on_write, self._on_question = stream, on_write, on_question

    def __getattr__(self, name: str) -> Any:
        if name in ("write", "writelines", "buffer"):
            self._on_write()
        elif name != "flush" and not name.startswith("__"):
            self._on_question(name)
        return getattr(self._stream, name)
