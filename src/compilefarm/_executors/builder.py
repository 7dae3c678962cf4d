"""One job inside a worker: unpack, check, trace, check again, compile, and pack the answer."""

import collections
import contextlib
import functools
import importlib
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil

from .. import _libraries as libraries
from .._errors import is_out_of_memory, log_ignored, summary
from .._fingerprint import packages
from .._fingerprint.graph import FILES, LINES
from .._fingerprint.parts import contrast, differences
from .._fingerprint.snapshot import Observer
from .._fingerprint.target import target
from .._fingerprint.walk import fingerprint
from .._guards import confinement, copies, memos, outside, sharing
from .._guards.guard import Evidence, Guard
from .._guards.inner import InnerTraces
from .._guards.recorder import Recorder
from .._guards.writes import Journal, Write, take_memos
from .._jax import context, devices, objects
from .._jax.context import Context
from .._jax.executable import has_foreign_calls, why_not_stored
from .._jax.program import Lowering
from .._process import raw_environment
from .._reasons import Code, Fallback, Reason
from .._shipping import pickler
from .._shipping.unpickling import UnpickleContext
from .._steps import survey
from .._steps.compile import compile
from .._steps.trace import new_object_in, trace
from .._steps.values import Certificate, Stopwatch, seconds_by_phase
from .._storage.entry import Entry
from .._storage.store import Store
from . import gpus
from .messages import Built, CallerState, Counted, Lowered, Outdated, Parcel, Raised, Refused, Startup, Task
from .stores import CallersStore, WorkersStore


def set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


def _change_folder(folder: str) -> None:
    """To a deleted one, if the caller's has been deleted."""
    if folder:
        return os.chdir(folder)
    with tempfile.TemporaryDirectory() as doomed:
        os.chdir(doomed)


def _set_log_levels(levels: dict[str, tuple[int, bool]]) -> None:
    logging.disable(levels[""][0])
    for name in {"root", *levels, *logging.root.manager.loggerDict} - {""}:
        if name in levels or isinstance(logging.root.manager.loggerDict.get(name, logging.root), logging.Logger):
            logger = logging.getLogger(name)
            logger.level, logger.disabled = levels.get(name, (logging.NOTSET, False))
    logging.root.setLevel(logging.root.level)  # This has every logger forget what it was enabled for.


@functools.cache
def _page(data: bytes) -> Entry:
    return Entry.of({"name": "installed state"}, data)


def _ambient_state() -> dict[Reason, Any]:
    """What tracing can change without going through any object that the walk reached, by the reason if it does."""
    variables = dict(raw_environment())
    process = {"the environment": variables, "the working folder": outside.observe("cwd"), "sys.argv": list(sys.argv)}
    process |= {"sys.path": list(sys.path), "the list of warning filters": list(warnings.filters)}
    states = {Reason(Code.RANDOM_STATE, name): state for name, state in outside.random_states().items()}
    return states | {Reason(Code.SIDE_EFFECTS, f"{name} changed"): state for name, state in process.items()}


class Builder:
    def __init__(
        self, startup: Startup, announce: Callable[[str], None], ask: Callable[[list[str]], Entry | None]
    ) -> None:
        self._announce, self._ask = announce, ask
        self._recorder = Recorder()
        self._recorder.on_import = self._check_import
        self._epochs: dict[str, int] = collections.defaultdict(context.new_epoch)
        self._own_modules = {name: sys.modules[name] for name in packages.users_modules()}
        self._caller: CallerState | None = None
        self._parcel: Parcel | None = None
        self._unpickled = UnpickleContext()
        self._stubs: set[str] = set()
        self._sent_pages: set[str] = set()
        self._jobs_taken = self._last_finished = 0
        self._objects: list[Any] = []
        self._platform = startup.platform
        target()  # Now, while the environment is the one that the backend started in.
        if startup.devices:
            devices.stand_in_for(startup.devices, startup.abstract_device)

    def build(self, task: Task) -> Built | Lowered | Counted | Refused | Raised | Outdated:
        self._objects, self._jobs_taken = [], self._jobs_taken + 1
        _reset_peak_memory()
        outcome: Built | Lowered | Counted | Refused | Raised | Outdated
        try:
            if task.caller.is_remote:
                _require_fit(task)
            if task.caller is not self._caller:
                self._enter(task.caller)
            for module in task.patchers:
                importlib.import_module(module)
            if self._recorder.is_outdated() or any(each in task.avoided for _, each in self._recorder.state.recorded):
                return Outdated()
            with self._context.applied(), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    outcome = self._build(task, caught)
                finally:
                    if caught or self._recorder.speaks:  # A job that reused an inner trace would not record this.
                        self._epochs.clear()
        except Fallback as fallback:
            outcome = Refused(fallback.reason, unfit=fallback.reason.code is Code.MACHINE_UNFIT)
        except BaseException as error:
            outcome = Refused(self._unpickled.doubts[0]) if self._unpickled.doubts else self._raised(error)
        if isinstance(outcome, Refused):
            outcome = outcome._replace(evidence=Evidence(self._recorder.guards))
        if not isinstance(outcome, Built | Lowered | Counted):
            # Whatever went wrong may have left its mark on the function's objects or on this process.
            self._caller = self._parcel = None
            random.seed()
            np.random.seed()
        return outcome

    def _enter(self, caller: CallerState) -> None:
        set_environment(caller.environment)
        _change_folder(caller.folder)
        sys.path[:], sys.argv[:] = caller.path, caller.argv
        sys.setrecursionlimit(caller.recursion_limit)
        sys.path_importer_cache.clear()
        _set_log_levels(caller.log_levels)
        self._recorder.has_the_callers_hash_seed = caller.hash_seed == outside.observe("hash seed")
        self._sent_pages = set()
        self._drop_users_modules()
        if not self._platform and (difference := differences(caller.target, target())):
            raise Fallback(Code.TARGET_CHANGED, difference)
        self._context: Context = pickler.loads(caller.context)
        self._context.install()
        self._store = functools.cache(WorkersStore)
        self._caller, self._parcel = caller, None

    def _drop_users_modules(self) -> None:
        lazily_imported = [name for kind, name in self._recorder.by_users_code if kind == "module"]
        for name in [*self._stubs, *lazily_imported]:
            if not packages.is_installed(name):
                sys.modules.pop(name, None)
        sys.modules.update(self._own_modules)
        self._recorder.forget_users_code()
        self._stubs = set()

    def _unpack(self, parcel: Parcel) -> None:
        self._drop_users_modules()
        self._unpickled, modules = UnpickleContext(install=True), len(sys.modules)
        # A failed job may have written to arrays, which are views of these buffers; the first check would see that.
        try:
            _, self._jitted, self._jobs = pickler.loads(parcel.data, self._unpickled, buffers=parcel.buffers)
        except Exception as error:
            raise Fallback(Code.NOT_UNPICKLED, summary(error)) from error
        finally:
            self._stubs = {stub.__name__ for stub in self._unpickled.stubs}
        if len(sys.modules) > modules + len(self._stubs - self._own_modules.keys()):
            self._context.install()  # Importing a library may have defined an option, or set one.
        self._parcel = parcel

    def _check_import(self, name: str) -> None:
        self._parcel = None  # The module's state is in no fingerprint, so no later job may see it.
        if self._caller and name in self._caller.users_modules:
            self._unpickled.doubts.append(Reason(Code.OUTSIDE_KEY, f"imported `{name}`"))

    def _doubt_devices(self) -> None:
        self._unpickled.doubts.append(Reason(Code.DEVICE_LIST))

    def _observe(self, task: Task) -> Observer:
        now = Context.current()
        options = now.options
        if options.keys() != self._context.options.keys():  # Some options exist only once their module is imported.
            options = {name: options.get(name, value) for name, value in self._context.options.items()}
        return Observer(Context(options, now.scopes, now.legacy_mesh, now.foreign), task.parcel.absent)

    def _build(
        self, task: Task, caught: list[warnings.WarningMessage]
    ) -> Built | Lowered | Counted | Refused | Outdated:
        watch, recorder = Stopwatch(self._announce), self._recorder
        with contextlib.ExitStack() as stack:
            with watch.phase("unpack"):
                if task.parcel is not self._parcel:
                    self._unpack(task.parcel)
                signature, library_state = self._jobs[task.index]
                stack.enter_context(libraries.applied(library_state))
                observer = self._observe(task)
                before = observer.snapshot(self._jitted, signature)
                if before.digest != task.digest:
                    # An earlier job's trace may have left a setting changed.
                    return Outdated() if self._jobs_taken > 1 else Refused(Reason(Code.COPY_DIFFERS), before.parts)
                self._objects, ambient = before.fingerprint.objects, _ambient_state()
                recorder.state.before_job(observer.graph.installed)
                journal, inner = Journal(self._objects), InnerTraces(self._jitted, self._objects)
                caught.clear()
            posing = devices.posing() if self._platform else devices.watching_listings(self._doubt_devices)
            returned = memos.Returned(self._objects)
            try:
                recording = recorder.recording(task.startup.is_silent, before.fingerprint, returned.watchers)
                with posing, confinement.diverting() if task.is_traced_twice else contextlib.nullcontext(), recording:
                    epoch = self._epochs[before.context_digest]
                    traced = trace(self._jitted, signature, epoch, watch, not task.only_counts, task.startup.platform)
            except Fallback as fallback:
                raise Fallback(*next(iter(self._unpickled.doubts), fallback.reason)) from None
            returned.require_unchanged()
            memoised, writes = memos.held(self._objects), journal.take_back() + take_memos(self._objects)
            self._require_same_process(ambient)
            # These two tell the caller to use JAX's own trace, so they come before a change to the job's objects.
            inner.require_no_writer(writes, observer.graph)
            if not task.only_counts and (reason := new_object_in(traced.traced_half().out_tree, self._objects)):
                raise Fallback(*reason)
            if (after := self._observe(task).snapshot(self._jitted, signature)).digest != before.digest:
                raise Fallback(Code.SIDE_EFFECTS, differences(before.parts, after.parts))
            recorder.first_imports.require_repeatable(writes_objects=any(write.target is not None for write in writes))
            writes += [Write(None, "imports", names)] if (names := recorder.imports_to_repeat) else []
            self._require_replayable(writes)
            follows_a_refusal = self._last_finished != self._jobs_taken - 1
            try:
                pages = recorder.after_job(before.fingerprint.is_jaxs_own and not follows_a_refusal)
            except Fallback:
                if follows_a_refusal:  # What that job read was never checked, so the fault may be that job's.
                    return Outdated()
                raise
            self._last_finished = self._jobs_taken
        if any(write.kind != "imports" for write in writes):  # A cache could hide them from the next job.
            self._parcel = None
        asked = recorder.asked | (set() if task.only_counts else self._require_faithful_copies(traced, writes))
        memoised |= _first_calls(memoised, writes, self._objects, observer)
        places = {id(value): place for place, value in enumerate(self._objects if writes else ())}
        written = list(dict.fromkeys(places.get(id(write.target)) for write in writes))
        asked |= {FILES, LINES} if any(map(_names_the_users_code, caught)) else set()
        evidence = Evidence(
            guards=[
                *recorder.guards,
                *sharing.guards(self._objects, written),
                *(Guard("memo", *each) for each in memoised.items()),
                *(Guard("unkeyed", topic, before.fingerprint.unkeyed.get(topic, "")) for topic in sorted(asked)),
            ],
            pages=pages,
            warnings=[(*each, count) for each, count in collections.Counter(map(self._warning, caught)).items()],
            written=written,
            speaks=recorder.speaks,
            seconds=sum(span.seconds for span in watch.spans[1:]),
        )
        if task.only_counts:
            return Counted(survey.of_trace(traced, watch), evidence, self._unsent_pages())
        if task.startup.platform:
            return self._certify(traced, evidence, writes)
        return self._compile(task, traced, evidence, writes, watch)

    def _require_faithful_copies(self, lowering: Lowering, writes: list[Write]) -> set[str]:
        """Returns what the copies show of the things that a key leaves out."""
        half = lowering.traced_half()
        imported = self._recorder.first_imports.objects
        known = [*self._objects, *filter(pickler.goes_by_name, imported)]
        copied = copies.require_unshared(half, writes, known, imported, self._recorder.state.view.holder_of)
        shown = [*libraries.cut_stacks(copied), *filter(objects.is_traceback, copied)]
        return {LINES} if shown else set()

    def _certify(self, lowering: Lowering, evidence: Evidence, writes: list[Write]) -> Lowered:
        half = lowering.traced_half()
        try:
            packed = self._pack(half, writes)
        except Exception as error:
            raise Fallback(Code.CANNOT_RETURN, summary(error)) from error
        outline, imported = copies.outline(half, writes, self._objects), tuple(self._recorder.imported)
        certificate = Certificate(lowering.module_digest(), outline, packed, imported, evidence)
        return Lowered(certificate, self._unsent_pages(), self._jobs_taken == 1)

    def _pack(self, convention: Any, writes: list[Write]) -> bytes:
        return pickler.dumps((convention, list(map(tuple, writes))) if writes else convention, known=self._objects)

    def _compile(
        self, task: Task, lowering: Lowering, evidence: Evidence, writes: list[Write], watch: Stopwatch
    ) -> Built | Refused:
        store: Store = self._store(task.cache, self._ask if task.asks_for_programs else None, self._announce)
        store = CallersStore(self._ask) if task.caller.is_remote else store
        with watch.phase("compile+write" if writes else "compile"), contextlib.ExitStack() as claims:
            claim = functools.partial(gpus.claim, task.startup, claims, self._announce)
            _, convention, artifact, was_cached = compile(lowering, store, task.name, claim)
        try:
            if artifact is None:
                return Refused(
                    Reason(Code.CANNOT_RETURN, why_not_stored(lowering.program().custom_calls())), compiled=True
                )
            artifact = artifact._replace(convention=self._pack(convention, writes))
        except Exception as error:
            return Refused(Reason(Code.CANNOT_RETURN, summary(error)), compiled=not was_cached)
        if has_foreign_calls(artifact.program.header["custom_calls"]):
            artifact = artifact._replace(imports=tuple(self._recorder.imported))
        watch.rename_last("reuse" if was_cached else "compile")
        notes = self._unsent_pages(), self._jobs_taken == 1, list(store.complaints), seconds_by_phase(watch.spans)
        return Built(artifact, evidence, not was_cached, *notes, _peak_memory())

    def _unsent_pages(self) -> dict[str, Entry]:
        unsent = {name: data for name, data in self._recorder.state.pages.items() if name not in self._sent_pages}
        self._sent_pages.update(unsent)
        return {name: _page(data) for name, data in unsent.items()}

    def _warning(self, caught: warnings.WarningMessage) -> tuple[Any, str, str, int]:
        kind = caught.category
        if getattr(caught.message, "args", ()) != (str(caught.message),):
            raise Fallback(Code.SIDE_EFFECTS, f"it gives a {kind.__name__} that cannot be repeated")
        place = next((place for place, value in enumerate(self._objects) if value is kind), None)
        category = (kind.__module__, kind.__qualname__) if place is None else place
        return category, str(caught.message), caught.filename, caught.lineno

    def _require_same_process(self, ambient: dict[Reason, Any]) -> None:
        """Once what can be replayed has been taken back."""
        if self._unpickled.doubts:
            raise Fallback(*self._unpickled.doubts[0])
        for reason, value in _ambient_state().items():
            if value != ambient[reason]:
                raise Fallback(*reason)

    def _require_replayable(self, writes: list[Write]) -> None:
        for write in writes:
            try:
                pickler.dumps(write.changed, known=self._objects)
            except Exception as error:
                raise Fallback(
                    Code.SIDE_EFFECTS, f"it stores a value that cannot come back ({summary(error)})"
                ) from error

    def _raised(self, error: BaseException) -> Raised:
        try:
            packed = pickler.dumps(error, known=self._objects)
        except Exception:
            log_ignored("pickling an exception")
            packed = b""
        is_harmful = not isinstance(error, Exception) or is_out_of_memory(error)
        text = "".join(traceback.format_exception(error))
        return Raised(packed, summary(error), text, is_harmful, Evidence(self._recorder.guards))


def _names_the_users_code(warning: warnings.WarningMessage) -> bool:
    """A `ResourceWarning` only names the line that was running when an object was freed."""
    return warning.category is not ResourceWarning and packages.is_users_file(warning.filename)


def _first_calls(
    memoised: dict[str, str], writes: list[Write], objects: list[Any], observer: Observer
) -> dict[str, str]:
    """A memoised function that may have written something must be one that the caller has not called so yet."""
    written = {id(write.target) for write in writes if write.kind != "memo"}
    reach = {name: fingerprint(observer.graph, {"": objects[int(name.split()[0])]}) for name in memoised if written}
    return {
        name: "" for name, found in reach.items() if " annotations " not in name and written & {*map(id, found.objects)}
    }


def _require_fit(task: Task) -> None:
    wanted = task.caller.target | task.packages
    found = target() | {top: packages.describe(top) for top in task.packages}
    if task.startup.devices is None:
        wanted["the number of devices"] = str(task.caller.devices)
        found["the number of devices"] = str(jax.local_device_count())
    if difference := contrast(wanted, found):
        raise Fallback(Code.MACHINE_UNFIT, difference)


def _reset_peak_memory() -> None:
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
