"""Records, in a worker, what tracing reads: variables, files, folders, modules and facts of the machine."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .._jax import context
from . import packages
from .dependencies import MACHINE_FACTS, UNREADABLE, Dependencies, observe

# Reads on behalf of these never shape a program: they fetch source lines for messages, or start a backend.
_BYSTANDERS = (
    *("importlib._bootstrap", "_frozen_importlib", "zipimport", "linecache", "traceback", "inspect", "warnings"),
    *("logging", "tempfile", "compilefarm._", *context.HOUSEKEEPING_MODULES),
)
_ONLY_ASKS_IF_THERE = {
    "exists",
    "lexists",
    "isfile",
    "isdir",
    "islink",
    "is_file",
    "is_dir",
    "realpath",
    "_joinrealpath",
}
_UNSEEN = {
    "subprocess.Popen": "ran a program",
    "os.system": "ran a program",
    "socket.connect": "used the network",
    "sqlite3.connect": "opened a database",
}
_WATCHED = frozenset(("open", "os.listdir", "os.scandir", *_UNSEEN))


class _Arguments(list[str]):
    """`sys.argv`, in a class whose methods can be wrapped."""


class Recorder:
    """One for each worker. What a cache may have kept from an earlier job counts for the later ones too."""

    def __init__(self) -> None:
        # Installed code keeps its caches for the worker's life. The user's go when the next function arrives.
        self.by_installed_code: Dependencies = {}
        self.by_users_code: Dependencies = {}
        self.imported: list[str] = []
        self.unrepeatable: str | None = None
        self.on_import: Callable[[str], None] = lambda name: None
        self._recording = self._busy = False
        sys.addaudithook(self._audit_hook())
        sys.meta_path.insert(0, self)

    def forget_users_code(self) -> None:
        self.by_users_code, self.unrepeatable = {}, None

    @property
    def dependencies(self) -> Dependencies:
        return self.by_installed_code | self.by_users_code

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:

            def wrap(owner: Any, attribute: str, before: Callable[..., None]) -> None:
                original = getattr(owner, attribute)

                def watched(*args: Any, **kwargs: Any) -> Any:
                    before(*args, **kwargs)
                    return original(*args, **kwargs)

                undo.callback(setattr, owner, attribute, original)
                setattr(owner, attribute, watched)

            # None of these raises an audit event.
            wrap(type(os.environ), "__getitem__", lambda _, name: self._read("variable", name))
            wrap(type(os.environ), "__iter__", lambda _: self._read("environment", ""))
            wrap(os, "getcwd", lambda: self._read("cwd", ""))
            wrap(os, "access", lambda path, *_, **__: self._read("exists", path))
            wrap(os, "stat", self._stat)
            wrap(os, "lstat", self._stat)
            wrap(importlib._bootstrap, "_gcd_import", self._dynamic_import)
            for fact in MACHINE_FACTS:
                module, _, attribute = fact.partition(".")
                if hasattr(sys.modules.get(module), attribute):
                    wrap(sys.modules[module], attribute, lambda *_, fact=fact: self._read("machine", fact))
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = _Arguments(sys.argv)
            wrap(_Arguments, "__getitem__", lambda *_: self._read("argv", ""))
            wrap(_Arguments, "__iter__", lambda *_: self._read("argv", ""))
            self._recording = True
            try:
                yield
            finally:
                self._recording = False

    def _audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in _WATCHED and self._recording:
                self._audit(event, args)

        return hook

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _UNSEEN:
            if _reader(sys._getframe(2)):
                self.unrepeatable = f"tracing {_UNSEEN[event]}"
        elif event != "open":
            self._read("folder", "." if args[0] is None else args[0])
        elif args[2] & os.O_ACCMODE != os.O_WRONLY and not args[2] & (os.O_TRUNC | os.O_EXCL):
            self._read("file", args[0])

    def _stat(self, path: Any, *args: Any, **kwargs: Any) -> None:
        callers = [frame.f_code.co_name for frame, _ in zip(_frames(sys._getframe(2)), range(2), strict=False)]
        self._read("exists" if _ONLY_ASKS_IF_THERE.intersection(callers) else "stat", path)

    def _dynamic_import(self, name: str, package: str | None = None, level: int = 0) -> None:
        if not level and name in sys.modules and packages.is_installed(name):
            self._note(self.by_users_code, f"module:{name.partition('.')[0]}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the first of the import system's finders, see every module that is looked for, and find none."""
        if not self._recording or self._busy:
            return
        self._busy = True
        installed = packages.is_installed(name)
        self._busy = False
        if installed:
            self.imported.append(name)
            self._note(self.by_installed_code, f"module:{name.partition('.')[0]}")
        else:
            self.on_import(name)
            self._note(self.by_users_code, f"module:{name}")

    def _read(self, kind: str, name: Any) -> None:
        if self._busy or not isinstance(name, str | bytes | os.PathLike):
            return
        name = os.fsdecode(name)
        if kind != "variable" and "-packages" + os.sep in name:
            return
        if reader := _reader(sys._getframe(1)):
            # NumPy reads files for the user. It keeps no cache of them, and asks for the folder only for downloads.
            if reader.startswith("numpy.") and kind == "cwd":
                return
            shared = packages.is_installed(reader) and not reader.startswith("numpy.")
            self._note(self.by_installed_code if shared else self.by_users_code, f"{kind}:{name}")

    def _note(self, record: Dependencies, dependency: str) -> None:
        if self._busy or (dependency in record and dependency.startswith("module:")):
            return
        self._busy = True
        try:
            found = observe(dependency)
        finally:
            self._busy = False
        if record.setdefault(dependency, found) != found or found == UNREADABLE:
            self.unrepeatable = f"tracing read {dependency.partition(':')[2]}, which does not stay the same"


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _reader(start: FrameType) -> str | None:
    """The innermost module outside the standard library that a read is for, or None if the read cannot matter."""
    reader = None
    for frame in _frames(start):
        module = str(frame.f_globals.get("__name__"))
        if module == __name__:
            continue
        if packages.installed_home(frame.f_globals) is None and not module.startswith("importlib._bootstrap"):
            return reader or "__main__"
        if module.startswith(_BYSTANDERS):
            # Our own frames are the outermost, unless we are the one who reads.
            return reader if module.startswith("compilefarm.") else None
        if reader is None and module.partition(".")[0] not in sys.stdlib_module_names:
            reader = module
    return reader
