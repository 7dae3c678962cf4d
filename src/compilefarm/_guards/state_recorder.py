"""Notes, in a worker, which installed state the code that runs can read."""

import contextlib
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

from .. import _libraries as libraries
from .._digest import digest
from .._fingerprint import bytecode, packages, recipes
from .._fingerprint.bytecode import Import
from .._reasons import Code, Fallback
from . import order, state, tables
from .guard import UNREADABLE, Guard, Page
from .state import CODE, DATA, View
from .state_graph import Reading, objects_in

_Subject = tuple[str, str]  # With its kind.


class StateRecorder:
    """A library's variable is read when the first code that names it starts, and so before that can change it.

    JAX, NumPy and the standard library are in mid-trace then, and so are read when the trace is over.
    """

    def __init__(self) -> None:
        self.pages: dict[str, bytes] = {}  # Encoded, by name.
        self.view = View()
        self.recorded: dict[_Subject, str] = {}
        self._unpaged: dict[_Subject, str] = {}
        self._has_a_secret = False
        self._sets: dict[_Subject, tuple[Any, ...]] = {}
        # The variables through which code could iterate over a set, and whether its items are hashed by address.
        self.iterated: dict[Guard, bool] = {}
        self._postponed: set[_Subject] = set()
        self._names: set[str] = set()  # All that any code has mentioned.
        self._new_names: set[str] = set()
        self._users_names: set[str] = set()  # Those that the user's code has mentioned during this job.
        self._users_machinery: set[str] = set()  # Such modules as `sys`, if this job's code passes them around.
        self._modules: dict[str, bool] = {}  # Those that code has had in hand, and whether `_names` were tried on each.
        self._classes: set[tuple[type, str]] = set()
        self._entered: set[str] = set()  # The modules of which something is recorded.
        self._imported: set[str] = set()

    def note_code(self, code: types.CodeType, home: str | None) -> None:
        """`home` is its module, or None for the user's code, whose variables the walk has covered."""
        words = {*code.co_names, *(word for word in code.co_consts if type(word) is str and word.isidentifier())}
        self._new_names |= words
        if home is None:
            self._users_names |= words
        if home is None or libraries.is_machinery(home):
            return
        members, outermost = state.namespace(home), code.co_qualname.partition(".")[0]
        self._want(home, [outermost])
        if isinstance(owner := members.get(outermost), type):
            self._note_class(owner)
        for use in bytecode.reach_of_body(code):
            if not isinstance(use.root, Import) and not libraries.is_reviewed(home):
                self._note_unwatched(home, (use.root, *use.attributes), words)
            if isinstance(use.root, Import):
                self._follow_import(members, use.root, use.attributes, words)
            elif use.root == "globals" and not libraries.is_core(home):
                self._want(home, list(members))
            elif libraries.is_named_as_a_cache(use.root) and tables.memoises_in(code, use.root):
                self._want(home, [use.root], "memo table")
            elif type(members.get(use.root)) in (set, frozenset) and not libraries.is_reviewed(home):
                self._want(home, [use.root], shows_order=order.iterates_a_global(code, use.root))
            else:
                self._follow(home, (use.root, *use.attributes), words)
                if use.root not in members and not libraries.is_reviewed(home):
                    self._record_once(("state", f"builtins::{use.root}"))
        if {"sys", "modules"} <= words and not libraries.is_reviewed(home):
            for name in code.co_consts:
                if type(name) is str and name.replace(".", "").isidentifier():
                    self._record_once(("imported", name))

    def _note_unwatched(self, module: str, path: tuple[str, ...], words: set[str]) -> None:
        """What a chain of attributes leads to that no fingerprint has: a registration, or a flag such as `sys.ps1`."""
        if libraries.is_machinery(module):
            for name in path[:1] or words:
                self._record_once(("constant", f"{module}::{name}"))
        value = (state.namespace(module) or {}).get(path[0]) if path else None
        if issubclass(type(value), type):
            self._record_once(("class", f"{module}:{path[0]}:"))
        elif isinstance(value, types.ModuleType) and (inner := packages.installed_home(packages.namespace(value))):
            self._note_unwatched(inner, path[1:], words)

    def _follow_import(self, members: Any, statement: Import, attributes: tuple[str, ...], words: set[str]) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name("." * statement.level + statement.module, members.get("__package__"))
            top, *rest = name.split(".")
            if packages.is_installed(name) and name in sys.modules:
                self._follow(top, (*rest, *attributes), words)
                if not libraries.is_reviewed(members["__name__"]):
                    self._note_unwatched(top, (*rest, *attributes), words)

    def _follow(self, module: str, path: tuple[str, ...], words: set[str]) -> None:
        """Down a chain of attributes, for as long as they are modules. One that ends it may give any of `words`."""
        members = state.namespace(module) or {}
        self._modules.setdefault(module, False)
        if not path:
            is_core = libraries.is_core(module)
            is_any = "getattr" in words and not is_core
            names = [name for name in members if name in words or (is_any and not name.startswith("__"))]
            self._want(module, [name for name in names if not is_core or _is_a_function(members[name])])
            for name in names:
                if type(members[name]) is types.ModuleType and f"{module}.{name}" == members[name].__name__:
                    self._follow(members[name].__name__, (), words - {"getattr"})
            return
        self._want(module, path[:1])
        value = members.get(path[0])
        if isinstance(value, types.ModuleType) and (inner := packages.installed_home(packages.namespace(value))):
            self._follow(inner, path[1:], words)

    def note_value(self, value: Any) -> None:
        """An installed object that the user's code holds."""
        if isinstance(value, types.ModuleType):  # It has escaped, so anything in it may be read.
            members = packages.namespace(value)
            if home := packages.installed_home(members):
                is_core = libraries.is_core(home)
                self._users_machinery.update([home] * libraries.is_machinery(home))
                self._want(home, [name for name, held in members.items() if not is_core or _is_a_function(held)])
        elif isinstance(value, type):
            self._note_class(value)
            if (name := packages.installed_name(value)) and not libraries.is_machinery(name[0]):
                self._record_once(("class", f"{name[0]}:{name[1]}:"))
        elif name := packages.installed_name(value):
            self._want(name[0], [name[1].partition(".")[0]])

    def _note_class(self, cls: type, parts: tuple[str, ...] = (DATA, CODE)) -> None:
        for part in parts:
            for base in cls.__mro__ if (cls, part) not in self._classes else ():
                is_new = (base, part) not in self._classes
                self._classes.add((base, part))
                if is_new and recipes.is_python_class(base) and (name := packages.installed_name(base)):
                    self._want(name[0], [part], path=name[1])

    def _want(
        self, module: str, names: Iterable[str], kind: str = "state", path: str = "", shows_order: bool = True
    ) -> None:
        members = state.namespace(module, path)
        if members is None or libraries.is_machinery(module) or packages.is_trusted(module):
            return
        if libraries.is_core(module):
            self._postponed.update((kind, f"{module}:{path}:{name}") for name in names if path or name in members)
            return
        if module not in self._entered:
            self._entered.add(module)
            self._record(("source", module))
            self._look_ahead(module)
        for name in names:
            if (subject := (kind, f"{module}:{path}:{name}")) not in self.recorded:
                classes = self._record(subject).classes
                if not path and name in members:
                    self._note_class(value if isinstance(value := members[name], type) else type(value))
                for cls in classes:
                    self._note_class(cls, (DATA,))
            if shows_order and (sets := self._sets.get(subject)):
                self.iterated[Guard(*subject, "")] = bool(objects_in(list(map(list, sets))))

    def _look_ahead(self, module: str) -> None:
        """Read a module's data at once. By the time that some of it is named, it may be a stack in mid-use."""
        for name, held in list((state.namespace(module) or {}).items()):
            if not issubclass(type(held), types.FunctionType | types.ModuleType | type):
                self.view.read("state", f"{module}::{name}")

    def _record(self, subject: _Subject) -> Reading:
        reading = self.view.read(*subject) or state.ABSENT
        self.recorded[subject] = self._unpaged[subject] = str(reading)
        self._has_a_secret |= reading.has_a_secret
        self._sets[subject] = reading.sets
        return reading

    def _record_once(self, subject: _Subject) -> None:
        if subject not in self.recorded:
            self._record(subject)

    def before_job(self, held: list[Any]) -> None:
        """`held` are the installed objects that the job's walk met. Unpickling may have changed what is recorded.

        A change in JAX or NumPy is never held against a job, so it is enough to find that afterwards.
        """
        for subject in self._changes(with_outlines=False):
            self._record(subject)
        for value in held:
            self.note_value(value)

    def after_job(self, only_jax_ran: bool, imported: list[str]) -> list[str]:
        """The pages that cover all that has been read. Raises `Fallback` if some has changed, or is unreadable.

        JAX does not patch itself. So if nothing else has run since the last call, only an import can have done so.
        """
        new_modules = sys.modules.keys() - self._imported
        for subject in self._changes(with_outlines=bool(new_modules) or not only_jax_ran):
            before = self.recorded[subject]
            is_changed = state.difference(*subject, before, self._record(subject)) == []
            if is_changed and not libraries.is_core(subject[1].partition(":")[0]):
                raise Fallback(Code.SIDE_EFFECTS, f"{Guard(*subject, '')} changed")
        # A module may be passed around, as in `xp=jnp`, so any name that code mentions may be looked up in it.
        new, self._new_names = self._new_names - self._names, set()
        self._names |= new
        for home, was_tried in list(self._modules.items()):
            members, self._modules[home] = state.namespace(home), True
            if members and "._" not in home:
                names = (new if was_tried else self._names) & members.keys()
                self._want(home, [name for name in names if _is_a_function(members[name])])
        self._note_what_the_walk_missed(imported)
        for subject in self._postponed:
            self._record_once(subject)
        self._postponed, self._imported = set(), self._imported | new_modules
        self._add_page(sorted(filter(packages.is_installed, new_modules)))
        return list(self.pages)

    def _note_what_the_walk_missed(self, imported: list[str]) -> None:
        """What the user's code may have read in Python's machinery, or by way of the modules that tracing imported."""
        for home in self._users_machinery:
            self._note_unwatched(home, (), self._users_names)
        for name in sorted({*imported, *self._users_names} & sys.modules.keys()) if imported else ():
            if packages.is_installed(name):
                self._follow(name, (), self._users_names)
        self._users_machinery, self._users_names = set(), set()

    def _add_page(self, imported: list[str]) -> None:
        guards = sorted((*subject, text) for subject, text in self._unpaged.items())
        for guard in guards:
            if guard[2].startswith(UNREADABLE):
                raise Fallback(Code.NO_FINGERPRINT, f"tracing reads {Guard(*guard)}", guard[2].partition(" ")[2])
        if guards or imported:
            data = Page(guards, imported, self._has_a_secret).encode()
            self.pages[digest(data)], self._unpaged = data, {}

    def _changes(self, with_outlines: bool) -> list[_Subject]:
        if self.view.is_current(with_outlines):
            return []
        self.view = View(self.view)
        for module in self._entered:
            self._look_ahead(module)
        return [each for each, text in self.recorded.items() if str(self.view.read(*each) or state.ABSENT) != text]


def _is_a_function(value: Any) -> bool:
    """A class under an unlikely name is often what a loop over a set left behind, and differs by process."""
    return callable(value) and not isinstance(value, type)
