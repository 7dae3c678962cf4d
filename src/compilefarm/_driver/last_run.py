"""What the last run of this script did, as hints: which executables it loaded, and what it noted of some functions."""

import bisect
import contextlib
import json
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._digest import digest
from .._executors import resources
from .._files import working_folder
from .._jax import devices, executable
from .._reasons import Fallback
from .._storage import programs
from .._storage.entry import Entry
from .._storage.store import Store
from .._threads import Threads
from .._waiting import awaited
from . import history

# How far loading runs ahead of use. What is loaded and then not used is held for no longer than that.
_MOST_AHEAD, _MOST_LARGE_AHEAD, _MOST_BYTES_AHEAD = 48, 4, 32 << 20
_OVERHEAD = 128 << 10  # Bytes that even the smallest executable takes once it is loaded.
_LONGEST_REST = 64  # Runs.
_MOST_REMEMBERED, _SMALL = 20_000, 1 << 16
# Each turn at the GIL delays the running program. So the small ones share a thread, and the program's own reads the
# files and unpacks those. The large ones are what it would wait for, so they do not queue behind them.
_small_loader = Threads("compilefarm-load-ahead", lambda: 1)
_large_loaders = Threads("compilefarm-load-ahead", lambda: max(resources.cores() - 1, 1))


class _Load(NamedTuple):
    key: str
    options: int  # A place in the list of distinct ones.
    size: int


class _Tries(NamedTuple):
    """Of a call that has missed in every run for a while."""

    key: str
    was_sent: bool  # That key, to a worker.
    failures: int
    rest: int  # The runs that are still to go without a worker.


def _index() -> str:
    """The script or module, without its arguments."""
    command = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return digest("\0".join(["run", working_folder(), *command[1:]]))


class LastRun:
    def __init__(self, store: Store) -> None:
        self._store, self._name, self._lock = store, _index(), threading.Lock()
        entry = store.read(history.KIND, self._name)
        self._stored = json.loads(entry.body()) if entry else {"loads": [], "options": [], "notes": []}
        self._loads = [_Load(*load) for load in self._stored["loads"]]
        self._places = {load.key: place for place, load in enumerate(self._loads)}
        self._large = [place for place, load in enumerate(self._loads) if load.size >= _SMALL]
        self._ahead: dict[int, Future[Any]] = {}
        self._has_begun = False
        self._used: dict[str, _Load] = {}
        self._options: dict[tuple[Any, bytes], int] = {}
        self._earlier_notes, self._notes = frozenset(self._stored["notes"]), set[str]()
        self._earlier_costs, self._key_costs = self._stored.get("key costs", {}), dict[str, float]()
        self._earlier_tries, self._tries = self._stored.get("tries", {}), dict[str, _Tries]()

    def key_cost(self, name: str) -> float:
        """The seconds that this call's key took in the last run, if its trace took fewer."""
        return float(self._earlier_costs.get(name, 0))

    def note_key_cost(self, name: str, seconds: float) -> None:
        self._key_costs[name] = seconds

    def deserves_a_worker(self, name: str, key: str) -> bool:
        """For a call that has missed. After two runs whose workers led to no hit, it rests for 1, 2, 4... runs.

        A key that has stayed the same since it was last passed over is tried at once: the edits have stopped.
        """
        last = _Tries(*self._earlier_tries.get(name, ("", True, 0, 0)))
        is_tried = not last.rest or (key == last.key and not last.was_sent)
        if is_tried:
            self._tries[name] = _Tries(key, True, last.failures + 1, min(2**last.failures // 2, _LONGEST_REST))
        else:
            self._tries[name] = _Tries(key, last.was_sent and key == last.key, last.failures, last.rest - 1)
        return is_tried

    def is_noted(self, name: str) -> bool:
        if name in self._earlier_notes:
            self._notes.add(name)
        return name in self._notes

    def note(self, name: str) -> None:
        self._notes.add(name)

    def begin(self) -> None:
        """Only once the program itself has started the backend: until then it may still change XLA's flags."""
        if not self._has_begun:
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
        if future is None or future.cancel() or awaited(future).exception():
            return None
        earlier, _ = self._stored["options"][self._loads[place].options]
        return future.result() if tuple(map(tuple, earlier)) == addresses else None

    def _advance(self, place: int) -> None:
        """Programs need not come in the last run's order, so what lies elsewhere is dropped only to make room."""
        self._has_begun, large = True, self._large[bisect.bisect_left(self._large, place) :][:_MOST_LARGE_AHEAD]
        wanted = dict.fromkeys([*large, *range(place, min(place + _MOST_AHEAD, len(self._loads)))])
        for other in [other for other in wanted if other not in self._ahead and self._loads[other].key in self._places]:
            while sum(self._loads[held].size + _OVERHEAD for held in self._ahead) > _MOST_BYTES_AHEAD:
                if (oldest := next(iter(self._ahead))) in wanted:
                    return
                self._ahead.pop(oldest).cancel()
            if entry := programs.find(self._store, self._loads[other].key):
                with contextlib.suppress(Fallback):  # A device of the last run's may be missing.
                    self._ahead[other] = self._load(self._loads[other], entry)
            if other not in self._ahead:
                del self._places[self._loads[other].key]

    def _load(self, load: _Load, entry: Entry) -> Future[Any]:
        addresses, options = self._stored["options"][load.options]
        used = tuple(devices.at(*address) for address in addresses)
        data = programs.unpack(entry) if load.size < _SMALL and not entry.header["custom_calls"] else None
        packed, threads = bytes.fromhex(options), _small_loader if load.size < _SMALL else _large_loaders
        return threads.submit(lambda: executable.load(data or programs.unpack(entry), used, packed, []))

    def save(self) -> None:
        options = [(addresses, packed.hex()) for addresses, packed in self._options]
        notes = {"notes": sorted(self._notes), "key costs": self._key_costs, "tries": self._tries}
        body = json.dumps({"loads": list(self._used.values()), "options": options} | notes)
        if (self._used or any(notes.values())) and json.loads(body) != self._stored:
            self._store.write(history.KIND, self._name, Entry.of({"name": "a run's loads"}, body.encode()))
