"""Tells installed code from the user's, and names installed code by what was installed."""

import functools
import importlib.util
import operator
import os
import re
import sys
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any

from .._digest import digest
from .._format import PRESENT_NAMES, STORED_NAMES
from .._format import Name as Name
from .._reasons import Code, Fallback

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_FOLDERS = ("site-packages", "dist-packages")
_PYTHON = "python"  # The identity of the standard library. Python's version is part of the target.
_MAIN = ("__main__", "__mp_main__")

# Installed things stay installed, and stay alive anyway, so a yes is remembered.
_installed_modules: dict[str, Any] = {}
_installed_names: dict[int, tuple[Any, Name]] = {}
_holders: dict[tuple[int, bool], Name] = {}


def namespace(module: ModuleType) -> dict[str, Any]:
    """`vars(module)`, without waking a lazy module."""
    try:
        found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:  # A cffi library only claims to be a module.
        return {}
    return found


def locate(top: str) -> str | None:
    """A top-level module's file or folder, imported or not. Empty if it has none; None if there is no such module."""
    module = sys.modules.get(top)
    if isinstance(module, ModuleType):
        file, folders = namespace(module).get("__file__"), namespace(module).get("__path__")
    else:
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            return None
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    if isinstance(file, str):
        return os.path.dirname(file) if os.path.basename(file).startswith("__init__.") else file
    return str(next(iter(folders or ()), ""))


def is_installed(module: str) -> bool:
    """Whether a module belongs to Python or to a distribution. An editable install counts as the user's code."""
    top = module.partition(".")[0]
    imported = sys.modules.get(top)
    if imported is not None and _installed_modules.get(top) is imported:
        return True
    place = None if not top or top in _MAIN else locate(top)
    if place is None or _owners(top, place) is None:
        return False
    _installed_modules[top] = imported
    return True


def identity(top: str) -> str:
    """A digest of an installed package and of everything it requires."""
    place = locate(top) or ""
    owners = _owners(top, place)
    if not owners:
        return _digest_of_files(place) if _is_loose(top, place) else _PYTHON
    return _digest_of_distributions(owners)


def describe(top: str) -> str:
    """A package's identity, with its version for people to read."""
    if not is_installed(top):
        return "not installed"
    versions = [os.path.basename(info).removesuffix(".dist-info") for info in _owners(top, locate(top) or "") or ()]
    try:
        return " ".join([*(version.partition("-")[2] for version in versions), f"(build {identity(top)[:8]})"])
    except Fallback:
        return "built on an editable install"


def requirements(top: str) -> frozenset[str]:
    """The normalised names of the distributions that an installed package comes from or requires."""
    return _names_in_closure(_owners(top, locate(top) or "") or ())


@functools.cache
def _owners(top: str, place: str) -> tuple[str, ...] | None:
    """The dist-info folders that list this package: none for Python's own or a loose one, and None for user code."""
    if top == "compilefarm":  # Its part in a key is the format's version, so that an upgrade keeps the cache.
        return ()
    if not place:
        return () if top in sys.stdlib_module_names else None
    folder, entry = os.path.split(place)
    infos = _distributions(folder)
    likely = infos.get(_normalise(top))
    if likely and _lists(likely, entry) and os.path.exists(os.path.join(place, "__init__.py")):
        return (likely,)
    owners = tuple(info for info in infos.values() if _lists(info, entry))
    return owners if owners or _is_loose(top, place) or place.startswith(_STANDARD_LIBRARY) else None


def _is_loose(top: str, place: str) -> bool:
    return top != "compilefarm" and os.path.basename(os.path.dirname(place)) in _SITE_FOLDERS


def _normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@functools.cache
def _distributions(folder: str) -> dict[str, str]:
    try:
        names = sorted(name for name in os.listdir(folder or ".") if name.endswith(".dist-info"))
    except OSError:
        names = []
    return {_normalise(name.partition("-")[0]): os.path.join(folder, name) for name in names}


def _read(info: str, name: str) -> bytes:
    try:
        with open(os.path.join(info, name), "rb") as file:
            return file.read()
    except OSError:
        return b""


@functools.cache
def _entries(info: str) -> frozenset[bytes]:
    return frozenset(re.findall(rb"\n([^/,\n]+)", b"\n" + _read(info, "RECORD")))


def _lists(info: str, entry: str) -> bool:
    return os.fsencode(entry) in _entries(info)


@functools.cache
def _required_by(info: str) -> list[str]:
    header = _read(info, "METADATA").partition(b"\n\n")[0].decode(errors="replace")
    lines = re.findall(r"^Requires-Dist: *([\w.-]+)(.*)", header, re.MULTILINE)
    names = [_normalise(name) for name, conditions in lines if "extra ==" not in conditions]
    folders = [_distributions(os.path.abspath(folder)) for folder in (os.path.dirname(info), *sys.path)]
    found = (next((infos[name] for infos in folders if name in infos), None) for name in names)
    return [info for info in found if info]


def _closure(owners: tuple[str, ...]) -> set[str]:
    found, waiting = set(owners), list(owners)
    while waiting:
        new = set(_required_by(waiting.pop())) - found
        found |= new
        waiting += new
    return found


@functools.cache
def _names_in_closure(owners: tuple[str, ...]) -> frozenset[str]:
    return frozenset(_normalise(os.path.basename(info).partition("-")[0]) for info in _closure(owners))


@functools.cache
def _digest_of_distributions(owners: tuple[str, ...]) -> str:
    return digest(" ".join(sorted(map(_digest_of_record, _closure(owners)))))


@functools.cache
def _digest_of_record(info: str) -> str:
    name = os.path.basename(info).removesuffix(".dist-info")
    if b'"editable":true' in _read(info, "direct_url.json").replace(b" ", b"") and not name.startswith("compilefarm-"):
        raise Fallback(Code.EDITABLE, name)
    # Rows for scripts, bytecode and the installer's own notes differ from one install to the next.
    rows = _read(info, "RECORD").splitlines()
    kept = sorted(row for row in rows if not (row.startswith(b"..") or b".pyc," in row or b".dist-info/" in row))
    return digest(b"\n".join([name.encode(), *kept]))


@functools.cache
def _digest_of_files(place: str) -> str:
    """For a package that no RECORD lists, as a system's package manager may install them."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(place) for name in names] or [place]
    stats = [(path.removeprefix(place), os.stat(path)) for path in sorted(paths) if path.endswith((".py", ".so"))]
    return digest(repr([(path, stat.st_size, stat.st_mtime) for path, stat in stats]))


def module_of(globals_: dict[str, Any]) -> str | None:
    """The imported module whose namespace this is, if any."""
    name = globals_.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name if isinstance(module, ModuleType) and namespace(module) is globals_ else None


def installed_home(globals_: dict[str, Any]) -> str | None:
    name = module_of(globals_)
    return name if name and is_installed(name) else None


def is_users_function(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    name = module_of(value.__globals__)
    return name is not None and not is_installed(name)


def lookup(module: str, path: str) -> Any:
    """Stored pickles name this function."""
    module, path = PRESENT_NAMES.get((module, path), (module, path))
    found = importlib.import_module(module)
    # JAX still uses some classes whose public names it has deprecated. The user has no part in that, so no warning.
    deprecated = getattr(found, "__dict__", {}).get("_deprecations") if module.startswith("jax.") else None
    if deprecated and deprecated.get(path, (None, None))[1] is not None:
        return deprecated[path][1]
    return functools.reduce(getattr, path.split("."), found)


def installed_name(value: Any) -> Name | None:
    """Where an installed function or class can be imported from. A wrapper that only wears such a name has none."""
    if known := _installed_names.get(id(value)):
        return known[1]
    try:
        module, path = value.__module__, getattr(value, "__qualname__", None) or value.__name__
        if module in sys.modules and is_installed(module) and lookup(module, path) is value:
            if any(map(is_users_function, layers(value))):
                return None
            _installed_names[id(value)] = value, STORED_NAMES.get((module, path), (module, path))
            return _installed_names[id(value)][1]
    except Exception:
        pass
    return None


def layers(value: Any) -> list[Any]:
    """A callable and all that it wraps, outermost first."""
    found = [value]
    while len(found) < 20 and not isinstance(value, type) and (value := getattr(value, "__wrapped__", None)):
        found.append(value)
    return found


def variable_holding(value: Any, anywhere: bool) -> Name | None:
    """The global of installed code that holds this object: in its class's module or, if asked, in any."""
    if (known := _holders.get((id(value), anywhere))) and getattr(sys.modules.get(known[0]), known[1], None) is value:
        return known
    own = type(value).__module__
    # Modules are listed in the order they finished importing, so the one that made the object comes first.
    for name in [own, *sys.modules.copy()] if anywhere else [own]:
        module = sys.modules.get(name)
        if isinstance(module, ModuleType):
            variables = namespace(module)
            if any(map(operator.is_, list(variables.values()), repeat(value))) and is_installed(name):
                found = name, next(key for key, held in variables.copy().items() if held is value)
                _holders[id(value), anywhere] = found
                return found
    return None


def users_modules() -> frozenset[str]:
    installed = functools.cache(is_installed)
    return frozenset(
        name for name, module in sys.modules.copy().items() if module and not installed(name.partition(".")[0])
    )


def is_users_file(path: str) -> bool:
    """For messages. Keys go by the module, which also knows packages that are installed in unusual places."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    in_site = any(f"{os.sep}{folder}{os.sep}" in path for folder in _SITE_FOLDERS)
    is_launcher = path.endswith(os.path.join(os.sep, "bin", "compilefarm"))
    return bool(path) and not (
        in_site or is_launcher or path.startswith(("<frozen ", "<string>", _STANDARD_LIBRARY, ours))
    )
