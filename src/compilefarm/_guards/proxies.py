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
    def __init__(self, stream: Any, before: Callable[[], None]) -> None:
        self._stream, self._before = stream, before

    def __getattr__(self, name: str) -> Any:
        if name in ("write", "writelines", "buffer"):
            self._before()
        return getattr(self._stream, name)
