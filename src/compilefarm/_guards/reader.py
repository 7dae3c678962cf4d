"""Notes, in a worker, which installed state the code that runs can read."""

import contextlib
import importlib.util
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .. import _libraries as libraries
from .._digest import digest
from .._fingerprint import bytecode, packages, recipes
from .._fingerprint.bytecode import Import
from .._reasons import Code, Fallback
from . import installed, sketches
from .installed import SOURCE, WHOLE, Holder, Page, View
from .sketches import Sketch


class StateReader:
    """A library's variable is sketched when the first code that names it starts, and so before that can change it.

    JAX, NumPy and the standard library are in mid-trace then, and so are sketched when the trace is over.
    """

    def __init__(self) -> None:
        self.pages: dict[str, bytes] = {}  # Encoded, by name.
        self._view = View()
        self._recorded: defaultdict[Holder, dict[str, Sketch]] = defaultdict(dict)
        self._unpaged: defaultdict[Holder, dict[str, Sketch]] = defaultdict(dict)
        self._postponed: defaultdict[Holder, set[str]] = defaultdict(set)
        self._names: set[str] = set()  # All that any code has mentioned.
        self._new_names: set[str] = set()
        self._modules: dict[str, bool] = {}  # Those that code has had in hand, and whether `_names` were tried on each.
        self._classes: set[type] = set()
        self._imported: set[str] = set()

    def note_code(self, code: types.CodeType, home: str | None) -> None:
        """`home` is its module, or None for the user's code, whose variables the walk has covered."""
        words = {*code.co_names, *(word for word in code.co_consts if type(word) is str and word.isidentifier())}
        self._new_names |= words
        if home is None or libraries.is_machinery(home):
            return
        holder, outermost = (home, ""), code.co_qualname.partition(".")[0]
        members, package = installed.namespace(holder), home.partition(".")[0]
        self._want(holder, [outermost] if libraries.is_core(package) else [outermost, SOURCE])
        if isinstance(owner := members.get(outermost), type):
            self.note_class(owner)
        for use in bytecode.reach_of_body(code):
            if isinstance(use.root, Import):
                self._follow_import(members, use.root, use.attributes, words)
            elif use.root == "globals" and not libraries.is_core(package):
                self._want(holder, list(members))
            else:
                self._follow(home, (use.root, *use.attributes), words)

    def _follow_import(self, members: Any, statement: Import, attributes: tuple[str, ...], words: set[str]) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name("." * statement.level + statement.module, members.get("__package__"))
            top, *rest = name.split(".")
            if packages.is_installed(name) and name in sys.modules:
                self._follow(top, (*rest, *attributes), words)

    def _follow(self, module: str, path: tuple[str, ...], words: set[str]) -> None:
        """Down a chain of attributes, for as long as they are modules. One that ends it may give any of `words`."""
        members = installed.namespace((module, "")) or {}
        self._modules.setdefault(module, False)
        if not path:
            is_core = libraries.is_core(module)
            is_any = "getattr" in words and not is_core
            names = [name for name in members if name in words or (is_any and not name.startswith("__"))]
            self._want((module, ""), [name for name in names if not is_core or _is_a_function(members[name])])
            for name in names:
                if type(members[name]) is types.ModuleType and f"{module}.{name}" == members[name].__name__:
                    self._follow(members[name].__name__, (), words - {"getattr"})
            return
        self._want((module, ""), path[:1])
        value = members.get(path[0])
        if isinstance(value, types.ModuleType) and (inner := packages.installed_home(packages.namespace(value))):
            self._follow(inner, path[1:], words)

    def note_value(self, value: Any) -> None:
        """An installed object that the user's code holds."""
        if isinstance(value, types.ModuleType):  # It has escaped, so anything in it may be read.
            members = packages.namespace(value)
            if home := packages.installed_home(members):
                is_core = libraries.is_core(home)
                self._want((home, ""), [name for name, held in members.items() if not is_core or _is_a_function(held)])
        elif isinstance(value, type):
            self.note_class(value)
        elif name := packages.installed_name(value):
            self._want((name[0], ""), [name[1].partition(".")[0]])

    def note_class(self, cls: type) -> None:
        for base in cls.__mro__ if cls not in self._classes else ():
            if base not in self._classes and recipes.is_python_class(base) and (name := packages.installed_name(base)):
                self._want(name, [WHOLE])
            self._classes.add(base)

    def _want(self, holder: Holder, names: Iterable[str]) -> None:
        members = installed.namespace(holder)
        if members is None or libraries.is_machinery(holder[0]):
            return
        if libraries.is_core(holder[0]):
            self._postponed[holder].update(name for name in names if name in members or name == WHOLE)
            return
        if holder not in self._recorded:
            self._look_ahead(holder)
        new = [name for name in names if name not in self._recorded[holder]]
        self._record(holder, new)
        for value in [members[name] for name in new if name in members]:
            self.note_class(value if isinstance(value, type) else type(value))

    def _look_ahead(self, holder: Holder) -> None:
        """Sketch a module's data at once. By the time that some of it is named, it may be a stack in mid-use."""
        members = {} if holder[1] or libraries.is_core(holder[0]) else installed.namespace(holder)
        is_code = (types.FunctionType, types.ModuleType, type)
        self._view.of(
            holder, [name for name, held in list((members or {}).items()) if not issubclass(type(held), is_code)]
        )

    def _record(self, holder: Holder, names: Iterable[str]) -> None:
        recorded = self._recorded[holder]
        if new := [name for name in names if name not in recorded]:
            found = self._view.of(holder, new) or {}
            for name in new:
                recorded[name] = self._unpaged[holder][name] = found.get(name)

    def before_job(self, held: list[Any]) -> None:
        """`held` are the installed objects that the job's walk met. Unpickling may have changed what is recorded.

        A change in JAX or NumPy is never held against a job, so it is enough to find that afterwards.
        """
        for holder, name, now in self._changes(with_outlines=False):
            self._recorded[holder][name] = self._unpaged[holder][name] = now
        for value in held:
            self.note_value(value)

    def after_job(self, only_jax_ran: bool) -> list[str]:
        """The pages that cover all that has been read. Raises `Fallback` if the trace changed what it read.

        JAX does not patch itself. So if nothing else has run since the last call, only an import can have done so.
        """
        new_modules = sys.modules.keys() - self._imported
        for holder, name, now in self._changes(with_outlines=bool(new_modules) or not only_jax_ran):
            before = self._recorded[holder][name]
            try:
                now = sketches.grown(before, now)
            except ValueError:
                if not libraries.is_core(holder[0]):
                    raise Fallback(Code.SIDE_EFFECTS, f"`{installed.label(holder, name)}` changed") from None
            if now != before:
                self._recorded[holder][name] = self._unpaged[holder][name] = now
        # A module may be passed around, as in `xp=jnp`, so any name that code mentions may be looked up in it.
        new, self._new_names = self._new_names - self._names, set()
        self._names |= new
        for home, was_tried in list(self._modules.items()):
            members, self._modules[home] = installed.namespace((home, "")), True
            if members and "._" not in home and not libraries.is_machinery(home):
                self._want(
                    (home, ""),
                    [n for n in (new if was_tried else self._names) & members.keys() if _is_a_function(members[n])],
                )
        while self._postponed:
            self._record(*self._postponed.popitem())
        imported = sorted(filter(packages.is_installed, new_modules))
        self._imported |= new_modules
        if self._unpaged or imported:
            data = Page(dict(self._unpaged), imported).encode()
            self.pages[digest(data)], self._unpaged = data, defaultdict(dict)
        return list(self.pages)

    def _changes(self, with_outlines: bool) -> list[tuple[Holder, str, Sketch]]:
        if self._view.sketcher.is_current(with_outlines):
            return []
        last, self._view, changes = self._view, View(self._view), []
        for holder, recorded in self._recorded.items():
            self._look_ahead(holder)
            before, now = last.of(holder, ()) or {}, self._view.of(holder, recorded) or {}
            changes += [(holder, name, now.get(name)) for name in recorded if now.get(name) != before.get(name)]
        return changes


def _is_a_function(value: Any) -> bool:
    """A class under an unlikely name is often what a loop over a set left behind, and differs by process."""
    return callable(value) and not isinstance(value, type)
