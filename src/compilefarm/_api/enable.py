"""`enable`. It imports no JAX, so that a program can still set JAX's variables afterwards."""

import atexit
import warnings
from typing import TYPE_CHECKING, Any

from .. import _process
from .._driver.tally import Count, Tally
from .._errors import log_ignored
from .._reasons import REMEDIES
from .._settings import INTERPRET_MODES, RETRACE_MODES, settings
from .._signals import letting_signals_through
from .._steps.values import Artifact, check_choice
from .._storage.entry import Entry
from .._storage.store import WRITES_PER_TRIM, CacheOption, Store, resolve_folder
from .._unmocked import time
from .import_hook import after_import

if TYPE_CHECKING:
    from .._driver.last_run import LastRun
    from .._driver.skipping import Skipper
    from .._jax.compiling import Program
    from .._reasons import Reason
    from .._steps.values import Found
    from .farm import Interpret, Retrace


class Hook:
    """Serves the calls and the compiles of plain JAX."""

    def __init__(self, store: Store | None = None, tally: Tally | None = None) -> None:
        self.store, self.tally = store, tally or Tally(is_shown=False)
        self.retrace: Any = "always"
        self.interpret: Any = None
        self._skipper: Skipper | None = None
        self._last_run: LastRun | None = None
        self._is_installed = self._is_waiting = False

    def use(self, store: Store | None, retrace: str, interpret: str | None) -> None:
        self.store, self.retrace, self.interpret = store, retrace, interpret
        if store:
            self._complain(store)
        if not self._is_waiting:
            self._is_waiting = True
            after_import("jax", self._install)

    def _install(self) -> None:
        from .._jax import capabilities, compiling, executing, jits
        from .._storage import programs, verdicts  # noqa: F401  (Now, and not on whichever thread compiles first.)

        self._is_waiting, store = False, self.store
        if capabilities.why_not("program_cache"):
            return verdicts.complain(self.tell)
        if not self._is_installed:
            self._is_installed = True
            compiling.provide_by_default(self.provide)
            atexit.register(self.finish)
        self.finish()
        was_skipping, self._skipper, self._last_run, interpreter = self._skipper, None, None, None
        skips = self.retrace != "always" and not capabilities.lacking("interception", "signature", "context")
        interprets = self.interpret != "never" and not capabilities.why_not("interpreter")
        with _process.collector_paused():
            if store and store.folder and (skips or interprets):
                from .._driver.last_run import LastRun

                self._last_run = LastRun(store)
            if store and self._last_run and skips:
                from .._driver.skipping import Skipper

                self._skipper = Skipper(
                    store, self._last_run, self.retrace, self.interpret if interprets else "never", self
                )
            if store and store.folder and interprets:
                from .._driver.interpreting import Interpreter

                interpreter = Interpreter(store, self.interpret, self, self._last_run)
        if was_skipping or self._skipper:
            jits.intercept(self._skipper)
        executing.handle_by_default(interpreter)

    def settle(self) -> None:
        from .._storage import verdicts

        verdicts.settle((self.store and self.store.folder) or False, self.tell)

    @letting_signals_through
    def provide(self, program: "Program") -> Any:
        from .._jax import capabilities, compiling, jits
        from .._storage import programs

        store, started = self.store, time.perf_counter()
        self.settle()
        try:
            if store is None or store.root is None or capabilities.why_not("program_cache") or program.needs_jax():
                return self._leave_to_jax()
            name = program.name
            program.parts()
        except Exception:  # JAX may well compile what we cannot describe.
            log_ignored("describing a program")
            return self._leave_to_jax()
        if watcher := jits.watcher():
            watcher.will_compile()
        supplier = programs.Supplier(store, name, preloaded=self._preloaded)
        loaded, built_in = supplier(program), None
        key = supplier.key
        if supplier.entry and not supplier.was_cached:
            store.share(programs.KIND, key)
        if supplier.entry and supplier.was_cached:
            built_in = supplier.entry.header["seconds"]
            compiling.serialize_as(loaded, lambda: _stored_bytes(store, key, name))
        if supplier.entry and watcher:
            watcher.supplied(program, Artifact(key, supplier.entry), loaded, started)
        store.trim(WRITES_PER_TRIM)
        self.tally.add(name, key, time.perf_counter() - started, built_in)
        self._complain(store)
        return loaded

    def _preloaded(self, key: str, entry: Entry | None, program: "Program") -> Any:
        if not self._last_run or program.callbacks:
            return None
        return self._last_run.take(key, entry, program.devices, program.options.SerializeAsString())

    def spent(self, seconds: float) -> None:
        self.tally.count(Count(saved=-seconds))

    def skipped(self, found: "Found", seconds: float) -> None:
        artifact, evidence = found
        self.tally.count(Count.of(seconds, artifact.program.header["seconds"] + evidence.seconds) + Count(skipped=1))

    def traced(self, name: str, seconds: float, reason: "Reason") -> None:
        self.tally.note_trace(name, seconds, ". ".join(filter(None, [str(reason), REMEDIES.get(reason.code)])))

    def _leave_to_jax(self) -> None:
        self.tally.count(Count(uncached=1))

    def _complain(self, store: Store) -> None:
        for complaint in store.new_complaints():
            self.tell(complaint)

    def tell(self, complaint: str) -> None:
        if self.tally.is_shown:
            self.tally.complaints.append(complaint)
        else:
            warnings.warn(complaint, stacklevel=1)

    def finish(self) -> None:
        if self._skipper:
            self._skipper.finish()
        if self._last_run:
            self._last_run.save()
        if self.store:
            self.store.trim()
            self.store.wait_for_uploads()
            self._complain(self.store)


hook = Hook()


def enable(
    cache: CacheOption = None, *, retrace: "Retrace | None" = None, interpret: "Interpret | None" = None
) -> None:
    """Send this process's plain `jax.jit` and eager compiles through the cache.

    `cache` is as in `compile_all`. With `retrace="auto"`, a later run skips their traces too, and "verify" checks that
    it could. It starts as "always". With `interpret="all"` calls do not wait for XLA, and round differently until it
    is done. "exact", the default, interprets only what keeps jit's bits, and "never" nothing. A later call can give
    another folder, False to stop, or another mode.
    """
    store, retrace = hook.store, hook.retrace if retrace is None else retrace
    check_choice("retrace", retrace, RETRACE_MODES)
    mode = (hook.interpret or settings().interpret) if interpret is None else interpret
    check_choice("interpret", mode, INTERPRET_MODES)
    if cache is not None or store is None or store.folder is None:
        folder = resolve_folder(cache)
        store = store if store and store.folder == folder else Store(folder)
    if (store, retrace, mode) != (hook.store, hook.retrace, hook.interpret):
        hook.use(store, retrace, mode)


def summary() -> str:
    """What `enable` has loaded, compiled and interpreted so far, as `compilefarm run` tells it at exit."""
    return "\n".join(hook.tally.lines())


def _stored_bytes(store: Store, key: str, name: str) -> bytes:
    from .._storage import programs

    if entry := programs.find(store, key):
        return entry.body()
    raise RuntimeError(
        f"{name}: its executable cannot be serialized, as it was loaded from compilefarm's cache and has since been "
        "removed from there. Call jax.clear_caches(), and compile it again."
    )
