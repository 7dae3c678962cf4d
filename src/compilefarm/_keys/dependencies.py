"""What a trace read from outside its objects, and whether that still holds.

A set of dependencies maps `kind:name` to a digest of what was found. Values are never stored: they may be secrets.
"""

import functools
import gc
import hashlib
import importlib.machinery
import os
import random
import stat
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from .._digest import Hasher, digest
from .._reasons import Fallback
from . import annotations, packages
from .fingerprint import fingerprint
from .graph import Graph

Dependencies = dict[str, str]

_LABELS = {
    "variable": "the environment variable {}",
    "environment": "the environment",
    "file": "the file {}",
    "exists": "the existence of {}",
    "stat": "the size or time of {}",
    "folder": "the listing of {}",
    "cwd": "the working folder",
    "argv": "the command line",
    "module": "the module {}",
    "machine": "the answer of {}",
    "memo": "a value in the lru_cache or annotations of {}",
}
UNREADABLE = "unreadable"


def _file(path: str) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):
        return UNREADABLE
    with open(path, "rb") as file:
        return hashlib.file_digest(file, Hasher).hexdigest()


def _exists(path: str) -> str:
    return f"{stat.S_IFMT(os.lstat(path).st_mode)} {stat.S_IFMT(os.stat(path).st_mode)}"


def _module(name: str) -> str:
    """What importing a module would give. One of the user's counts only until it is imported and has live state."""
    if packages.is_installed(name):
        return packages.identity(name.partition(".")[0])
    if sys.modules.get(name) is not None:
        return "imported"
    spec = _find(name)
    if spec is None:
        return "absent"
    return _file(spec.origin) if spec.has_location and spec.origin else "a folder"


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module without importing the packages above it."""
    parent, _, last = name.rpartition(".")
    folders = None
    if parent:
        package = _find(parent) if parent not in sys.modules else None
        folders = package.submodule_search_locations if package else getattr(sys.modules.get(parent), "__path__", None)
        if not folders:
            return None
        return importlib.machinery.PathFinder.find_spec(last, list(folders))
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


# Functions whose answer is another on another machine, by name.
MACHINE_FACTS: dict[str, Callable[[], Any]] = {
    "os.cpu_count": os.cpu_count,
    "os.sched_getaffinity": lambda: sorted(os.sched_getaffinity(0)),
    "os.uname": lambda: os.uname(),
    "socket.gethostname": lambda: os.uname().nodename,
}
_OBSERVERS: dict[str, Callable[[str], Any]] = {
    "variable": os.environ.get,
    "environment": lambda _: sorted(os.environ.items()),
    "file": _file,
    "exists": _exists,
    "stat": lambda path: (os.stat(path).st_size, os.stat(path).st_mtime_ns),
    "folder": os.listdir,
    "cwd": lambda _: os.getcwd(),
    "argv": lambda _: list.copy(sys.argv),
    "module": _module,
    "machine": lambda name: MACHINE_FACTS[name](),
}


def observe(dependency: str) -> str:
    kind, _, name = dependency.partition(":")
    try:
        found = _OBSERVERS[kind](name)
    except (OSError, ValueError) as error:
        return type(error).__name__
    return UNREADABLE if found is UNREADABLE else digest(repr(found))


def hold(dependencies: Dependencies) -> bool:
    return all(observe(dependency) == recorded for dependency, recorded in dependencies.items())


def memos(objects: list[Any]) -> Dependencies:
    """What the `lru_cache`s among a job's objects hold, and the annotations that its functions have computed.

    A worker's start empty. If it computes a value that the parent holds differently, its answer is not the parent's.
    """
    found = {}
    for index, function in enumerate(objects):
        if type(function) is functools._lru_cache_wrapper:
            for arguments, result in _held_by(function):
                found[f"memo:{index} {_digest_of(arguments)} {function.__name__}"] = _digest_of(result)
        elif type(function) is FunctionType and (computed := annotations.already_computed(function)):
            found[f"memo:{index} annotations {function.__name__}"] = _digest_of(computed)
    return found


def _held_by(function: Any) -> list[tuple[Any, Any]]:
    size, referents = function.cache_info().currsize, gc.get_referents(function)
    if function.cache_parameters()["maxsize"] is None:
        return next(list(held.items()) for held in referents if type(held) is dict and held is not vars(function))
    links = referents[1 : 1 + 3 * size]  # After its own type come a key, a result and a type for each entry.
    return list(zip(links[::3], links[1::3], strict=True))


def _digest_of(value: Any) -> str:
    try:
        return fingerprint(Graph(), {"": value}).digest
    except Fallback:
        return f"{UNREADABLE} in {os.getpid()}"


def random_states() -> dict[str, Any]:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return {
        "random": random.getstate(),
        "numpy.random": [np.asarray(part).tobytes() for part in numpy_state.values()],
    }


class Checker:
    """Checks sets of dependencies against this process, looking at each file or variable once."""

    def __init__(self) -> None:
        self._observe = functools.cache(observe)
        self._environment, self._argv, self._folder = dict(os.environ), list(sys.argv), observe("cwd:")

    def broken(self, dependencies: Dependencies, objects: list[Any]) -> str | None:
        """The first dependency that no longer holds, in words."""
        held = memos(objects) if any(name.startswith("memo:") for name in dependencies) else {}
        for dependency, recorded in dependencies.items():
            kind, _, name = dependency.partition(":")
            if kind == "memo":
                if held.get(dependency, recorded) != recorded:
                    return _LABELS[kind].format(name.rpartition(" ")[2])
            elif kind not in _OBSERVERS or self._has_moved(kind, name) or self._observe(dependency) != recorded:
                return _LABELS.get(kind, dependency).format(name)
        return None

    def _has_moved(self, kind: str, name: str) -> bool:
        """Whether what a dependency is relative to has changed since the jobs were requested."""
        if kind == "variable":
            return self._environment.get(name) != os.environ.get(name)
        if kind == "environment":
            return self._environment != dict(os.environ)
        if kind == "argv":
            return self._argv != sys.argv
        return self._folder != observe("cwd:")
