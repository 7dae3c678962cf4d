"""What a trace read from outside its objects, and whether that still holds.

A set of dependencies maps `kind:name` to a digest of what was found. Values are never stored: they may be secrets.
"""

import functools
import hashlib
import logging
import os
import platform
import random
import stat
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._digest import Hasher, digest
from .._fingerprint import packages
from .._fingerprint.walk import Fingerprint
from .._process import raw_environment
from . import installed, memos

Dependencies = dict[str, str]

_LABELS = {
    "variable": "the environment variable {}",
    "environment": "the environment",
    "file": "the file {}",
    "exists": "the existence of {}",
    "stat": "the size or time of {}",
    "folder": "the listing of {}",
    "entries": "the listing of {}",
    "link": "the target of {}",
    "level": "the level of the logger {}",
    "aside": "{}",
    "state": "`{}`",
    "cwd": "the working folder",
    "argv": "the command line",
    "module": "the module {}",
    "machine": "the answer of {}",
    "memo": "a value in the lru_cache or annotations of {}",
}
UNREADABLE = "unreadable"
_STOCK_LOADERS = (
    "_frozen_importlib",
    "_frozen_importlib_external",
    "importlib._bootstrap_external",
    "builtins",
    "zipimport",
)


def _file(path: str) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):
        return UNREADABLE
    with open(path, "rb") as file:
        return hashlib.file_digest(file, Hasher).hexdigest()


def _exists(path: str) -> str:
    return f"{stat.S_IFMT(os.lstat(path).st_mode)} {stat.S_IFMT(os.stat(path).st_mode)}"


def _entries(path: str) -> Any:
    with os.scandir(path) as entries:
        return [(entry.name, entry.is_dir(), entry.is_file(), entry.is_symlink()) for entry in entries]


def _module(name: str) -> Any:
    """What importing a module would give. One of the user's counts only until it is imported and has live state."""
    is_installed, is_imported = packages.is_installed(name), sys.modules.get(name) is not None
    spec = None if is_imported else packages.find_spec(name)
    # An import hook may make a module up, or rewrite it.
    loader = type(spec.loader).__name__ if spec and type(spec.loader).__module__ not in _STOCK_LOADERS else ""
    if is_installed:
        return packages.identity(packages.root(name)), loader
    if spec is None:
        return "imported" if is_imported else "absent"
    read = getattr(spec.loader, "get_data", None)
    return loader, digest(read(spec.origin)) if read and spec.has_location else None


def _level(name: str) -> tuple[int, bool, int]:
    """It makes no logger, since that would show."""
    loggers = logging.root.manager.loggerDict
    while name and not isinstance(loggers.get(name), logging.Logger):
        name = name.rpartition(".")[0]
    logger: Any = loggers[name] if name else logging.root
    return logger.getEffectiveLevel(), logger.disabled, logging.root.manager.disable


# Functions whose answer is another on another machine, by name.
MACHINE_FACTS: dict[str, Callable[[], Any]] = {
    "os.cpu_count": os.cpu_count,
    "os.sched_getaffinity": lambda: sorted(os.sched_getaffinity(0)),
    "os.uname": lambda: os.uname(),
    "socket.gethostname": platform.node,
}
_OBSERVERS: dict[str, Callable[[str], Any]] = {
    "variable": os.environ.get,
    "environment": lambda _: sorted(os.environ.items()),
    "file": _file,
    "exists": _exists,
    "stat": lambda path: [
        (found.st_mode, found.st_size, found.st_mtime_ns) for found in (os.stat(path), os.lstat(path))
    ],
    "folder": os.listdir,
    "entries": _entries,
    "link": os.readlink,
    "level": _level,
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


def random_states() -> dict[str, Any]:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return {
        "random": random.getstate(),
        "numpy.random": [np.asarray(part).tobytes() for part in numpy_state.values()],
    }


class Checker:
    """Checks evidence against this process, looking at each file or variable once."""

    def __init__(self, for_jaxs_own: bool = False) -> None:
        self._for_jaxs_own = for_jaxs_own
        self._observe = functools.cache(observe)
        self._environment, self._argv, self._folder = dict(raw_environment()), list(sys.argv), observe("cwd:")

    @functools.cached_property
    def _comparer(self) -> installed.Comparer:
        return installed.comparer(self._for_jaxs_own)

    def freeze(self, modules: Iterable[str]) -> None:
        """From now on, judge the state of these modules' packages as it is at this moment."""
        self._comparer = installed.frozen_comparer(packages.with_requirements(modules))

    def state(self, pages: Sequence[str], read: Callable[[str], bytes | None], fingerprint: Fingerprint) -> Any:
        """How installed state here differs from these pages, if it does. Raises `LookupError` if one is lost."""
        return self._comparer.difference(pages, read, fingerprint.objects)

    def find(self, dependency: str, fingerprint: Fingerprint) -> str:
        kind, _, name = dependency.partition(":")
        if kind == "memo":
            return memos.held(fingerprint.objects, int(name.partition(" ")[0])).get(dependency, "")
        if kind == "aside":
            return fingerprint.unkeyed.get(name, "")
        if kind == "state":
            return self._comparer.digest_of(dependency)
        return self._observe(dependency) if kind in _OBSERVERS and not self._has_moved(kind, name) else UNREADABLE

    def broken(self, dependencies: Dependencies, fingerprint: Fingerprint) -> str | None:
        """The first dependency that no longer holds, in words."""
        # One variable is more telling than the environment as a whole.
        for dependency, recorded in sorted(dependencies.items(), key=lambda item: item[0] == "environment:"):
            kind, _, name = dependency.partition(":")
            found = self.find(dependency, fingerprint)
            if found != recorded and (found or kind != "memo"):
                return _LABELS.get(kind, dependency).format(name.rpartition(" ")[2] if kind == "memo" else name)
        return None

    def _has_moved(self, kind: str, name: str) -> bool:
        """Whether what a dependency is relative to has changed since the jobs were requested."""
        if kind == "variable":
            key = os.environ.encodekey(name)
            return self._environment.get(key) != raw_environment().get(key)
        if kind == "environment":
            return self._environment != raw_environment()
        if kind == "argv":
            return self._argv != sys.argv
        return self._folder != observe("cwd:")
