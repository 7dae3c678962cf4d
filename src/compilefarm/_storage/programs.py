"""Executables by program key: load one if the cache has it, and otherwise compile it, once across processes."""

from collections.abc import Callable
from typing import Any

from .._errors import is_out_of_memory, log_ignored
from .._fingerprint.target import host_of, is_ours, program_keys, target
from .._jax import executable
from .._jax.compiling import Program, wants_names_in_keys
from .._jax.target import host
from .._unmocked import time
from .entry import Entry
from .store import Store

KIND = "programs"
_REMEMBERED = 7 * 24 * 3600  # Seconds, for which an executable that did not load is compiled with no other try.


def find(store: Store, key: str) -> Entry | None:
    entry = store.read(KIND, key)
    if entry is None or not fits(entry):
        return None
    store.touch(KIND, key)
    return entry


def obtain(store: Store, keys: list[str]) -> Entry | None:
    """Have the first of a program's keys hold it, if the cache or the remote has it under any."""
    for has_fetched in False, True:
        for key in keys:
            if entry := find(store, key):
                store.write(KIND, keys[0], entry) if key != keys[0] else None
                return entry
        if has_fetched or not store.fetch_programs(keys):
            break
    return None


def fits(entry: Entry) -> bool:
    """Whether XLA may see these bytes. The key implies it; this holds even if a file was put under the wrong key."""
    return is_ours(entry.header.get("target")) and ("host" not in entry.header or entry.header["host"] == host())


def unpack(entry: Entry) -> bytes:
    """An entry's executable, with the native libraries that it needs made ready."""
    executable.initialise(entry.header["custom_calls"])
    return entry.body()


class Supplier:
    """Supplies the executable of one program, and remembers how. It gives None for one that only JAX may compile."""

    key: str = ""
    entry: Entry | None = None  # None if the executable cannot be serialized.
    was_cached = True

    def __init__(
        self,
        store: Store,
        name: str,
        before_compiling: Callable[[], None] = lambda: None,
        preloaded: Callable[[str, Entry | None, Program], Any] = lambda key, entry, program: None,
    ) -> None:
        self._preloaded = preloaded
        self._store, self._name, self._before_compiling = store, name, before_compiling

    def __call__(self, program: Program) -> Any:
        if program.is_uncacheable():
            self._before_compiling()
            self.was_cached = False
            return None
        parts = program.parts(wants_names_in_keys())
        self.key, *_ = keys = program_keys(parts)
        if loaded := self._load(program) or (obtain(self._store, keys) and self._load(program)):
            return loaded
        self._before_compiling()
        if (note := self._store.read(KIND, self.key)) and note.header.get("does_not_load_until", 0) > time.time():
            self.was_cached, self.entry = False, None
            return program.compile()
        with self._store.lock(self.key, wait=True):
            return self._load(program) or self._compile(program)

    def _load(self, program: Program) -> Any:
        self.entry = find(self._store, self.key)
        try:
            return self._preloaded(self.key, self.entry, program) or (self.entry and program.load(self.entry.body()))
        except Exception as error:  # XLA serializes some executables that it cannot load.
            log_ignored("loading an executable")
            if not is_out_of_memory(error) and "NOT_FOUND" not in str(error):  # Those two depend on the process.
                header = {"name": self._name, "seconds": 0, "does_not_load_until": time.time() + _REMEMBERED}
                self._store.write(KIND, self.key, Entry.of(header))
            return None

    def _compile(self, program: Program) -> Any:
        started = time.perf_counter()
        loaded = program.compile()
        self.was_cached, self.entry, seconds = False, None, time.perf_counter() - started
        custom_calls = program.custom_calls()
        if executable.is_bound_to_process(custom_calls):
            return loaded
        try:
            data = program.serialize(loaded)
        except Exception:
            log_ignored("serializing an executable")
            return loaded
        header = {"name": self._name, "target": target(), "custom_calls": custom_calls, "seconds": seconds}
        self.entry = Entry.of(header | ({"host": host()} if host_of(program.parts()) else {}), data)
        self._store.write(KIND, self.key, self.entry)
        return loaded
