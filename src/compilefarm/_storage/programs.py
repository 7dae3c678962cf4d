"""Executables by program key: load one if the cache has it, and otherwise compile it, once across processes."""

from collections.abc import Callable
from typing import Any

from .._errors import is_out_of_memory, log_ignored
from .._fingerprint.target import earlier_target, is_ours, program_key, target
from .._jax import executable
from .._jax.compiling import Program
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


def fits(entry: Entry) -> bool:
    """Whether XLA may see these bytes. The key implies it; this holds even if a file was put under the wrong key."""
    return is_ours(entry.header.get("target"))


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

    def __call__(self, program: Program, with_names: bool = False) -> Any:
        if program.is_uncacheable():
            self._before_compiling()
            self.was_cached = False
            return None
        parts = program.parts(with_names)
        self.key = program_key(parts)
        if loaded := self._load(program) or (self._bring(parts) and self._load(program)):
            return loaded
        self._before_compiling()
        if (note := self._store.read(KIND, self.key)) and note.header.get("does_not_load_until", 0) > time.time():
            self.was_cached, self.entry = False, None
            return program.compile()
        with self._store.lock(self.key, wait=True):
            return self._load(program) or self._compile(program)

    def _bring(self, parts: dict[str, str]) -> bool:
        """From where the first release put it, or from the remote."""
        earlier = earlier_target()
        if entry := earlier and find(self._store, program_key(parts, earlier)):
            self._store.write(KIND, self.key, entry)
        return bool(entry) or self._store.fetch_program(self.key)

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
        self.entry = Entry.of(header, data)
        self._store.write(KIND, self.key, self.entry)
        return loaded
