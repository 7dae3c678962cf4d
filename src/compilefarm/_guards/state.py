"""State in installed code as this process holds it, and whether a worker's guards on it hold here.

A worker starts with its libraries as they were imported. The caller's may have been configured or patched since.
"""

import abc
import copyreg
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _libraries as libraries
from .._digest import digest
from .._fingerprint import packages, recipes
from . import registrations, sources
from .copies import can_change
from .guard import Evidence, Guard, Page
from .outlines import CONSTANTS, Outliner
from .state_graph import Reading, StateGraph

# A class's members have two guards between them. Its code counts only if some of it runs.
DATA, CODE = "<data>", "<code>"
ABSENT = Reading("")
_LAZY = Reading("lazy")  # A `lazy import` that nothing has used. It will give what it gave the other process.


def _find(module: str, path: str) -> tuple[Any, Any]:
    found: Any = sys.modules.get(module)
    members: Any = packages.namespace(found) if isinstance(found, types.ModuleType) else None
    for name in path.split(".") if path else ():
        found = members and members.get(name)
        members = recipes.real_dict(vars(found)) if isinstance(found, type) else None
    return found, members


def namespace(module: str, path: str = "") -> Any:
    return _find(module, path)[1]


def _quick_reading(kind: str, subject: str) -> str | None:
    """For the kinds that cost less to read again than to watch. None if its module has not been imported."""
    module, path, name = subject.split(":")
    found, members = _find(module, path)
    if module not in sys.modules:
        return None
    if kind == "class":
        return registrations.of(found)
    return digest(repr(members[name]) if type(members[name]) in CONSTANTS else "an object") if name in members else ""


def _members_of_class(cls: Any, members: Any, part: str) -> dict[str, Any]:
    """A subclass of a `Protocol` copies the `__init__` that it inherits, when it is first instantiated."""
    bases = getattr(cls, "__mro__", ())[1:] if "_is_protocol" in members else ()
    inits = (vars(base)["__init__"] for base in bases if "__init__" in vars(base))
    inherited = next((init for init in inits if getattr(init, "__module__", None) != "typing"), None)
    return {
        name: member
        for name, member in sorted(members.items())
        if (name != "__init__" or member is not inherited) and hasattr(type(member), "__get__") == (part == CODE)
    }


class View:
    """This process's readings, each made when it is first wanted. It shares those of another that still hold."""

    def __init__(self, other: "View | None" = None) -> None:
        other = other if other and other.outliner.is_current() else None
        self.outliner: Outliner = other.outliner if other else Outliner()
        self.graphs: dict[str, StateGraph] = {p: g for p, g in other.graphs.items() if g.is_current()} if other else {}
        self._readings: dict[str, dict[tuple[str, str], Reading]] = {
            package: readings
            for package, readings in (other._readings.items() if other else ())
            if package in self.graphs or libraries.is_core(package)
        }
        self._copies: dict[tuple[str, str], dict[str, Any]] = {}
        self._quick: dict[tuple[str, str], str | None] = {}

    def forget_libraries(self) -> None:
        self.graphs, self._readings = (
            {},
            {name: each for name, each in self._readings.items() if libraries.is_core(name)},
        )

    def is_current(self, with_outlines: bool = True) -> bool:
        is_same = all(graph.is_current() for graph in self.graphs.values())
        is_same = is_same and all(_quick_reading(*subject) == text for subject, text in self._quick.items())
        return is_same and (not with_outlines or self.outliner.is_current())

    def read(self, kind: str, subject: str) -> Reading | None:
        """None if its module has not been imported."""
        if kind == "source":
            return Reading(sources.of(subject))
        if kind == "imported":
            return Reading(str(subject in sys.modules))
        if kind in ("class", "constant"):
            text = self._quick[kind, subject] = _quick_reading(kind, subject)
            return None if text is None else Reading(text)
        module, path, name = subject.split(":")
        package = module.partition(".")[0]
        readings = self._readings.setdefault(package, {})
        if (kind, subject) not in readings:
            owner, members = _find(module, path)
            if (members := self._copies.get((module, path)) or members) is None:
                return None
            if type(members.get(name)).__name__ == "lazy_import":
                return _LAZY
            if libraries.is_core(package):
                readings[kind, subject] = self._outline(package, members, owner if path else None, name)
            else:
                readings[kind, subject] = self._fingerprint(kind, module, members, owner if path else None, name)
        return readings[kind, subject]

    def _outline(self, package: str, members: Any, cls: type | None, name: str) -> Reading:
        ignored, outliner = libraries.bookkeeping(package), self.outliner
        if cls:
            outliner.watch(members)
            names = [each for each in _members_of_class(cls, members, name) if each not in ignored]
            found = {each: text for each in names if (text := outliner.member(package, members, each))}
            return Reading(digest(repr(found)))
        if name in ignored:
            return ABSENT
        return Reading(outliner.member(package, members, name), outliner.rules_in(members, name) or {})

    def _fingerprint(self, kind: str, module: str, members: Any, cls: type | None, name: str) -> Reading:
        package = module.partition(".")[0]
        graph = self.graphs.get(package) or self.graphs.setdefault(package, StateGraph(package, self.outliner))
        graph.watch_namespace(members)
        if cls:

            def counts(part: Any) -> bool:
                return not (libraries.is_native_enum(cls) and libraries.is_made_by_pybind(part))

            held = graph.members(pair for pair in _members_of_class(cls, members, name).items() if counts(pair[1]))
            if name == DATA and not libraries.is_reviewed(package):
                for holder in cls, copyreg.dispatch_table:
                    graph.watch_namespace(holder)
                registered = recipes.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else ()
                held["<registered>"] = sorted(each.__qualname__ for each in registered)
                held["<bases and reducer>"] = tuple(filter(counts, cls.__bases__)), copyreg.dispatch_table.get(cls)
            reading = graph.read(held, namespace(module))
        elif name not in members or name in libraries.bookkeeping(package):
            reading = ABSENT
        elif isinstance(members[name], types.ModuleType):
            home, classes = (
                packages.installed_home(packages.namespace(members[name])),
                packages.users_class_of(members[name]),
            )
            reading = Reading(" ".join(["module", str(home), *map(recipes.type_name, classes)]))
        else:
            reading = graph.read(graph.member(name, members[name], kind == "memo table"), members)
        return reading

    def holder_of(self, value: Any, at_any_depth: bool) -> str | None:
        """The variable that holds this very object, among those that have been read."""
        for graph in self.graphs.values():
            if graph.has_met(value) and can_change(value):
                for kind, subject in self._readings[graph.package]:
                    module, path, name = subject.split(":")
                    held = (namespace(module, path) or {}) if path else (namespace(module) or {}).get(name)
                    if kind == "state" and (held is value or (at_any_depth and graph.reaches(held, value))):
                        return subject
        return None

    def freeze(self, reached: frozenset[str]) -> None:
        """Keep what these packages hold now. Reading all of JAX would take too long, so its namespaces are copied."""
        only_copied = packages.requirements("jax")
        waiting = [(name, "") for name in list(sys.modules) if name.partition(".")[0] in reached]
        for module, path in waiting:
            members = None if libraries.is_machinery(module) else namespace(module, path)
            if members is not None:
                self._copies[module, path] = members = dict(members)
                if not libraries.is_core(module) and module.partition(".")[0] not in only_copied:
                    for name in (DATA, CODE) if path else members:
                        self.read("state", f"{module}:{path}:{name}")
                        if libraries.is_named_as_a_cache(name):
                            self.read("memo table", f"{module}:{path}:{name}")
                for name, value in members.items():
                    inner = module, f"{path}.{name}".lstrip(".")
                    if issubclass(type(value), type) and (vars(value).get("__module__"), value.__qualname__) == inner:
                        waiting.append(inner)


def difference(kind: str, subject: str, recorded: str, found: Reading) -> list[list[Any]] | None:
    """None if a guard holds. If it fails only by entries that a table has only here, their keys. Otherwise []."""
    theirs = Reading.parse(recorded)
    if _LAZY in (theirs, found):
        return None
    if theirs.digest != found.digest:
        return None if kind == "state" and _may_come_later(subject, theirs.digest, found.digest) else []
    if any(found.entries.get(label, text) != text for label, text in theirs.entries.items()):
        return []
    return [key for label, keys in found.keys.items() if label not in theirs.entries for key in keys] or None


def _may_come_later(subject: str, theirs: str, ours: str) -> bool:
    """Importing a submodule adds a name, and so does a lazy attribute. JAX fills some variables in as it goes."""
    module, _, rest = subject.partition(":")
    if (theirs and ours) or not rest.startswith(":"):
        return False
    is_added = (theirs or ours).startswith("module ") or "__getattr__" in (namespace(module) or ())
    return is_added or (libraries.is_core(module) and ":" not in ours)


def patchers(guard: Guard) -> list[str]:
    """The installed modules of other packages whose functions are among what a guard on state covers."""
    if guard.kind != "state":
        return []
    module, path, name = guard.subject.split(":")
    members = namespace(module, path) or {}
    values = list(members.values()) if path else [members.get(name)]
    held = [value.fget if type(value) is property else getattr(value, "__func__", value) for value in values]
    homes = [packages.installed_home(each.__globals__) for each in held if type(each) is types.FunctionType]
    return [
        home
        for home in homes
        if home and home.partition(".")[0] not in (module.partition(".")[0], *sys.stdlib_module_names)
    ]


class _Broken(NamedTuple):
    guard: Guard
    keys: list[list[Any]]  # If any, it matters only to a job that has all the objects of one of them in hand.


class Comparer:
    """Compares pages with one view, each page once."""

    def __init__(self, other: "Comparer | None" = None) -> None:
        self._lock: threading.Lock = other._lock if other else threading.Lock()
        with self._lock:
            self.view: View = View(other.view if other else None)
        self._pages: dict[str, Page] = other._pages if other else {}
        self._by_page: dict[str, list[_Broken]] = {}
        self._by_pages: dict[tuple[str, ...], tuple[list[_Broken], set[str]]] = {}
        self._unimported: set[str] = set()

    def is_current(self) -> bool:
        with self._lock:
            return not any(map(sys.modules.get, self._unimported)) and self.view.is_current()

    def find(self, kind: str, subject: str) -> str:
        with self._lock:
            return digest(str(self.view.read(kind, subject)))

    def broken(self, evidence: Evidence, read: Callable[[str], bytes | None], objects: list[Any]) -> Guard | None:
        """Raises `LookupError` if a page is lost."""
        with self._lock:
            broken, modules = self._compare_all(tuple(evidence.pages), read)
            # The worker's copy of such an object was not the one that the library read.
            shared = [self.view.holder_of(value, False) for value in objects if type(value) in (dict, list, set)]
            shared += [self.view.holder_of(objects[place], True) for place in evidence.written if place is not None]
            subject = next(filter(None, shared), None)
        if subject:
            return Guard("state", subject, self.find("state", subject))
        reached = set(map(id, objects))

        def is_in_hand(value: Any) -> bool:
            name = packages.installed_name(value) if callable(value) else None
            return name[0] in modules if name else id(value) in reached

        found = (guard for guard, keys in broken if not keys or any(all(map(is_in_hand, key)) for key in keys))
        return next(found, None)

    def _compare_all(
        self, pages: tuple[str, ...], read: Callable[[str], bytes | None]
    ) -> tuple[list[_Broken], set[str]]:
        if pages not in self._by_pages:
            broken: list[_Broken] = []
            for name in pages:
                if name not in self._pages:
                    if (data := read(name)) is None:
                        raise LookupError(name)
                    self._pages[name] = Page.decode(data)
                if name not in self._by_page:
                    self._by_page[name] = self._compare(self._pages[name])
                # A later page replaces what an earlier one says of a subject.
                replaced = {guard[:2] for guard in self._pages[name].guards} if broken else ()
                broken = [each for each in broken if each.guard[:2] not in replaced] + self._by_page[name]
            modules = {module for name in pages for module in self._pages[name].modules} if broken else set()
            self._by_pages[pages] = broken, modules
        return self._by_pages[pages]

    def _compare(self, page: Page) -> list[_Broken]:
        broken = []
        for kind, subject, recorded in page.guards:
            found = self.view.read(kind, subject)
            if (found is None or kind == "imported") and (module := subject.partition(":")[0]) not in sys.modules:
                self._unimported.add(module)  # It will be imported afresh, as it was in the worker.
            if found and str(found) != recorded and (keys := difference(kind, subject, recorded, found)) is not None:
                broken.append(_Broken(Guard(kind, subject, digest(str(found))), keys))
        return broken


_last: dict[bool, Comparer] = {}


def comparer(for_jaxs_own: bool = False) -> Comparer:
    """One that knows this process as it is now. Nearly always nothing has changed, and the last one serves.

    Eager operations have one to themselves, so that they do not pay for a look at the libraries.
    """
    last = _last.get(for_jaxs_own)
    if last is None or not last.is_current():
        other = _last.get(not for_jaxs_own)
        last = _last[for_jaxs_own] = Comparer(last or other)
        if for_jaxs_own:
            last.view.forget_libraries()
    return last
