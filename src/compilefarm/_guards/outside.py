"""What a trace can read from outside its process's objects: files, variables, and facts about the machine."""

import csv
import hashlib
import locale
import logging
import platform
import random
import stat
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._digest import Hasher, digest
from .._files import import_path
from .._fingerprint import packages
from .._unmocked import open, os
from .guard import UNREADABLE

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


def _installed_file(entry: str) -> str:
    """By its path from the folder that it is installed in, which differs between machines."""
    return _file(next(filter(os.path.exists, (os.path.join(folder, entry) for folder in import_path())), entry))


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
    return loader, digest(read(spec.origin)) if read and spec.has_location else [
        *(spec.submodule_search_locations or ())
    ]


def _level(name: str) -> tuple[int, bool, int]:
    """It makes no logger, since that would show."""
    loggers = logging.root.manager.loggerDict
    while name and not isinstance(loggers.get(name), logging.Logger):
        name = name.rpartition(".")[0]
    logger: Any = loggers[name] if name else logging.root
    return logger.getEffectiveLevel(), logger.disabled, logging.root.manager.disable


# Functions whose answer rests on a fact or a setting of the process, each with the way to read that.
QUERIES: dict[str, Callable[[], Any]] = {
    "os.cpu_count": os.cpu_count,
    "os.sched_getaffinity": lambda: sorted(os.sched_getaffinity(0)),
    "os.uname": lambda: os.uname(),
    "os.getuid": lambda: os.getuid(),
    "sys.getrecursionlimit": sys.getrecursionlimit,
    "locale.getencoding": lambda: "utf-8" if sys.flags.utf8_mode else locale.getencoding().lower(),
    "_csv.reader": lambda: (csv.field_size_limit(), csv.list_dialects()),
    "_socket.gethostname": platform.node,
}
_OBSERVERS: dict[str, Callable[[str], Any]] = {
    "variable": os.environ.get,
    "environment": lambda _: sorted(os.environ.items()),
    "file": _file,
    "installed file": _installed_file,
    "written": lambda _: None,
    "exists": _exists,
    "access": lambda path: [os.access(path, how) for how in (os.F_OK, os.R_OK, os.W_OK, os.X_OK)],
    "stat": lambda path: [
        (found.st_mode, found.st_size, found.st_mtime_ns) for found in (os.stat(path), os.lstat(path))
    ],
    "folder": os.listdir,
    "entries": _entries,
    "link": os.readlink,
    "level": _level,
    "hash seed": lambda _: hash("compilefarm"),
    "cwd": lambda _: os.getcwd(),
    "argv": lambda _: list.copy(sys.argv),
    "module": _module,
    "query": lambda name: QUERIES[name](),
}


def observe(kind: str, subject: str = "") -> str:
    """The digest of a guard, as it is now."""
    try:
        found = _OBSERVERS[kind](subject)
    except (OSError, ValueError) as error:
        return type(error).__name__
    return UNREADABLE if found is UNREADABLE else digest(repr(found))


def random_states() -> dict[str, Any]:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return {
        "random": random.getstate(),
        "numpy.random": [np.asarray(part).tobytes() for part in numpy_state.values()],
    }
