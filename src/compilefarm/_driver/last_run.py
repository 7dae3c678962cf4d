"""What the last run of this script did, as hints: which executables it loaded, and which keys were not worth taking."""

import json
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._digest import digest
from .._executors.threads import Threads
from .._files import working_folder
from .._jax import devices, executable
from .._storage import programs
from .._storage.entry import Entry
from .._storage.store import Store
from . import history

# How far loading runs ahead of use. What is loaded and then not used is held for no longer than that.
_MOST_AHEAD, _MOST_BYTES_AHEAD = 128, 64 << 20
_MOST_REMEMBERED = 20_000
# Each turn at the GIL delays the running program. So there is one thread, and the program's own reads the files.
_loader = Threads("compilefarm-load-ahead", most=1)


class _Load(NamedTuple):
    key: str
    options: int  # A place in the list of distinct ones.
    size: int


def _index() -> str:
    """The script or module, without its arguments."""
    command = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return digest("\0".join(["run", working_folder(), *command[1:]]))


class LastRun:
    def __init__(self, store: Store) -> None:
        self._store, self._name, self._lock = store, _index(), threading.Lock()
        entry = store.read(history.KIND, self._name)
        self._stored = json.loads(entry.body()) if entry else {"loads": [], "options": [], "costly": []}
        self._loads = [_Load(*load) for load in self._stored["loads"]]
        self._places = {load.key: place for place, load in enumerate(self._loads)}
        self._ahead: dict[int, Future[Any]] = {}
        self._next = 0
        self._used: dict[str, _Load] = {}
        self._options: dict[tuple[Any, bytes], int] = {}
        self._was_costly, self._costly = frozenset(self._stored["costly"]), set[str]()

    def is_costly(self, name: str) -> bool:
        if name in self._was_costly:
            self._costly.add(name)
        return name in self._costly

    def note_costly(self, name: str) -> None:
        self._costly.add(name)

    def begin(self) -> None:
        """Only once the program itself has started the backend: until then it may still change XLA's flags."""
        if not self._next:
            with self._lock:
                self._advance(0)

    def take(self, key: str, entry: Entry | None, used: Sequence[Any], options: bytes) -> Any:
        """Note that a program with no callbacks is wanted on these devices. Returns its executable, if loaded."""
        addresses = tuple(map(devices.address, used))
        with self._lock:
            if key not in self._used and len(self._used) < _MOST_REMEMBERED:
                number = self._options.setdefault((addresses, options), len(self._options))
                self._used[key] = _Load(key, number, len(entry.packed) if entry else 0)
            if (place := self._places.pop(key, None)) is None:
                return None
            future = self._ahead.pop(place, None)
            self._advance(place + 1)
        if future is None or future.cancel() or future.exception():
            return None
        return future.result()[1] if future.result()[0] == addresses else None

    def _advance(self, place: int) -> None:
        for passed in [other for other in self._ahead if abs(other - place) > _MOST_AHEAD]:
            self._ahead.pop(passed).cancel()
        self._next, size = max(self._next, place), sum(self._loads[other].size for other in self._ahead)
        while self._next < min(place + _MOST_AHEAD, len(self._loads)) and size < _MOST_BYTES_AHEAD:
            load = self._loads[self._next]
            if load.key in self._places and (entry := programs.find(self._store, load.key)):
                self._ahead[self._next], size = _loader.submit(self._load, load, entry), size + load.size
            self._next += 1

    def _load(self, load: _Load, entry: Entry) -> tuple[Any, Any]:
        addresses, options = self._stored["options"][load.options]
        used = tuple(devices.at(*address) for address in addresses)
        return tuple(map(tuple, addresses)), executable.load(programs.unpack(entry), used, bytes.fromhex(options), [])

    def save(self) -> None:
        options = [(addresses, packed.hex()) for addresses, packed in self._options]
        body = json.dumps({"loads": list(self._used.values()), "options": options, "costly": sorted(self._costly)})
        if (self._used or self._costly) and json.loads(body) != self._stored:
            self._store.write(history.KIND, self._name, Entry.of({"name": "a run's loads"}, body.encode()))
