"""State in installed code: what a worker's traces have read of it, and whether this process holds the same.

A worker starts with its libraries as they were imported. The caller's may have been configured or patched since.
"""

import marshal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import _libraries as libraries
from .._digest import digest
from .._fingerprint import packages, recipes
from . import sketches, sources
from .outlines import Outliner
from .sketches import Sketch, Sketcher

Holder = tuple[str, str]  # A module, and the path of a class in it or "".
SOURCE = "<source>"  # For a module, the name under which its file is sketched. People edit installed files, too.
WHOLE = "*"  # For a class, the name under which all its members are sketched together.


class Page(NamedTuple):
    """What a worker read for the first time during one job. Libraries cache traces, so it counts for later jobs too."""

    sketches: dict[Holder, dict[str, Sketch]]
    modules: list[str]  # Those that the worker has imported since its last page.

    def encode(self) -> bytes:
        return marshal.dumps(tuple(self), 4)

    @staticmethod
    def decode(data: bytes) -> "Page":
        return Page(*marshal.loads(data))


def label(holder: Holder, name: str) -> str:
    return ".".join(part for part in (*holder, name) if part and part not in (WHOLE, SOURCE))


def _find(holder: Holder) -> tuple[Any, Any]:
    found: Any = sys.modules.get(holder[0])
    members: Any = packages.namespace(found) if isinstance(found, types.ModuleType) else None
    for name in holder[1].split(".") if holder[1] else ():
        found = members and members.get(name)
        members = vars(found) if isinstance(found, type) else None
    return found, members


def namespace(holder: Holder) -> Any:
    return _find(holder)[1]


def _members_of_class(holder: Holder, members: Any) -> list[str]:
    """A subclass of a `Protocol` copies the `__init__` that it inherits, when it is first instantiated."""
    bases = getattr(_find(holder)[0], "__mro__", ())[1:] if "_is_protocol" in members else ()
    inits = (vars(base)["__init__"] for base in bases if "__init__" in vars(base))
    inherited = next((init for init in inits if getattr(init, "__module__", None) != "typing"), None)
    return [name for name, member in list(members.items()) if name != "__init__" or member is not inherited]


class View:
    """This process's sketches, each made when it is first wanted. It shares another's outlines if they still hold."""

    def __init__(self, other: "View | None" = None) -> None:
        other = other if other and other.sketcher.outliner.is_current() else None
        self.sketcher: Sketcher = Sketcher(other.sketcher.outliner if other else Outliner())
        self._outlined: dict[Holder, dict[str, Sketch]] = other._outlined if other else {}
        self._sketched: dict[Holder, dict[str, Sketch]] = {}
        self._copies: dict[Holder, dict[str, Any]] = {}
        self.variables: dict[int, tuple[Holder, str]] = {}  # Those that hold a dict, a list or a set, by its id.

    def of(self, holder: Holder, names: Iterable[str]) -> dict[str, Sketch] | None:
        """At least these names. None if the holder is not imported."""
        if (members := self._copies.get(holder) or namespace(holder)) is None:
            return None
        package, sketcher = holder[0].partition(".")[0], self.sketcher
        is_core, ignored = libraries.is_core(package), libraries.bookkeeping(package)
        holders = self._outlined if is_core else self._sketched
        if holder not in holders:
            holders[holder] = {}
            if holder[1] or not is_core:
                (sketcher.outliner.watched.append if is_core else sketcher.watch)(recipes.real_dict(members))
        made = holders[holder]
        if new := [name for name in names if name not in made]:
            wanted = _members_of_class(holder, members) if holder[1] else new
            wanted = [name for name in wanted if name not in ignored and name in members]
            if is_core:
                sketcher.outliner.members(recipes.real_dict(members), [name for name in new if name not in members])
                found = sketcher.outliner.members(recipes.real_dict(members), wanted)
            else:
                found = {name: sketcher.member(name, members[name], package) for name in wanted}
                if SOURCE in new:
                    found[SOURCE] = sources.of(members)
                self.variables |= {id(members[n]): (holder, n) for n in wanted if type(members[n]) in (dict, list, set)}
            made |= {WHOLE: sketches.strict(found)} if holder[1] else dict.fromkeys(new) | found
            sketcher.outliner.remember()
        return made

    def freeze(self, reached: frozenset[str]) -> None:
        """Keep what these packages hold now. Sketching all of JAX would take too long, so its namespaces are copied."""
        only_copied = packages.requirements("jax")
        waiting = [(name, "") for name in list(sys.modules) if name.partition(".")[0] in reached]
        for holder in waiting:
            members = None if libraries.is_machinery(holder[0]) else namespace(holder)
            if members is not None:
                self._copies[holder] = members = dict(members)
                if not libraries.is_core(top := holder[0].partition(".")[0]) and top not in only_copied:
                    self.of(holder, [WHOLE] if holder[1] else list(members))
                for name, value in members.items():
                    inner = holder[0], f"{holder[1]}.{name}".lstrip(".")
                    if issubclass(type(value), type) and (vars(value).get("__module__"), value.__qualname__) == inner:
                        waiting.append(inner)


class Difference(NamedTuple):
    holder: Holder
    name: str
    # If any, it matters only to a job that reaches all the objects of one of these keys, or whose worker had them.
    keys: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"`{label(self.holder, self.name)}`"

    @property
    def dependency(self) -> str:
        return ":".join(["state", *self.holder, self.name])


class Comparer:
    """Compares pages with one view, each page once."""

    def __init__(self, other: "Comparer | None" = None) -> None:
        self._lock: threading.Lock = other._lock if other else threading.Lock()
        with self._lock:
            self.view: View = View(other.view if other else None)
        self.checked = 0.0
        self._decoded: dict[str, Page] = other._decoded if other else {}
        self._pages: dict[str, list[Difference]] = {}
        self._absent: list[str] = []
        self._outcomes: dict[tuple[str, ...], tuple[list[Difference], set[str]]] = {}

    def is_current(self) -> bool:
        return not any(map(sys.modules.get, self._absent)) and self.view.sketcher.is_current()

    def difference(
        self, pages: Sequence[str], read: Callable[[str], bytes | None], objects: list[Any]
    ) -> Difference | None:
        """Raises `LookupError` if a page is lost."""
        with self._lock:
            differences, modules = self._compare_all(tuple(pages), read)
        reached = set(map(id, objects))
        # The worker's copy of such an object was not the one that the library read.
        for shared in reached & self.view.variables.keys():
            return Difference(*self.view.variables[shared])

        def is_known(value: Any) -> bool:
            name = packages.installed_name(value) if callable(value) else None
            return name[0] in modules if name else id(value) in reached

        keys = self.view.sketcher.keys
        return next((d for d in differences if not d.keys or any(all(map(is_known, keys[k])) for k in d.keys)), None)

    def _compare_all(
        self, pages: tuple[str, ...], read: Callable[[str], bytes | None]
    ) -> tuple[list[Difference], set[str]]:
        if pages not in self._outcomes:
            differences: list[Difference] = []
            for name in pages:
                if name not in self._pages:
                    self._pages[name] = self._compare(self._page(name, read))
                page, new = self._decoded[name], self._pages[name]
                # A later page replaces what an earlier one says of a name.
                differences = [d for d in differences if d.name not in page.sketches.get(d.holder, ())] + new
            modules = {module for name in pages for module in self._decoded[name].modules} if differences else set()
            self._outcomes[pages] = differences, modules
        return self._outcomes[pages]

    def _page(self, name: str, read: Callable[[str], bytes | None]) -> Page:
        if name not in self._decoded:
            if (data := read(name)) is None:
                raise LookupError(name)
            self._decoded[name] = Page.decode(data)
        return self._decoded[name]

    def _compare(self, page: Page) -> list[Difference]:
        differences = []
        for holder, recorded in page.sketches.items():
            found = self.view.of(holder, recorded)
            if found is None:  # It will be imported afresh, as it was in the worker.
                self._absent += [holder[0]] * (holder[0] not in sys.modules)
            elif not recorded.items() <= found.items():
                for name, theirs in recorded.items():
                    keys: list[str] = []
                    if not _agrees(holder, name, theirs, found.get(name), keys):
                        differences.append(Difference(holder, name))
                    elif keys:
                        differences.append(Difference(holder, name, tuple(keys)))
        return differences

    def digest_of(self, dependency: str) -> str:
        _, module, path, name = dependency.split(":", 3)
        with self._lock:
            return digest(repr(sketches.ordered((self.view.of((module, path), [name]) or {}).get(name))))


def _agrees(holder: Holder, name: str, theirs: Sketch, ours: Sketch, keys: list[str]) -> bool:
    if theirs is None or ours is None:
        # Importing a submodule adds a name, and so does a lazy attribute. JAX fills some variables in as it goes.
        is_added = str(theirs or ours).startswith("module ") or "__getattr__" in (namespace(holder) or ())
        if (is_added and not holder[1]) or (libraries.is_core(holder[0]) and ":" not in str(ours)):
            return True
    return sketches.agrees(theirs, ours, lambda key: bool(keys.append(key)))  # type: ignore[func-returns-value]


_BURST = 0.1  # Seconds.
_last: dict[bool, Comparer] = {}


def frozen_comparer(reached: frozenset[str]) -> Comparer:
    frozen = Comparer()
    frozen.view.freeze(reached)
    return frozen


def comparer(for_jaxs_own: bool = False) -> Comparer:
    """One that knows this process as it is now. Nearly always nothing has changed, and the last one serves.

    Eager operations have one to themselves, which has seen no library. A look at all of JAX's own code takes as long as
    the rest of such a hit, so those that come in quick succession look only at the rules, which users can register.
    """
    last = _last.get(for_jaxs_own)
    if (
        last
        and for_jaxs_own
        and time.monotonic() < last.checked + _BURST
        and last.view.sketcher.outliner.rules.are_current()
    ):
        return last
    if last is None or not last.is_current():
        newest = max(list(_last.values()), key=lambda each: each.checked, default=None)
        last = _last[for_jaxs_own] = Comparer(newest)
    last.checked = time.monotonic()
    return last
