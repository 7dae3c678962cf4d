"""Keeps a worker from changing the program's files while it does what the program has done too, such as an import.

Python's own writes are diverted to a private folder, where they succeed. On Linux the kernel refuses all others.
"""

import builtins
import contextlib
import contextvars
import ctypes
import functools
import importlib
import io
import os
import shutil
import signal
import struct
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .. import _libraries as libraries
from .._files import working_folder
from .._fingerprint import packages
from .._unmocked import os as real

_DEVICES = ("/dev", "/proc")  # Writing there changes no file, and a GPU's driver needs it.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38  # Linux's numbers.
# Landlock's bits for writing, making and removing. Its second version adds moving, and its third truncating.
_CHANGES = (0, 0x1FF2, 0x3FF2, 0x7FF2)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

folder = ""


class _Thread(threading.local):
    is_diverted = False


_thread = _Thread()


def begin(private_folder: str) -> None:
    """From now on, confine each import of an installed library."""
    global folder
    folder = private_folder
    with contextlib.suppress(OSError):  # Without it, an import that writes fails, and its job goes local.
        os.mkdir(folder, 0o700)
    _ruleset()  # Now, while no trace is being recorded.
    find_and_load = vars(importlib._bootstrap)["_find_and_load"]
    vars(importlib._bootstrap)["_find_and_load"] = lambda name, *args, **kwargs: importing(
        name, lambda: find_and_load(name, *args, **kwargs)
    )


def end() -> None:
    shutil.rmtree(folder, ignore_errors=True)


def importing(name: str, work: Callable[[], Any]) -> Any:
    """An installed library is imported on a thread of its own, since Landlock cannot be taken off one."""
    package = name.partition(".")[0]
    is_harmless = package in sys.stdlib_module_names or package == "compilefarm" or libraries.is_core(name)
    if _thread.is_diverted or is_harmless or name in sys.modules or not packages.is_installed(name):
        return work()
    outcome: Future[Any] = Future()
    variables, earlier, locals_ = contextvars.copy_context(), set(sys.modules), list[Any]()

    def run() -> None:
        try:
            restrict_this_thread()
            with diverting():
                module = variables.run(work)
            new = [
                packages.namespace(sys.modules[name]) for name in sys.modules.keys() - earlier if name in sys.modules
            ]
            held = (value for members in new for value in list(members.values()))
            locals_.extend((value, vars(value)) for value in held if issubclass(type(value), threading.local))
            outcome.set_result(module)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=threading.current_thread().name)
    thread.start()
    thread.join()
    # What the import has set for its own thread is meant for this one.
    for variable, value in variables.items():
        variable.set(value)
    for local, attributes in locals_:
        vars(local).update(attributes)
    return outcome.result()


def restrict_this_thread() -> None:
    """And the threads and processes that it starts. It does nothing where the kernel has no Landlock."""
    if (ruleset := _ruleset()) is not None:
        libc = _libc()
        libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        libc.syscall(_RESTRICT_SELF, ruleset, 0)


@functools.cache
def _libc() -> Any:
    """Its functions are looked up at once, since a trace that runs the Python code of ctypes may be refused."""
    libc = ctypes.CDLL(None)
    return types.SimpleNamespace(prctl=libc.prctl, syscall=libc.syscall)


@functools.cache
def _ruleset() -> int | None:
    libc = _libc() if sys.platform == "linux" else None
    if not libc or (version := libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)) < 1:
        return None
    changes = _CHANGES[min(version, 3)]
    ruleset: int = libc.syscall(_CREATE_RULESET, struct.pack("=Q", changes), ctypes.c_size_t(8), 0)
    for path in folder, *_DEVICES:
        with contextlib.suppress(OSError):
            allowed = os.open(path, os.O_PATH)
            libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", changes, allowed), 0)
            os.close(allowed)
    return ruleset


class Diverted:
    """Stands for a function of `os` or `io`. A library may keep it, so on other threads it is that function."""

    def __init__(self, original: Any, diverted: Callable[..., Any]) -> None:
        self.original, self._diverted = original, diverted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A log handler that an import has made may open its file only when a trace first logs.
        if _thread.is_diverted or sys._getframe(1).f_globals.get("__name__") == "logging":
            return self._diverted(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original  # `os.supports_fd` and the like are sets of the originals.

    def __hash__(self) -> int:
        return hash(self.original)


@contextlib.contextmanager
def diverting() -> Iterator[None]:
    """This thread's writes go to the private folder, and its reads look there first."""
    diversions: list[tuple[Any, str, Callable[..., Any]]] = [(builtins, "open", _open), (io, "open", _open)]
    diversions += [(os, "open", _open_descriptor), (os, "mkdir", _make_folder), (signal, "signal", lambda *_: None)]
    diversions += [(os, name, _read) for name in ("stat", "lstat", "access", "listdir", "scandir")]
    diversions += [(os, name, _change) for name in ("remove", "unlink", "rmdir", "truncate", "chmod", "utime")]
    diversions += [(os, name, _move) for name in ("rename", "replace", "link", "symlink")]
    originals = [getattr(owner, name) for owner, name, _ in diversions]
    try:
        _thread.is_diverted = True
        for (owner, name, diverted), original in zip(diversions, originals, strict=True):
            setattr(owner, name, Diverted(original, diverted))
        yield
    finally:
        _thread.is_diverted = False
        for (owner, name, _), original in zip(diversions, originals, strict=True):
            if type(getattr(owner, name)) is Diverted:  # Otherwise the import has patched it, as it has in the caller.
                setattr(owner, name, original)


def _private(path: Any, will_make: bool = False) -> Any:
    """Where a path leads in the private folder. A descriptor, a device and a path in that folder stay as they are."""
    if isinstance(path, int) or path is None:
        return path
    whole = os.path.normpath(os.path.join(working_folder(), os.fsdecode(path)))
    if whole.startswith(tuple(os.path.join(start, "") for start in (folder, *_DEVICES))):
        return path
    private = folder + os.path.splitdrive(whole)[1]
    if will_make and _exists(parent := os.path.dirname(whole)) and not _exists(os.path.dirname(private)):
        _private(parent, will_make=parent != whole)
        real.mkdir(os.path.dirname(private))
    return private


def _exists(path: Any) -> bool:
    return isinstance(path, int) or real.access(path, os.F_OK)


def _to_read(path: Any) -> Any:
    """A folder that exists on both sides is read on the real one."""
    private = _private(path)
    is_diverted = private is not path and _exists(private) and not (_exists(path) and _exists(private + os.sep))
    return private if is_diverted else path


def _to_write(path: Any, keeps_content: bool) -> Any:
    private = _private(path, will_make=True)
    if private is not path and not _exists(private):
        if _exists(os.path.join(os.fsdecode(path), "")):
            real.mkdir(private)
        elif keeps_content and _exists(path):
            shutil.copyfile(path, private)
    return private


def _open(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    is_writing = not {*"wax+"}.isdisjoint(mode)
    return original(_to_write(file, "r" in mode) if is_writing else _to_read(file), mode, *args, **kwargs)


def _open_descriptor(original: Any, path: Any, flags: int, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
    if flags & _WRITING:
        return original(_to_write(path, False), flags, *args, **kwargs)
    return original(_to_read(path) if dir_fd is None else path, flags, *args, dir_fd=dir_fd, **kwargs)


def _read(original: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
    return original(_to_read(path) if kwargs.get("dir_fd") is None else path, *args, **kwargs)


def _make_folder(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
    """One that exists is not made again, since the program's own import may be what made it."""
    private = _private(path, will_make=True)
    if not (_exists(path) and _exists(private)):
        original(private, *args, **kwargs)


def _change(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
    if dir_fd is None and not isinstance(path, int) and _exists(private := _private(path)):
        original(private, *args, **kwargs)


def _move(original: Any, src: Any, dst: Any, *_: Any, **__: Any) -> None:
    if _exists(private := _private(src)):
        original(private, _private(dst, will_make=True))
