"""Tells installed code from the user's, and names installed code by what was installed."""

import functools
import importlib
import operator
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any

from .._errors import log_ignored
from .._files import OUR_FOLDER, import_path, working_folder
from .._format import PRESENT_NAMES, STORED_NAMES
from .._format import Name as Name
from .._reasons import Fallback
from .._settings import settings
from .._unmocked import os
from . import distributions

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_FOLDERS = ("site-packages", "dist-packages")
_PYTHON = "python"  # The identity of the standard library. Python's version is part of the target.
_MAIN = ("__main__", "__mp_main__")

# Installed things stay installed, and stay alive anyway, so a yes is remembered.
_installed_modules: dict[str, tuple[Any, list[str]]] = {}  # Each with its places.
_installed_names: dict[int, tuple[Any, Name]] = {}
_holders: dict[tuple[int, bool], Name] = {}


def namespace(module: ModuleType) -> dict[str, Any]:
    """`vars(module)`, without waking a lazy module."""
    try:
        found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:  # A cffi library only claims to be a module.
        return {}
    return found


def find_spec(name: str) -> ModuleSpec | None:
    """Find a module as an import would, with this process's hooks, but without importing the packages above it."""
    parent, folders = name.rpartition(".")[0], None
    if parent:
        folders = _folders(parent)
        if not folders:
            return None
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    try:
        return next(filter(None, (finder.find_spec(name, folders) for finder in finders)), None)
    except KeyError:  # For a namespace package, Python asks for the parent module. Under its last name it does not.
        return PathFinder.find_spec(name.rpartition(".")[2], folders)
    except (ImportError, ValueError):
        return None


def _file_and_folders(name: str) -> tuple[Any, list[str]] | None:
    module = sys.modules.get(name)
    if isinstance(module, ModuleType):
        file, folders = namespace(module).get("__file__"), namespace(module).get("__path__")
    elif spec := find_spec(name):
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    else:
        return None
    return file, list(getattr(folders, "_path", folders) or ())


def _folders(name: str) -> list[str]:
    return (_file_and_folders(name) or (None, []))[1]


def _places(name: str) -> list[str]:
    """A module's file or folder, imported or not. A namespace package may have several, and a built-in has ""."""
    if (found := _file_and_folders(name)) is None:
        return []
    file, folders = found
    if isinstance(file, str) and len(folders) < 2:
        return [os.path.dirname(file) if os.path.basename(file).startswith("__init__.") else file]
    return folders or [""]


def root(module: str) -> str:
    """The outermost package above a module that is not a namespace, whose parts may come from anywhere."""
    name, *rest = module.split(".")
    while rest and not _is_known(name) and (found := _file_and_folders(name)) and found[1]:
        if found[0] and len(found[1]) == 1:
            break
        name += f".{rest.pop(0)}"
    return name


def _is_known(name: str) -> bool:
    imported = sys.modules.get(name)
    return imported is not None and _installed_modules.get(name, (None,))[0] is imported


def is_installed(module: str) -> bool:
    """Whether a module belongs to Python or to a distribution. An editable install counts as the user's code."""
    if _is_known(module.partition(".")[0]):
        return True
    name = root(module)
    places = [] if not name or name in _MAIN else _places(name)
    if not places or any(_owners(name, place) is None for place in places):
        return False
    if (found := _file_and_folders(name)) and len(places) == 1 and (found[0] or not found[1]):
        _installed_modules[name] = sys.modules.get(name), places
    return True


def is_installed_file(path: str) -> tuple[str, str] | None:
    """If an installed package has this file or folder: the package, and the path from where it is installed."""
    path = os.path.normpath(os.path.join(working_folder(), path))
    if _is_standard(path):
        return "sys", ""
    for folder in import_path():
        if path.startswith(folder + os.sep) and (infos := distributions.in_folder(folder).values()):
            entry = path.removeprefix(folder + os.sep)
            first = entry.partition(os.sep)[0].partition(".")[0]
            if any(distributions.has_record(info) and distributions.lists(info, entry) for info in infos):
                return (first, entry) if first.isidentifier() else None
    return None


def _owners_of(name: str) -> tuple[str, ...]:
    places = _installed_modules[name][1] if _is_known(name) else _places(name)
    return next(filter(None, (_owners(name, place) for place in places[:1])), ())


def identity(name: str) -> str:
    """A digest of an installed package and of everything it requires."""
    if owners := _owners_of(name):
        return distributions.digest_with_requirements(owners)
    place = [*_places(name), ""][0]
    return distributions.digest_of_files(place) if _is_loose(name, place) else _PYTHON


def describe(name: str) -> str:
    """A package's identity, with its version for people to read."""
    if not is_installed(name):
        return "not installed"
    versions = [distributions.title(info).partition("-")[2] for info in _owners_of(name)]
    try:
        return " ".join([*versions, f"(build {identity(name)[:8]})"])
    except Fallback:
        return "built on an editable install"


def requirements(name: str) -> frozenset[str]:
    """The normalised names of the distributions that an installed package comes from or requires."""
    return distributions.names_with_requirements(_owners_of(name))


def with_requirements(modules: Iterable[str]) -> frozenset[str]:
    """The packages of these installed modules, and the names of the distributions that they require."""
    roots = frozenset(map(root, modules))
    return roots.union(*map(requirements, roots))


def _owners(name: str, place: str) -> tuple[str, ...] | None:
    owners = _listed_owners(name, place)
    return () if owners is None and place and is_trusted(name) else owners


@functools.cache
def _listed_owners(name: str, place: str) -> tuple[str, ...] | None:
    """The distributions that list this package: none for Python's own or a loose one, and None for user code."""
    if name == "compilefarm":  # Its part in a key is the format's version, so that an upgrade keeps the cache.
        return ()
    if not place:
        return () if name in sys.stdlib_module_names else None
    folder = _site_of(name, place)
    entry, infos = place.removeprefix(os.path.join(folder, "")), distributions.in_folder(folder)
    likely = infos.get(distributions.normalise(name))
    if likely and distributions.lists(likely, entry) and os.path.exists(os.path.join(place, "__init__.py")):
        return (likely,)
    owners = tuple(info for info in infos.values() if distributions.lists(info, entry))
    return owners if owners or _is_loose(name, place) or _is_standard(place) else None


def _site_of(name: str, place: str) -> str:
    return functools.reduce(lambda path, _: os.path.dirname(path), name.split("."), place)


def _is_loose(name: str, place: str) -> bool:
    """Whether a package that no distribution lists counts as installed all the same, by its files."""
    is_in_site = os.path.basename(_site_of(name, place)) in _SITE_FOLDERS
    return name != "compilefarm" and (is_in_site or is_trusted(name))


def is_trusted(module: str) -> bool:
    """Whether the user vouches for its tracing."""
    return module.partition(".")[0] in settings().trust


def _is_standard(path: str) -> bool:
    """Outside a virtual environment, site-packages lies within the standard library's folder."""
    return path.startswith(_STANDARD_LIBRARY) and not path.removeprefix(_STANDARD_LIBRARY).startswith(_SITE_FOLDERS)


def users_class_of(module: ModuleType) -> tuple[type, ...]:
    """A module can be given a class, whose properties then hide its variables."""
    return () if type(module) is ModuleType or installed_name(type(module)) else (type(module),)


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
        if module in sys.stdlib_module_names and not _has(module, path):  # Asking for a deprecated name would warn.
            return None
        if module in sys.modules and "<" not in path and is_installed(module) and lookup(module, path) is value:
            if any(map(is_users_function, layers(value))):
                return None
            _installed_names[id(value)] = value, STORED_NAMES.get((module, path), (module, path))
            return _installed_names[id(value)][1]
    except AttributeError:
        return None
    except Exception:  # Asking a proxy for its name may raise anything.
        log_ignored("naming a callable")
    return None


def _has(module: str, path: str) -> bool:
    return module in sys.modules and path.partition(".")[0] in namespace(sys.modules[module])


def layers(value: Any) -> list[Any]:
    """A callable and all that it wraps, outermost first."""
    found = [value]
    while len(found) < 20 and not isinstance(value, type) and (value := getattr(value, "__wrapped__", None)):
        found.append(value)
    return found


def variable_holding(value: Any, anywhere: bool) -> Name | None:
    """The global of installed code that holds this object: in its own module or, if asked, in any."""
    if (known := _holders.get((id(value), anywhere))) and getattr(sys.modules.get(known[0]), known[1], None) is value:
        return known
    own = (value if isinstance(value, type) else type(value)).__module__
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
    return frozenset(name for name, module in sys.modules.copy().items() if module and not is_installed(name))


def _is_in_a_site(path: str) -> bool:
    return any(f"{os.sep}{folder}{os.sep}" in path for folder in _SITE_FOLDERS)


def is_plumbing(path: str) -> bool:
    """Whether a file is ours or the standard library's."""
    return path.startswith(("<frozen ", OUR_FOLDER)) or (path.startswith(_STANDARD_LIBRARY) and not _is_in_a_site(path))


def is_users_file(path: str) -> bool:
    """For messages. Keys go by the module, which also knows packages that are installed in unusual places."""
    is_launcher = path.endswith(os.path.join(os.sep, "bin", "compilefarm"))
    return bool(path) and not (_is_in_a_site(path) or is_launcher or is_plumbing(path) or path.startswith("<string>"))
