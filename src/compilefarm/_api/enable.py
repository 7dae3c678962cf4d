"""`enable`. It imports no JAX, so that a program can still set JAX's variables afterwards."""

import atexit
import itertools
import time
import warnings
from typing import TYPE_CHECKING, Any

from .._cache.store import CacheOption, Store, resolve_folder
from .._diagnosis.tally import Count, Tally
from .import_hook import after_import

if TYPE_CHECKING:
    from .._jax.compiling import Program


class _Plain:
    """Serves the compiles of plain JAX."""

    def __init__(self) -> None:
        self.store: Store | None = None
        # With a tally, trouble with the cache goes into its summary, where no warnings filter can make it a failure.
        self.tally: Tally | None = None
        self._is_hooked = False
        self._writes = itertools.count()

    def use(self, store: Store) -> None:
        self.store = store
        self._complain(store)
        if not self._is_hooked:
            self._is_hooked = True
            after_import("jax", self._hook)

    def _hook(self) -> None:
        from .._cache import programs, verdicts  # noqa: F401  (Now, and not on whichever thread compiles first.)
        from .._jax import capabilities, compiling

        if capabilities.why_not("program_cache"):
            return verdicts.complain(self._tell)
        compiling.provide_by_default(self._provide)
        atexit.register(self.trim)

    def _settle(self) -> None:
        from .._cache import verdicts

        verdicts.settle((self.store and self.store.folder) or False, self._tell)

    def _provide(self, program: "Program") -> Any:
        from .._cache import programs
        from .._jax import capabilities, compiling
        from .._keys.target import program_key

        store, started = self.store, time.perf_counter()
        self._settle()
        try:
            if store is None or store.root is None or capabilities.why_not("program_cache") or program.needs_jax():
                return self._leave_to_jax()
            name, key = program.name, program_key(program.parts(compiling.wants_names_in_keys()))
        except Exception:  # JAX may well compile what we cannot describe.
            return self._leave_to_jax()
        supplier = programs.Supplier(store, name)
        loaded, built_in = supplier(program, key), None
        if supplier.entry and not supplier.compiled:
            built_in = supplier.entry.header["seconds"]
            compiling.serialize_as(loaded, lambda: _stored_bytes(store, key, name))
        elif next(self._writes) % store.WRITES_PER_TRIM == 0:
            store.trim()
        if self.tally:
            self.tally.add(name, key, time.perf_counter() - started, built_in)
        self._complain(store)
        return loaded

    def _leave_to_jax(self) -> None:
        if self.tally:
            self.tally.count(Count(uncached=1))

    def _complain(self, store: Store) -> None:
        for complaint in store.new_complaints():
            self._tell(complaint)

    def _tell(self, complaint: str) -> None:
        if self.tally:
            self.tally.complaints.append(complaint)
        else:
            warnings.warn(complaint, stacklevel=1)

    def trim(self) -> None:
        if self.store and next(self._writes):
            self.store.trim()


plain = _Plain()


def enable(cache: CacheOption = None) -> None:
    """Send this process's plain `jax.jit` and eager compiles through the cache. They still trace.

    `cache` is as in `compile_all`. A later call changes nothing, unless it gives another folder, or False to stop.
    """
    if cache is not None or plain.store is None or plain.store.folder is None:
        folder = resolve_folder(cache)
        if plain.store is None or plain.store.folder != folder:
            plain.use(Store(folder))


def _stored_bytes(store: Store, key: str, name: str) -> bytes:
    from .._cache import programs

    if entry := programs.find(store, key):
        return entry.body()
    raise RuntimeError(
        f"{name}: its executable cannot be serialized, as it was loaded from compilefarm's cache and has since been "
        "removed from there. Call jax.clear_caches(), and compile it again."
    )
