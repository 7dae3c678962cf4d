"""One job inside a worker: unpack, check, trace, check again, compile, and pack the answer."""

import collections
import contextlib
import functools
import os
import random
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._cache.entry import Entry
from .._cache.programs import Supplier
from .._cache.store import Store
from .._errors import Detour, summary
from .._jax import census, context, devices, program
from .._jax.context import Context
from .._keys import dependencies, libraries, packages
from .._keys.key import Observer, Snapshot
from .._keys.parts import contrast, differences
from .._keys.recorder import Recorder
from .._keys.target import target
from .._shipping import pickler
from .._shipping.arrival import Arrival
from .messages import Built, Counted, Outdated, Parcel, Raised, Refused, Setting, Startup, Task


def set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


def ambient_state() -> dict[str, Any]:
    """What tracing can change in a process without going through any object that the walk reached."""
    return dependencies.random_states() | dependencies.surroundings()


class _Unfit(Detour):
    pass


class _CallersStore(Store):
    """For one job on another machine. The caller looks its program up, holds the lock, and stores the result."""

    def __init__(self, ask: Callable[[str], Entry | None]) -> None:
        super().__init__(None)
        self._ask = functools.cache(ask)

    def read(self, kind: str, key: str) -> Entry | None:
        return self._ask(key)


class Builder:
    def __init__(self, startup: Startup, announce: Callable[[str], None], ask: Callable[[str], Entry | None]) -> None:
        self._announce, self._ask = announce, ask
        self._recorder = Recorder()
        self._recorder.on_import = self._check_import
        self._epochs: dict[str, int] = collections.defaultdict(context.new_epoch)
        self._own_modules = {name: sys.modules[name] for name in packages.users_modules()}
        self._setting: Setting | None = None
        self._parcel: Parcel | None = None
        self._arrival = Arrival()
        self._stubs: set[str] = set()
        self._objects: list[Any] = []
        self._seconds: dict[str, float] = {}
        if startup.devices:
            devices.stand_in_for(startup.devices)

    def build(self, task: Task) -> Built | Counted | Refused | Raised | Outdated:
        self._seconds, self._objects = {}, []
        _reset_peak_memory()
        outcome: Built | Counted | Refused | Raised
        try:
            if task.setting.is_remote:
                _require_fit(task)
            if task.setting is not self._setting:
                self._enter(task.setting)
            if not dependencies.hold(self._recorder.by_installed_code):
                return Outdated()
            with self._context.applied(), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("default")
                outcome = self._build(task, caught)
        except Detour as detour:
            outcome = Refused(str(detour), unfit=isinstance(detour, _Unfit))
        except BaseException as error:
            outcome = Refused(self._arrival.doubts[0]) if self._arrival.doubts else self._raised(error)
        if isinstance(outcome, Refused):
            outcome = outcome._replace(dependencies=self._recorder.dependencies)
        if not isinstance(outcome, Built | Counted):
            # Whatever went wrong may have left its mark on the function's objects or on this process.
            self._setting = self._parcel = None
            random.seed()
            np.random.seed()
        return outcome

    def _enter(self, setting: Setting) -> None:
        set_environment(setting.environment)
        os.chdir(setting.folder)
        sys.path[:], sys.argv[:] = setting.path, setting.argv
        sys.setrecursionlimit(setting.recursion_limit)
        sys.path_importer_cache.clear()
        self._drop_users_modules()
        if difference := differences(setting.target, target()):
            raise Detour(f"a worker's target is not this process's: {difference} since the backend started here")
        self._context: Context = pickler.loads(setting.context)
        self._context.install()
        self._store = Store(setting.cache)
        self._setting, self._parcel = setting, None

    def _drop_users_modules(self) -> None:
        lazily_imported = [
            name.removeprefix("module:") for name in self._recorder.by_users_code if name.startswith("module:")
        ]
        for name in [*self._stubs, *lazily_imported]:
            if not packages.is_installed(name):
                sys.modules.pop(name, None)
        sys.modules.update(self._own_modules)
        self._recorder.forget_users_code()
        self._stubs = set()

    def _unpack(self, parcel: Parcel) -> None:
        self._drop_users_modules()
        self._arrival, modules = Arrival(install=True), len(sys.modules)
        # A failed job may have written to arrays, which are views of these buffers; the first check would see that.
        try:
            self._jitted, self._jobs = pickler.loads(parcel.data, self._arrival, buffers=parcel.buffers)
        except Exception as error:
            raise Detour(f"a worker could not unpickle it ({summary(error)})") from error
        finally:
            self._stubs = {stub.__name__ for stub in self._arrival.stubs}
        if len(sys.modules) > modules + len(self._stubs - self._own_modules.keys()):
            self._context.install()  # Importing a library may have defined an option, or set one.
        self._parcel = parcel

    def _check_import(self, name: str) -> None:
        self._parcel = None  # The module's state is in no fingerprint, so no later job may see it.
        if self._setting and name in self._setting.users_modules:
            self._arrival.doubts.append(f"tracing imported `{name}` by a way that the key cannot follow")

    def _doubt_devices(self) -> None:
        self._arrival.doubts.append("tracing asked for the list of devices, and its worker sees only some")

    def _observe(self, task: Task) -> Observer:
        now = Context.current()
        options = now.options
        if options.keys() != self._context.options.keys():  # Some options exist only once their module is imported.
            options = {name: options.get(name, value) for name, value in self._context.options.items()}
        return Observer(Context(options, now.scopes, now.legacy_mesh, now.foreign), task.parcel.absent)

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._announce(name)
        started = time.perf_counter()
        yield
        self._seconds[name] = time.perf_counter() - started

    def _build(self, task: Task, caught: list[warnings.WarningMessage]) -> Built | Counted | Refused:
        with contextlib.ExitStack() as stack:
            with self._stage("unpack"):
                if task.parcel is not self._parcel:
                    self._unpack(task.parcel)
                signature, library_state = self._jobs[task.index]
                stack.enter_context(libraries.applied(library_state))
                before = self._observe(task).snapshot(self._jitted, signature)
                if before.digest != task.digest:
                    return Refused("a worker's copy of it is not the same", before.parts)
                self._objects, ambient = before.fingerprint.objects, ambient_state()
                caught.clear()
            with (
                context.tracing_in(self._epochs[before.setting_digest]),
                devices.watching_listings(self._doubt_devices),
            ):
                with self._stage("trace"), self._recorder.recording():
                    traced = program.trace(self._jitted, signature)
                if not task.only_count:
                    with self._stage("lower"), self._recorder.recording():
                        lowered = program.Lowered(traced)
            self._require_unchanged(before, self._observe(task).snapshot(self._jitted, signature), ambient)
        if task.only_count:
            return Counted(census.take(traced, packages.is_users_file), self._recorder.unrepeatable)
        return self._compile(task, lowered, caught)

    def _compile(self, task: Task, lowered: program.Lowered, caught: list[warnings.WarningMessage]) -> Built | Refused:
        supplier = Supplier(_CallersStore(self._ask) if task.setting.is_remote else self._store, task.name)
        with self._stage("compile"):
            _, wiring = lowered.compile(supplier)
        try:
            if supplier.entry is None:
                raise TypeError("XLA cannot serialize its executable")
            packed = pickler.dumps(wiring, known=self._objects)
        except Exception as error:
            return Refused(f"its result cannot come back from a worker ({summary(error)})", compiled=supplier.compiled)
        if not supplier.compiled:
            self._seconds["reuse"] = self._seconds.pop("compile")
        return Built(
            program_key=supplier.key,
            program=supplier.entry,
            wiring=packed,
            compiled=supplier.compiled,
            dependencies=self._recorder.dependencies | dependencies.memos(self._objects),
            unrepeatable=self._recorder.unrepeatable,
            imports=self._recorder.imported if _has_foreign_calls(supplier.entry.header["custom_calls"]) else [],
            warnings=[
                (w.category.__module__, w.category.__qualname__, str(w.message), w.filename, w.lineno) for w in caught
            ],
            complaints=list(self._store.complaints),
            seconds=self._seconds,
            peak_memory=_peak_memory(),
        )

    def _require_unchanged(self, before: Snapshot, after: Snapshot, ambient: dict[str, Any]) -> None:
        if self._arrival.doubts:
            raise Detour(self._arrival.doubts[0])
        if after.digest != before.digest:
            raise Detour(f"tracing has side effects: {differences(before.parts, after.parts)}")
        for label, value in ambient_state().items():
            if value != ambient[label]:
                raise Detour(f"tracing has side effects: {label} changed")

    def _raised(self, error: BaseException) -> Raised:
        try:
            packed = pickler.dumps(error, known=self._objects)
        except Exception:
            packed = b""
        final = not isinstance(error, Exception) or isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        trace = "".join(traceback.format_exception(error))
        return Raised(packed, summary(error), trace, final, self._recorder.dependencies)


def _require_fit(task: Task) -> None:
    wanted = task.setting.target | task.packages
    found = target() | {top: packages.describe(top) for top in task.packages}
    if task.startup.devices is None:
        wanted["the number of devices"] = str(task.setting.devices)
        found["the number of devices"] = str(jax.local_device_count())
    if difference := contrast(wanted, found):
        raise _Unfit(difference)


def _has_foreign_calls(custom_calls: list[str]) -> bool:
    """Whether loading may need a module that registers a target when it is imported."""
    return any(not target.startswith(("lapack_", "xla_", "Sharding", "mhlo.", "stablehlo.")) for target in custom_calls)


def _reset_peak_memory() -> None:
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
