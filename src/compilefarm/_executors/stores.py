"""The cache as a worker sees it. What the worker cannot reach, it asks the caller for."""

import contextlib
from collections.abc import Callable, Iterator

from .._storage.entry import Entry
from .._storage.store import Store
from .messages import WAITS


class WorkersStore(Store):
    """The cache's folder. Only the caller talks to the remote."""

    def __init__(
        self, folder: str | None, ask: Callable[[list[str]], Entry | None] | None, announce: Callable[[str], None]
    ) -> None:
        super().__init__(folder)
        self._ask, self._announce = ask, announce

    @contextlib.contextmanager
    def lock(self, key: str, wait: bool) -> Iterator[bool]:
        with super().lock(key, wait=False) as is_ours:
            if is_ours:
                yield True
                return
        self._announce(WAITS)
        with super().lock(key, wait) as is_ours:
            yield is_ours

    def fetch_programs(self, keys: list[str]) -> bool:
        return bool(self._ask and self._ask(keys))


class CallersStore(Store):
    """For one job on another machine. The caller looks its program up, holds the lock, and stores the result."""

    def __init__(self, ask: Callable[[list[str]], Entry | None]) -> None:
        super().__init__(None)
        self._ask, self._offered = ask, dict[str, Entry | None]()

    def fetch_programs(self, keys: list[str]) -> bool:
        self._offered[keys[0]] = self._ask(keys)
        return True

    def read(self, kind: str, key: str) -> Entry | None:
        return self._offered.get(key)
