"""`enable`. It imports no JAX, so that a program can still set JAX's variables afterwards."""

import atexit
import warnings
from typing import TYPE_CHECKING, Any

from .. import _process
from .._diagnosis.tally import Count, Tally
from .._errors import log_ignored
from .._settings import RETRACE_MODES
from .._signals import letting_signals_through
from .._steps.values import Artifact, check_choice
from .._storage.entry import Entry
from .._storage.store import WRITES_PER_TRIM, CacheOption, Store, resolve_folder
from .._unmocked import time
from .import_hook import after_import

if TYPE_CHECKING:
    from .._driver.skipping import Skipper
    from .._jax.compiling import Program
    from .._reasons import Reason
    from .._steps.values import Found
    from .farm import Retrace


class _Hook:
    """Serves the compiles of plain JAX."""

    def __init__(self) -> None:
        self.store: Store | None = None
        # With a tally, trouble with the cache goes into its summary, where no warnings filter can make it a failure.
        self.tally: Tally | None = None
        self.retrace: Any = "always"
        self._skipper: Skipper | None = None
        self._is_installed = self._is_waiting = False

    def use(self, store: Store | None, retrace: str) -> None:
        self.store, self.retrace = store, retrace
        if store:
            self._complain(store)
        if not self._is_waiting:
            self._is_waiting = True
            after_import("jax", self._install)

    def _install(self) -> None:
        from .._jax import capabilities, compiling
        from .._storage import programs, verdicts  # noqa: F401  (Now, and not on whichever thread compiles first.)

        self._is_waiting = False
        if capabilities.why_not("program_cache"):
            return verdicts.complain(self._tell)
        if not self._is_installed:
            self._is_installed = True
            compiling.provide_by_default(self._provide)
            atexit.register(self.finish)
        skips = self.retrace != "always" and not capabilities.lacking("interception", "signature", "context")
        if self._skipper or skips:
            with _process.collector_paused():
                from .._driver.skipping import Skipper
                from .._jax import jits

            self.finish()
            self._skipper = Skipper(self.store, self.retrace, self) if self.store and skips else None
            jits.intercept(self._skipper)

    def settle(self) -> None:
        from .._storage import verdicts

        verdicts.settle((self.store and self.store.folder) or False, self._tell)

    @letting_signals_through
    def _provide(self, program: "Program") -> Any:
        from .._jax import capabilities, compiling, jits
        from .._storage import programs

        store, started = self.store, time.perf_counter()
        self.settle()
        try:
            if store is None or store.root is None or capabilities.why_not("program_cache") or program.needs_jax():
                return self._leave_to_jax()
            name, with_names = program.name, compiling.wants_names_in_keys()
            program.parts()
        except Exception:  # JAX may well compile what we cannot describe.
            log_ignored("describing a program")
            return self._leave_to_jax()
        supplier = programs.Supplier(store, name, preloaded=self._preloaded)
        loaded, built_in = supplier(program, with_names), None
        key = supplier.key
        if supplier.entry and not supplier.was_cached:
            store.share(programs.KIND, key)
        if supplier.entry and supplier.was_cached:
            built_in = supplier.entry.header["seconds"]
            compiling.serialize_as(loaded, lambda: _stored_bytes(store, key, name))
        if supplier.entry and (watcher := jits.watcher()):
            watcher.supplied(program, Artifact(key, supplier.entry), loaded, started)
        store.trim(WRITES_PER_TRIM)
        if self.tally:
            self.tally.add(name, key, time.perf_counter() - started, built_in)
        self._complain(store)
        return loaded

    def _preloaded(self, key: str, entry: Entry | None, program: "Program") -> Any:
        if not self._skipper or program.callbacks:
            return None
        return self._skipper.last_run.take(key, entry, program.devices, program.options.SerializeAsString())

    def skipped(self, name: str, found: "Found", seconds: float) -> None:
        if self.tally:
            artifact, evidence = found
            self.tally.add(name, artifact.program_key, seconds, artifact.program.header["seconds"] + evidence.seconds)
            self.tally.count(Count(skipped=1))

    def traced(self, name: str, seconds: float, reason: "Reason") -> None:
        if self.tally:
            self.tally.note_trace(name, seconds, str(reason))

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

    def finish(self) -> None:
        if self._skipper:
            self._skipper.finish()
        if self.store:
            self.store.trim()
            self.store.wait_for_uploads()
            self._complain(self.store)


hook = _Hook()


def enable(cache: CacheOption = None, *, retrace: "Retrace | None" = None) -> None:
    """Send this process's plain `jax.jit` and eager compiles through the cache.

    `cache` is as in `compile_all`. With `retrace="auto"`, a later run skips their traces too, and "verify" checks that
    it could. It starts as "always". A later call can give another folder, False to stop, or another `retrace`.
    """
    store, retrace = hook.store, hook.retrace if retrace is None else retrace
    check_choice("retrace", retrace, RETRACE_MODES)
    if cache is not None or store is None or store.folder is None:
        folder = resolve_folder(cache)
        store = store if store and store.folder == folder else Store(folder)
    if (store, retrace) != (hook.store, hook.retrace):
        hook.use(store, retrace)


def _stored_bytes(store: Store, key: str, name: str) -> bytes:
    from .._storage import programs

    if entry := programs.find(store, key):
        return entry.body()
    raise RuntimeError(
        f"{name}: its executable cannot be serialized, as it was loaded from compilefarm's cache and has since been "
        "removed from there. Call jax.clear_caches(), and compile it again."
    )
