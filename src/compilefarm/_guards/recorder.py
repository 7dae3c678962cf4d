"""Records, in a worker, what tracing reads from outside its objects, and notices what cannot be recorded."""

import contextlib
import importlib
import importlib.machinery
import linecache
import logging
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .. import _libraries as libraries
from .._files import working_folder
from .._fingerprint import makers, packages
from .._fingerprint.graph import DOCS, ORDER
from .._jax import context
from .._reasons import Code, Fallback, Reason
from . import order
from .dependencies import MACHINE_FACTS, UNREADABLE, Dependencies, observe
from .monitor import Monitor, NativeReads
from .reader import StateReader

# Reads on behalf of these never shape a program: they are for a message, or they start a backend.
_BYSTANDERS = ("traceback", "warnings", "_py_warnings", "logging", "tempfile", *context.HOUSEKEEPING_MODULES)
# Installed code uses these for its messages. The user's may use them for anything.
_FETCH_SOURCE = ("linecache", "inspect")
_ONLY_ASKS_IF_THERE = (
    "exists",
    "lexists",
    "isfile",
    "isdir",
    "islink",
    "is_file",
    "is_dir",
    "realpath",
    "_joinrealpath",
)
_UNSEEN = {
    "subprocess.Popen": "ran a program",
    "os.system": "ran a program",
    "os.posix_spawn": "ran a program",
    "os.fork": "ran a program",
    "socket.connect": "used the network",
    "sqlite3.connect": "opened a database",
}
_CHANGE_FILES = ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.truncate")
_ACCESS = os.O_RDONLY | os.O_WRONLY | os.O_RDWR
_WATCHED = frozenset(("open", "os.listdir", *_UNSEEN, *_CHANGE_FILES))
# The names by which code asks for what a key leaves out.
_ASKING = {DOCS: {"__doc__", "getdoc", "help"}, ORDER: {"vars", "__dict__", "getmembers_static"}}
_READS_RANDOM_STATE = {"get_state", "getstate", "get_bit_generator", "_rand", "_inst"}


class Spoke(BaseException):
    """Stops a silent trace that is about to do something outside its process. No `except Exception` catches it."""


class _Arguments(list[str]):
    """`sys.argv`, in a class whose methods can be wrapped."""


class _Entry:
    """A `DirEntry`, whose own methods cannot be wrapped."""

    def __init__(self, entry: Any) -> None:
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self._entry.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._entry.path, follow_symlinks=follow_symlinks)


class _Listing(contextlib.closing):  # type: ignore[type-arg]
    def __init__(self, listing: Any) -> None:
        super().__init__(listing)
        self.close = listing.close

    def __enter__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> _Entry:
        return _Entry(next(self.thing))  # type: ignore[attr-defined]


class _Stream:
    def __init__(self, stream: Any, before: Callable[[], None]) -> None:
        self._stream, self._before = stream, before

    def __getattr__(self, name: str) -> Any:
        if name in ("write", "writelines", "buffer"):
            self._before()
        return getattr(self._stream, name)


class Recorder:
    """One for each worker. What a cache may have kept from an earlier job counts for the later ones too."""

    def __init__(self) -> None:
        # Installed code keeps its caches for the worker's life. The user's go when the next function arrives.
        self.by_installed_code: Dependencies = {}
        self.by_users_code: Dependencies = {}
        self.state = StateReader()
        self.imported: list[str] = []
        self.on_import: Callable[[str], None] = lambda name: None
        self.is_spoilt = False  # An installed cache may hide something that no dependency can stand for.
        self._asked_by_installed_code: set[str] = set()
        self._packages: set[str] = set()  # Those that any trace may have called.
        self._monitor, self._native = Monitor(self._note_start), NativeReads()
        self._recording = self._busy = self._is_silent = False
        self._folder = ""
        self.forget_users_code()
        sys.addaudithook(self._audit_hook())
        sys.meta_path.insert(0, self)
        makers.on_new_set.append(self._note_new_set)

    def forget_users_code(self) -> None:
        self.by_users_code = {}
        self.unrepeatable: str | None = None
        self.objection: Reason | None = None  # Why the trace may not be the one that the caller would get.
        self.spoke = False  # It printed, logged or wrote a file.
        self._asked_by_users_code: set[str] = set()
        linecache.clearcache()

    @property
    def dependencies(self) -> Dependencies:
        return self.by_installed_code | self.by_users_code

    @property
    def asked(self) -> set[str]:
        return self._asked_by_installed_code | self._asked_by_users_code

    @contextlib.contextmanager
    def recording(self, is_silent: bool) -> Iterator[None]:
        """A silent trace is stopped with `Spoke` before it prints, logs, writes a file or runs a program.

        Its worker's standard streams must lead to a file.
        """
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
            wrap(os, "getcwd", lambda: self._read("cwd", ""))
            wrap(os, "access", lambda path, *_, **options: self._read_path("exists", path, **options))
            wrap(os, "readlink", lambda path, **options: self._read_path("link", path, **options))
            wrap(os, "scandir", lambda path=".": self._read_path("entries", path), _Listing)
            wrap(os, "open", lambda *_, dir_fd=None, **__: self._read_path("", None, dir_fd=dir_fd))
            wrap(os, "stat", self._stat)
            wrap(os, "lstat", self._stat)
            wrap(importlib._bootstrap, "_gcd_import", self._dynamic_import)
            put(importlib._bootstrap, "_find_and_load", self._importing(vars(importlib._bootstrap)["_find_and_load"]))
            wrap(logging, "getLogger", lambda name=None: self._read_level(name, only_for_users=True))
            wrap(logging.Logger, "isEnabledFor", lambda logger, _: self._read_level(logger.name))
            wrap(logging.Logger, "getEffectiveLevel", lambda logger: self._read_level(logger.name))
            wrap(logging.Logger, "handle", lambda *_: self._speak())
            for fact in MACHINE_FACTS:
                module, _, attribute = fact.partition(".")
                if hasattr(sys.modules.get(module), attribute):
                    wrap(sys.modules[module], attribute, lambda *_, fact=fact: self._read("machine", fact))
            put(sys, "argv", _Arguments(sys.argv))
            wrap(_Arguments, "__getitem__", lambda *_: self._read("argv", ""))
            wrap(_Arguments, "__iter__", lambda *_: self._read("argv", ""))
            for stream in "stdout", "stderr":
                put(sys, stream, _Stream(getattr(sys, stream), self._speak))
            self._variables_written: set[str] = set()
            self._folder, self._is_silent, self._recording = working_folder(), is_silent, True
            undo.callback(setattr, self, "_recording", False)
            written = is_silent and os.lseek(1, 0, os.SEEK_CUR)
            with self._native.counting(), self._monitor.watching():
                yield
            if is_silent and os.lseek(1, 0, os.SEEK_CUR) != written:  # As native code does it.
                raise Spoke
            if self._native.were_made and any(map(_has_native_code, self._packages)):
                self._give_up("read a file through native code")

    def after_job(self, only_jax_ran: bool) -> list[str]:
        try:
            return self.state.after_job(only_jax_ran)
        except Fallback:
            self.is_spoilt = True
            raise

    def _audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in _WATCHED and self._recording:
                if event == "open" and args[2] & _ACCESS != os.O_WRONLY:
                    self._native.allow(args[0])
                if not self._busy:
                    self._audit(event, args)

        return hook

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.listdir":
            self._read_path("folder", "." if args[0] is None else args[0])
        elif event == "open":
            is_write = args[2] & _ACCESS != os.O_RDONLY
            if is_write and not isinstance(args[0], int):
                self._speak()
            is_read = args[2] & _ACCESS != os.O_WRONLY and not args[2] & (os.O_TRUNC | os.O_EXCL)
            if is_read and not isinstance(args[0], int):
                self._read_path("file", args[0])
        elif _reader(sys._getframe(2)):
            self._speak()
            if event in _UNSEEN:
                self._give_up(_UNSEEN[event])

    def _speak(self) -> None:
        if not self._busy and not self._monitor.pauses:
            self.spoke = True
            if self._is_silent:
                raise Spoke

    def _give_up(self, deed: str) -> None:
        self.unrepeatable, self.is_spoilt = self.unrepeatable or f"tracing {deed}", True

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        was, self._busy = self._busy, True
        try:
            with self._monitor.paused():
                yield
        finally:
            self._busy = was

    def _note_start(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """For each code object, the first time that a trace runs it."""
        with self._unwatched():
            home = packages.installed_home(namespace)
            self.state.note_code(code, home)
            package = (home or "").partition(".")[0]
            self._packages.add(package)
            if libraries.is_core(package) or package in sys.stdlib_module_names or package == "compilefarm":
                return
            words = {*code.co_names, *(word for word in code.co_consts if type(word) is str)}
            asked = self._asked_by_installed_code if home else self._asked_by_users_code
            asked.update(topic for topic, names in _ASKING.items() if not names.isdisjoint(words))
            if "random" in words and not _READS_RANDOM_STATE.isdisjoint(words):
                self.objection, self.is_spoilt = Reason(Code.RANDOM_STATE, "random"), bool(home)
            elif not home and (deed := order.process_dependence(code, namespace)):
                self.objection = Reason(Code.PROCESS_DEPENDENT, f"`{code.co_qualname}` {deed}")
            elif False:
                self._give_up(f"used {package}, which reads files through native code")

    def _note_new_set(self, frame: FrameType) -> None:
        with self._unwatched():
            if not packages.installed_home(frame.f_globals) and order.may_be_iterated(frame.f_code, frame.f_lasti):
                self.objection = Reason(Code.PROCESS_DEPENDENT, f"`{frame.f_code.co_qualname}` {order.ITERATES_A_SET}")

    def note_packages(self, modules: Any) -> None:
        """For installed modules that the user's code names. Native code starts with no event."""
        self._packages.update(found := {name.partition(".")[0] for name in modules})
        for package in found - found:
            self.unrepeatable = f"tracing may use {package}, which reads files through native code"

    def _stat(self, path: Any, *args: Any, **options: Any) -> None:
        callers = [frame.f_code.co_name for frame, _ in zip(_frames(sys._getframe(2)), range(2), strict=False)]
        if not isinstance(path, int):
            self._read_path(
                "exists" if any(name in _ONLY_ASKS_IF_THERE for name in callers) else "stat", path, **options
            )

    def _read_variable(self, name: Any) -> None:
        if name not in self._variables_written:
            self._read("variable", name)

    def _write_variable(self, name: Any) -> None:
        """Whether a write changes anything, and so whether it is replayed, depends on what was there."""
        if name not in self._variables_written:
            self._note(self.by_users_code, f"variable:{name}")
            self._variables_written.add(name)

    def _read_level(self, name: Any, only_for_users: bool = False) -> None:
        frames = (frame.f_globals for frame in _frames(sys._getframe(2)))
        asker = next(namespace for namespace in frames if namespace.get("__name__") not in ("logging", __name__))
        home = None if self._busy else packages.installed_home(asker)
        if not self._busy and (not home or not (only_for_users or libraries.is_core(home))):
            self._note(self.by_installed_code if home else self.by_users_code, f"level:{name or 'root'}")

    def _dynamic_import(self, name: str, package: str | None = None, level: int = 0) -> None:
        if not level and name in sys.modules and packages.is_installed(name):
            self._note(self.by_users_code, f"module:{packages.root(name)}")

    def _importing(self, find_and_load: Any) -> Any:
        """An installed module comes out the same in every process, so what runs as it is imported is of no interest."""

        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            with self._native.uncounted():
                with self._unwatched():
                    is_installed = packages.is_installed(name)
                with self._monitor.paused() if is_installed else contextlib.nullcontext():
                    return find_and_load(name, *args, **kwargs)

        return importing

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the first of the import system's finders, see every module that is looked for, and find none."""
        if not self._recording or self._busy:
            return
        with self._unwatched():
            is_installed = packages.is_installed(name)
        if is_installed:
            if self._monitor.pauses <= 1:  # It is not merely imported by another installed module.
                self.note_packages([name])
            self.imported.append(name)
            self._note(self.by_installed_code, f"module:{packages.root(name)}")
        else:
            self.on_import(name)
            self._note(self.by_users_code, f"module:{name}")

    def _read_path(self, kind: str, path: Any, dir_fd: int | None = None, **_: Any) -> None:
        if self._busy or (self._monitor.pauses and _is_listing_distributions()):
            return
        with self._unwatched():
            if not _reader(sys._getframe(1)):  # JAX looks at thousands of paths for its tracebacks.
                return
        if dir_fd is not None or isinstance(path, int):
            self._give_up("read through a folder's descriptor")
        elif isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            with self._unwatched():
                package, folder = packages.is_installed_file(name), working_folder()
            if package:
                return self._read("module", package)
            names = [name]
            if folder != self._folder and not os.path.isabs(name):  # The change may have been relative, or not.
                names = [whole := os.path.join(folder, name), os.path.relpath(whole, self._folder)]
            for name in names:
                self._read(kind, name, self._folder)

    def _read(self, kind: str, name: Any, folder: str = "") -> None:
        if self._busy or not isinstance(name, str | bytes):
            return
        with self._unwatched():
            reader = _reader(sys._getframe(1))
            # NumPy reads files for the user. It keeps no cache of them, and asks for the folder only for downloads.
            if reader and not (reader.startswith("numpy.") and kind == "cwd"):
                is_shared = packages.is_installed(reader) and not reader.startswith("numpy.")
                record = self.by_installed_code if is_shared else self.by_users_code
            else:
                return
        self._note(record, f"{kind}:{os.fsdecode(name)}", folder)

    def _note(self, record: Dependencies, dependency: str, folder: str = "") -> None:
        if self._busy or (dependency in record and dependency.startswith(("module:", "level:"))):
            return
        kind, _, name = dependency.partition(":")
        with self._unwatched():
            found = observe(f"{kind}:{os.path.join(folder, name)}" if folder else dependency)
        if record.setdefault(dependency, found) != found or found == UNREADABLE:
            self._give_up(f"read {name}, which does not stay the same")


def _has_native_code(package: str) -> bool:
    """The C library and XLA read a few bytes about the machine now and then, so a count alone is not enough."""
    if libraries.is_core(package) or package in sys.stdlib_module_names or package in packages.requirements("jax"):
        return package in ("ctypes", "_ctypes", "dbm", "_dbm", "_gdbm")
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    files = [str(packages.namespace(module).get("__file__")) for module in modules]
    return package == "cffi" or any(file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in files)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_listing_distributions() -> bool:
    """NumPy looks up its own metadata when SciPy imports it, and that searches every folder on the path."""
    return any(frame.f_globals.get("__name__") == "importlib.metadata" for frame in _frames(sys._getframe()))


def _reader(start: FrameType) -> str | None:
    """The innermost module outside the standard library that a read is for, or None if the read cannot matter."""
    reader, is_for_source = None, False
    for frame in _frames(start):
        module = str(frame.f_globals.get("__name__"))
        if module == __name__:
            continue
        if frame.f_code.co_name == "_find_and_load_unlocked" and reader is None:  # The module is a dependency itself.
            return None
        if packages.installed_home(frame.f_globals) is None and not module.startswith("importlib._bootstrap"):
            return reader or "__main__"
        if module.startswith("compilefarm."):  # Our own frames are the outermost, unless we are the one who reads.
            return reader
        is_for_source |= module in _FETCH_SOURCE
        is_library = module.partition(".")[0] not in sys.stdlib_module_names
        if module.startswith(_BYSTANDERS) or (is_for_source and is_library):
            return None
        if reader is None and is_library:
            reader = module
    return reader or "__main__"  # A thread that runs only the standard library was started for the trace.
