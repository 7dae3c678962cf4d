"""Records, in a worker, the guards of what tracing reads, and stops a trace before it does what no guard can cover."""

import contextlib
import functools
import importlib
import linecache
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np

from .. import _libraries as libraries
from .._files import working_folder
from .._fingerprint import makers, packages
from .._fingerprint.walk import Fingerprint
from .._reasons import Code, Fallback, Reason
from . import callers, calls, confinement, monitor, operands, order, proxies
from .callers import frames
from .guard import UNREADABLE, Guard
from .imports import FirstImports
from .outside import QUERIES, observe
from .state_recorder import StateRecorder

Record = dict[tuple[str, str], str]  # Digests, by kind and subject.

_UNSEEN = {
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], "runs a program"),
    "socket.connect": "uses the network",
    "sqlite3.connect": "opens a database",
}
_EFFECTS = ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.truncate", "os.kill")
_WRITES_TO_A_FILE = {f"_io.{kind}.write" for kind in ("TextIOWrapper", "BufferedWriter", "BufferedRandom", "FileIO")}
_ACCESS = os.O_RDONLY | os.O_WRONLY | os.O_RDWR
_WATCHED = frozenset(("open", "os.listdir", *_UNSEEN, *_EFFECTS))


class Stopped(BaseException):
    """Ends a trace that has been refused. No `except Exception` catches it."""


class Recorder:
    """One for each worker. What a cache may have kept from an earlier job counts for the later ones too."""

    def __init__(self) -> None:
        # Installed code keeps its caches for the worker's life. The user's go when the next function arrives.
        self.by_installed_code: Record = {}
        self.state = StateRecorder()
        self.imported: list[str] = []
        self._imports_of_libraries: list[str] = []
        self.on_import: Callable[[str], None] = lambda name: None
        self.has_the_callers_hash_seed = False
        self.is_spoilt = False  # An installed cache may hide something that no guard can stand for.
        self._asked_by_installed_code: set[str] = set()
        self._packages: set[str] = set()  # Those that are known to have no native code that is not pure.
        self._monitor = monitor.Monitor(self._note_start, self._note_call)
        self._revealing = calls.revealing_code()
        self._thread, self._lock = self._monitor.thread, threading.RLock()
        self._recording = self._is_silent = False
        self._folder = ""
        self.forget_users_code()
        sys.addaudithook(self._audit_hook())
        sys.meta_path.insert(0, self)
        makers.on_new_set.append(self._note_new_set)

    def forget_users_code(self) -> None:
        self.by_users_code: Record = {}
        self.objection: Reason | None = None  # Why the trace may not be the one that the caller would get.
        self.first_imports = FirstImports()
        self.speaks = False  # It printed, logged or wrote a file.
        self._asked_by_users_code: set[str] = set()
        linecache.clearcache()

    @property
    def guards(self) -> list[Guard]:
        return [Guard(*subject, found) for subject, found in (self.by_installed_code | self.by_users_code).items()]

    @property
    def asked(self) -> set[str]:
        return self._asked_by_installed_code | self._asked_by_users_code

    @property
    def imports_to_repeat(self) -> list[str]:
        """Importing a module may register something that the program goes on to use."""
        return self._imports_of_libraries + self.first_imports.names

    def is_outdated(self) -> bool:
        return self.is_spoilt or any(observe(*subject) != found for subject, found in self.by_installed_code.items())

    @contextlib.contextmanager
    def recording(
        self, is_silent: bool, job: Fingerprint, on_return: dict[CodeType, Callable[[Any], None]]
    ) -> Iterator[None]:
        """Raises `Fallback` if the trace is refused. A silent one is, before it prints, logs or writes a file."""
        with contextlib.ExitStack() as undo:

            def put(owner: Any, attribute: str, value: Any) -> None:
                undo.callback(setattr, owner, attribute, getattr(owner, attribute))
                setattr(owner, attribute, value)

            def wrap(owner: Any, attribute: str, before: Callable[..., None], after: Any = makers.same) -> None:
                original = getattr(owner, attribute)

                def watched(*args: Any, **kwargs: Any) -> Any:
                    before(*args, **kwargs)
                    return after(original(*args, **kwargs))

                put(owner, attribute, watched)

            # None of these raises an audit event that says enough.
            wrap(type(os.environ), "__getitem__", lambda _, name: self._read_variable(name))
            wrap(type(os.environ), "__setitem__", lambda _, name, value: self._write_variable(name))
            wrap(type(os.environ), "__iter__", lambda _: self._read("environment", ""))
            wrap(os, "access", lambda path, *_, **options: self._read_path("access", path, **options))
            wrap(os, "readlink", lambda path, **options: self._read_path("link", path, **options))
            wrap(os, "scandir", lambda path=".": self._read_path("entries", path), proxies.Listing)
            wrap(os, "open", lambda *_, dir_fd=None, **__: self._read_path("", None, dir_fd=dir_fd))
            wrap(os, "stat", self._stat)
            wrap(os, "lstat", self._stat)
            wrap(importlib._bootstrap, "_gcd_import", self._dynamic_import)
            put(importlib._bootstrap, "_find_and_load", self._importing(vars(importlib._bootstrap)["_find_and_load"]))
            wrap(logging, "getLogger", lambda name=None: self._read_level(name, only_for_users=True))
            wrap(logging.Logger, "isEnabledFor", lambda logger, _: self._read_level(logger.name))
            wrap(logging.Logger, "getEffectiveLevel", lambda logger: self._read_level(logger.name))
            wrap(logging.Logger, "handle", self._log)
            for method in "setLevel", "addHandler", "removeHandler":
                wrap(logging.Logger, method, self._configure_logging)
            wrap(warnings, "_showwarnmsg", functools.partial(self._note_warning, warnings.filters))
            put(sys, "unraisablehook", self._note_lost_error)
            put(threading, "excepthook", self._note_lost_error)
            put(np.random.bit_generator, "randbits", self._entropy)
            put(sys, "argv", proxies.Arguments(sys.argv))
            wrap(proxies.Arguments, "__getitem__", lambda *_: self._read("argv", ""))
            wrap(proxies.Arguments, "__iter__", lambda *_: self._read("argv", ""))
            for stream in "stdout", "stderr":
                put(sys, stream, proxies.Stream(getattr(sys, stream), self._speak, self._ask_a_stream))
            self._variables_written: set[str] = set()
            self._reaches_a_set = any(issubclass(type(value), set) and set.__len__(value) > 1 for value in job.objects)
            self._folder, self._is_silent, self._recording = working_folder(), is_silent, True
            undo.callback(setattr, self, "_recording", False)
            try:
                self._note_packages(job.modules)
                for value in () if monitor.SEES_EVERY_CALL else job.objects:
                    if issubclass(type(value), functools.partial) and not libraries.is_pure(
                        name := calls.native_name(value) or "builtins"
                    ):
                        self._stop(Reason(Code.UNREPEATABLE, f"tracing may call {name}", "a partial"))
                with self._monitor.watching(on_return):
                    yield
                for holder, is_by_address in self.state.iterated.items():
                    if is_by_address:
                        deed = f"tracing may iterate over a set of objects in {holder}"
                        self._object(Reason(Code.PROCESS_DEPENDENT, deed), holder.module)
                    self._note_hash_seed(f"code that reads {holder}")
            except BaseException:  # JAX, or the user's code, may have turned `Stopped` into another error.
                if not self.objection:
                    raise
        if self.objection:
            raise Fallback(*self.objection)

    def after_job(self, only_jax_ran: bool) -> list[str]:
        try:
            return self.state.after_job(only_jax_ran, self.imports_to_repeat)
        except Fallback:
            self.is_spoilt = True
            raise

    def _audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in _WATCHED and self._recording and not self._thread.is_busy:
                self._audit(event, args)

        return hook

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.listdir":
            self._read_path("folder", "." if args[0] is None else args[0])
        elif event == "open":
            is_write = args[2] & _ACCESS != os.O_RDONLY
            if is_write and not isinstance(args[0], int):
                self._write_file(sys._getframe(2))
            is_read = args[2] & _ACCESS != os.O_WRONLY and not args[2] & (os.O_TRUNC | os.O_EXCL)
            if is_read and not isinstance(args[0], int):
                self._read_path("file", args[0])
                self._read("query", "locale.getencoding")
        elif callers.reader_of(sys._getframe(2)):
            if event in _UNSEEN:
                self._untracked(_UNSEEN[event], sys._getframe(2))
            else:
                self._write_file(sys._getframe(2))

    def _speak(self) -> None:
        if not self._thread.is_busy and not self._thread.pauses:
            self.speaks = True
            if self._is_silent:
                self._stop(Reason(Code.SPEAKS))

    def _ask_a_stream(self, attribute: str) -> None:
        if not self._thread.is_busy and not self._thread.pauses:
            self._untracked(f"reads an output stream's `{attribute}`", sys._getframe(2), True)

    def _write_file(self, start: FrameType) -> None:
        """A hit would lose the file, so the trace gets a guard that never holds. Its answer serves this once."""
        self._speak()
        if not self._thread.is_busy and not self._thread.pauses and (frame := self._responsible(start, False)):
            self.by_users_code["written", callers.place_of(frame.f_code, frame.f_lineno)] = "never"

    def _log(self, *_: Any) -> None:
        """Only the caller has the program's handlers."""
        self._speak()
        if not self._thread.is_busy and not self._thread.pauses:
            outside = (each for each in frames(sys._getframe(2)) if each.f_globals is not vars(logging))
            self._untracked("logs a record", next(outside), True)

    def _note_warning(self, usual_filters: Any, *_: Any) -> None:
        """A worker lets every warning through, for the caller to filter. Code that catches them could tell."""
        if warnings.filters is not usual_filters and not self._thread.pauses:
            self.objection = self.objection or Reason(Code.SIDE_EFFECTS, "it warns inside `catch_warnings`")

    def _note_lost_error(self, lost: Any) -> None:
        """One in a `__del__` or a thread, which goes to the program's hook."""
        self.objection = self.objection or Reason(Code.SIDE_EFFECTS, f"nothing catches a {lost.exc_type.__name__}")

    def _configure_logging(self, *_: Any, **__: Any) -> None:
        if not self._thread.is_busy and not self._thread.pauses:
            self._untracked("configures logging", sys._getframe(1))

    def _stop(self, reason: Reason) -> NoReturn:
        self.objection = self.objection or reason
        raise Stopped

    def _untracked(self, deed: str, start: FrameType, is_call: bool = False) -> None:
        """Refuse the trace, unless it is trusted code that does this, or a call for JAX's own books."""
        if frame := self._responsible(start, is_call):
            self.is_spoilt = True
            self._stop(Reason(Code.UNREPEATABLE, f"tracing {deed}", callers.place_of(frame.f_code, frame.f_lineno)))

    def _responsible(self, start: FrameType, is_call: bool) -> FrameType | None:
        with self._unwatched():
            return callers.responsible(next(each for each in frames(start) if each.f_globals is not globals()), is_call)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        was, self._thread.is_busy = self._thread.is_busy, True
        try:
            with self._monitor.paused():
                yield
        finally:
            self._thread.is_busy = was

    def _note_start(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """For each code object, the first time that a trace runs it. Says whether to watch its calls."""
        with self._unwatched(), self._lock:
            home = packages.installed_home(namespace)
            if home and packages.is_trusted(home):
                return False
            self.state.note_code(code, home)
            if home and (code in self._revealing or libraries.is_revealing(home, code.co_name)):
                self._monitor.at_start(code, functools.partial(self._note_revealing, home))
            if home and not libraries.has_its_calls_watched(home):
                return False
            if not home or home.partition(".")[0] not in sys.stdlib_module_names:
                asked = self._asked_by_installed_code if home else self._asked_by_users_code
                asked.update(calls.topics_asked_for(code, home))
                if objection := calls.objection_to(code, namespace, home):
                    self._object(objection, home)
            is_judged = not home or not libraries.is_reviewed(home)
            if is_judged and (questions := list(operands.questions_of(code, namespace, is_users=not home))):
                listener = functools.partial(self._note_question, questions, home)
                self._monitor.before(code, {question.offset for question in questions}, listener)
            is_ordered_by_seed = home and is_judged and order.iterates_a_new_set(code)
        if is_ordered_by_seed:
            self._note_hash_seed(f"`{home}.{code.co_qualname}`")
        self._note_packages([home] if home else [])
        return True

    def _note_revealing(self, home: str, frame: FrameType) -> None:
        if (caller := frame.f_back) and str(caller.f_globals.get("__name__")).split(".")[0] != home.split(".")[0]:
            self._untracked(f"calls {home}.{frame.f_code.co_qualname.removesuffix('.__init__')}", caller, True)

    def _object(self, reason: Reason, home: str | None) -> None:
        self.objection, self.is_spoilt = self.objection or reason, self.is_spoilt or bool(home)

    def _note_question(self, questions: list[operands.Question], home: str | None, frame: FrameType) -> None:
        with self._unwatched():
            for offset, deed, may_differ in questions:
                if offset == frame.f_lasti and may_differ(frame):
                    self._object(Reason(Code.PROCESS_DEPENDENT, f"`{frame.f_code.co_qualname}` {deed}"), home)

    def _note_call(self, frame: FrameType, function: Any) -> bool:
        """Says whether any call of this is harmless."""
        name = calls.native_name(function)
        if name == "_random.Random.seed":
            if frame.f_locals.get("a") is None:
                self._untracked("makes a random.Random with no seed", frame, True)
        elif name in _WRITES_TO_A_FILE:
            self._write_file(frame)
        elif name is None or libraries.is_pure(name):
            return True
        elif name == "builtins.set.pop":  # Where it starts depends on the set's past, which a copy does not have.
            if self._reaches_a_set and not libraries.is_reviewed(str(frame.f_globals.get("__name__"))):
                self._untracked("calls set.pop", frame, True)
        elif name == "sys.audit" and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            pass  # It only announces a read, which has a guard of its own.
        elif name == "os.getcwd":
            self._read("cwd", "")
        elif name in QUERIES:
            self._read("query", name)
        elif not packages.is_trusted(name):
            # After `getpid` the trace runs on, so that one that kills its process kills only a worker.
            with contextlib.suppress(Stopped) if name == "os.getpid" else contextlib.nullcontext():
                self._untracked(f"calls {name.removeprefix('builtins.')}", frame, True)
        return False

    def _entropy(self, bits: int) -> int:
        frame, objection = sys._getframe(1), self.objection
        entropy, instruction = proxies.Entropy(int.from_bytes(os.urandom(bits // 8))), frame.f_lasti

        def dropped() -> None:
            if frame.f_lasti == instruction and callers.callee(frame) == "RandomState":
                self.objection, self.is_spoilt = objection, was_spoilt

        entropy.on_dropped, was_spoilt = dropped, self.is_spoilt
        if not self._thread.pauses:
            with contextlib.suppress(Stopped):
                self._untracked("makes a NumPy generator with no seed", frame, True)
        return entropy

    def _note_packages(self, modules: Any) -> None:
        """Where not every call shows, a package's native code counts as called as soon as the package is used."""
        for package in () if monitor.SEES_EVERY_CALL else {name.partition(".")[0] for name in modules} - self._packages:
            with self._unwatched():
                is_unknown = calls.has_unknown_native_code(package)
            if is_unknown:
                self.is_spoilt = True
                self._stop(Reason(Code.UNREPEATABLE, "tracing may call native code", f"the package {package}"))
            self._packages.add(package)

    def _note_new_set(self, frame: FrameType) -> None:
        with self._unwatched():
            home, code = packages.installed_home(frame.f_globals), frame.f_code
            is_judged = not home or not (libraries.is_reviewed(home) or packages.is_trusted(home))
            is_seen = is_judged and order.may_be_iterated(code, frame.f_lasti)
        if is_seen and home:
            self._note_hash_seed(f"`{home}.{code.co_qualname}`")
        elif is_seen:
            self.objection = Reason(Code.PROCESS_DEPENDENT, f"`{code.co_qualname}` {order.ITERATES_A_SET}")

    def _note_hash_seed(self, reader: str) -> None:
        if self.has_the_callers_hash_seed:
            self._note(self.by_installed_code, "hash seed", "")
        else:  # The refusal is remembered only until the variable is set.
            self._note(self.by_users_code, "variable", "PYTHONHASHSEED")
            self.objection, self.is_spoilt = self.objection or Reason(Code.HASH_SEED, reader), True

    def _stat(self, path: Any, *args: Any, **options: Any) -> None:
        if not isinstance(path, int):
            self._read_path("exists" if callers.only_asks_if_there(sys._getframe(2)) else "stat", path, **options)

    def _read_variable(self, name: Any) -> None:
        if name not in self._variables_written:
            self._read("variable", name)

    def _write_variable(self, name: Any) -> None:
        """Whether a write changes anything, and so whether it is replayed, depends on what was there."""
        if name not in self._variables_written:
            self._note(self.by_users_code, "variable", os.fsdecode(name))
            self._variables_written.add(name)

    def _read_level(self, name: Any, only_for_users: bool = False) -> None:
        namespaces = (frame.f_globals for frame in frames(sys._getframe(2)))
        asker = next(namespace for namespace in namespaces if namespace.get("__name__") not in ("logging", __name__))
        home = None if self._thread.is_busy else packages.installed_home(asker)
        if not self._thread.is_busy and (not home or not (only_for_users or libraries.is_core(home))):
            self._note(self.by_installed_code if home else self.by_users_code, "level", name or "root")

    def _dynamic_import(self, name: str, package: str | None = None, level: int = 0) -> None:
        if not level and name in sys.modules and packages.is_installed(name):
            self._note(self.by_users_code, "module", packages.root(name))
            with self._unwatched(), self._lock:
                if self._thread.pauses == 1 and callers.responsible(sys._getframe(3), True):
                    self.state.note_value(sys.modules[name])

    def _importing(self, find_and_load: Any) -> Any:
        """An installed module comes out the same in every process, so what runs as it is imported is of no interest."""

        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            with self._unwatched():
                is_installed = packages.is_installed(name)
                is_ignored = libraries.is_reviewed(name) or packages.is_trusted(name)
            is_repeated = not (name in sys.modules or is_ignored or self._thread.pauses)

            def load_unwatched() -> Any:
                with self._monitor.paused():
                    return find_and_load(name, *args, **kwargs)

            if is_installed:
                with _keeping_filters():
                    module = confinement.importing(name, load_unwatched)
                self._note_packages([] if self._thread.pauses else [name])
                self._imports_of_libraries += [name] * is_repeated
            else:
                with _keeping_filters(), self.first_imports.importing(self._unwatched):
                    module = find_and_load(name, *args, **kwargs)
                    self.first_imports.names += [name] * is_repeated
            return module

        return importing

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the first of the import system's finders, see every module that is looked for, and find none."""
        if not self._recording or self._thread.is_busy:
            return
        with self._unwatched():
            is_installed = packages.is_installed(name)
        if is_installed:
            self.imported.append(name)
            self._note(self.by_installed_code, "module", packages.root(name))
        else:
            self.on_import(name)
            self._note(self.by_users_code, "module", name)

    def _read_path(self, kind: str, path: Any, dir_fd: int | None = None, **_: Any) -> None:
        if self._thread.is_busy or (self._thread.pauses and callers.is_listing_distributions()):
            return
        with self._unwatched():
            if not callers.reader_of(sys._getframe(1)):  # JAX looks at thousands of paths for its tracebacks.
                return
        if dir_fd is not None or isinstance(path, int):
            self._untracked("reads through a folder's descriptor", sys._getframe(1))
        elif isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            with self._unwatched():
                package, folder = packages.is_installed_file(name), working_folder()
            if package:
                self._read("module", package[0])
                return self._read("installed file", package[1]) if kind == "file" and package[1] else None
            names = [name]
            if folder != self._folder and not os.path.isabs(name):  # The change may have been relative, or not.
                names = [whole := os.path.join(folder, name), os.path.relpath(whole, self._folder)]
            for name in names:
                self._read(kind, name, self._folder)

    def _read(self, kind: str, name: Any, folder: str = "") -> None:
        if self._thread.is_busy or not isinstance(name, str | bytes):
            return
        with self._unwatched():
            reader = callers.reader_of(sys._getframe(1))
            # NumPy reads files for the user. It keeps no cache of them, and asks for the folder only for downloads.
            if reader and not (reader.startswith("numpy.") and kind == "cwd"):
                is_shared = packages.is_installed(reader) and not reader.startswith("numpy.")
                record = self.by_installed_code if is_shared else self.by_users_code
            else:
                return
        self._note(record, kind, os.fsdecode(name), folder)

    def _note(self, record: Record, kind: str, subject: str, folder: str = "") -> None:
        if self._thread.is_busy or ((kind, subject) in record and kind in ("module", "level")):
            return
        with self._unwatched():
            found = observe(kind, os.path.join(folder, subject) if folder else subject)
        is_unsteady = record.setdefault((kind, subject), found) != found
        if is_unsteady and not self._is_silent:  # This answer is as good as the caller's would be, but only this once.
            record[kind, subject] = "unsteady"
        elif is_unsteady or found == UNREADABLE:
            self._untracked(f"reads {subject}, which does not stay the same", sys._getframe(1))


@contextlib.contextmanager
def _keeping_filters() -> Iterator[None]:
    """An import may add warning filters, and that is no write of the trace's."""
    filters = warnings.filters[:]
    try:
        yield
    finally:
        warnings.filters[:] = filters  # type: ignore[index]
