"""`enable`. It imports no JAX, so that a program can still set JAX's variables afterwards."""

import atexit
import time
import warnings
from typing import TYPE_CHECKING, Any

from .._diagnosis.tally import Count, Tally
from .._storage.store import WRITES_PER_TRIM, CacheOption, Store, resolve_folder
from .import_hook import after_import

if TYPE_CHECKING:
    from .._jax.compiling import Program


class _Hook:
    """Serves the compiles of plain JAX."""

    def __init__(self) -> None:
        self.store: Store | None = None
        # With a tally, trouble with the cache goes into its summary, where no warnings filter can make it a failure.
        self.tally: Tally | None = None
        self._is_installed = False

    def use(self, store: Store) -> None:
        self.store = store
        self._complain(store)
        if not self._is_installed:
            self._is_installed = True
            after_import("jax", self._install)

    def _install(self) -> None:
        from .._jax import capabilities, compiling
        from .._storage import programs, verdicts  # noqa: F401  (Now, and not on whichever thread compiles first.)

        if capabilities.why_not("program_cache"):
            return verdicts.complain(self._tell)
        compiling.provide_by_default(self._provide)
        atexit.register(self.trim)

    def _settle(self) -> None:
        from .._storage import verdicts

        verdicts.settle((self.store and self.store.folder) or False, self._tell)

    def _provide(self, program: "Program") -> Any:
        from .._jax import capabilities, compiling
        from .._keys.target import program_key
        from .._storage import programs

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
        if supplier.entry and supplier.was_cached:
            built_in = supplier.entry.header["seconds"]
            compiling.serialize_as(loaded, lambda: _stored_bytes(store, key, name))
        store.trim(WRITES_PER_TRIM)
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
        if self.store:
            self.store.trim()


hook = _Hook()


def enable(cache: CacheOption = None) -> None:
    """Send this process's plain `jax.jit` and eager compiles through the cache. They still trace.

    `cache` is as in `compile_all`. A later call changes nothing, unless it gives another folder, or False to stop.
    """
    if cache is not None or hook.store is None or hook.store.folder is None:
        folder = resolve_folder(cache)
        if hook.store is None or hook.store.folder != folder:
            hook.use(Store(folder))


def _stored_bytes(store: Store, key: str, name: str) -> bytes:
    from .._storage import programs

    if entry := programs.find(store, key):
        return entry.body()
    raise RuntimeError(
        f"{name}: its executable cannot be serialized, as it was loaded from compilefarm's cache and has since been "
        "removed from there. Call jax.clear_caches(), and compile it again."
    )
