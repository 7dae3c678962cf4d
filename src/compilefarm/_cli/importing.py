"""Finds `file.py:name` or `package.module:name`, as the user's own program would."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._errors import UsageError, summary
from . import shapes


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that says where."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        from .._fingerprint.packages import is_users_file

        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise UsageError(f"{doing} raised {summary(error)}{where}") from error


def find(address: str, folder: str, default: str = "") -> Any:
    where, colon, name = address.strip().rpartition(":")
    if not colon or name.endswith(".py"):
        where, name = address, default
    where = where.strip()
    is_file = where.endswith(".py") or os.sep in where
    found: Any = (
        _import_file(os.path.join(folder, where), where) if is_file else _import_module(shapes.canonical(where), folder)
    )
    for attribute in shapes.canonical(name).split("."):
        with users_code(f"looking up {name}"):
            if not hasattr(found, attribute):
                remedy = shapes.suggestion(attribute, dir(found), f"Define it, or name another as {where}:name.")
                if name == default:
                    remedy = (
                        f"For a program, use `compilefarm run {where}` or `compilefarm explain --run {where}`. "
                        f"Or define {default} = {{name: (function, spec)}}, or name another as {where}:name."
                    )
                raise UsageError(f"{where} has no {attribute[:60]!r}. {remedy}")
            found = getattr(found, attribute)
    return found


def _search_first(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)


def _import_module(name: str, folder: str) -> ModuleType:
    _search_first(folder)
    top, file = name.partition(".")[0], os.path.join(folder, name.partition(".")[0] + ".py")
    if top in sys.modules and os.path.exists(file) and not _is_from(sys.modules[top], file):
        raise UsageError(f"{file} has the name of a module that is already imported. Build it by itself, or rename it.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name[:60]!r} is not a module. Give file.py, package.module or manifest.toml.")
    with users_code(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    near = [entry.removesuffix(".py") for entry in os.listdir(folder) if entry.removesuffix(".py") != top]
    raise UsageError(f"there is no module {name!r} in {folder}. {shapes.suggestion(top, near, 'Check the name.')}")


def _is_from(module: ModuleType, path: str) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path)


def _import_file(path: str, shown: str) -> ModuleType:
    folder, file = os.path.split(os.path.abspath(path))
    if not os.path.isfile(path) or not file.endswith(".py"):
        near = [entry for entry in os.listdir(folder) if entry.endswith(".py")] if os.path.isdir(folder) else []
        raise UsageError(f"{shown}: there is no such Python file. {shapes.suggestion(file, near, 'Check the path.')}")
    root, parts = folder, [file.removesuffix(".py")]
    while os.path.isfile(os.path.join(root, "__init__.py")):
        root, package = os.path.split(root)
        parts.insert(0, package)
    if len(parts) > 1 and all(part.isidentifier() for part in parts):
        sys.path.append(folder)
        return _import_module(".".join(parts), root)
    _search_first(folder)
    name = parts[-1].replace(".", "_")
    while name in sys.modules:
        if _is_from(sys.modules[name], path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, os.path.abspath(path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with users_code(f"importing {shown}"):
        spec.loader.exec_module(module)
    return module
