"""Fingerprints what installed code holds, in a form that is the same in any process that holds the same."""

import abc
import collections
import contextvars
import enum
import functools
import gc
import logging
import re
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import _libraries as libraries
from .._digest import Hasher
from .._errors import log_ignored
from .._fingerprint import makers, packages, recipes
from .._fingerprint.bytecode import code_digest
from .._fingerprint.graph import Graph
from .._fingerprint.nodes import ATOMS, Node
from .._jax import objects
from .._process import raw_environment
from .._unmocked import os
from .guard import UNREADABLE
from .order import has_an_unsteady_order
from .outlines import Outliner
from .watch import Watch

# Where packages are installed differs between machines.
_INSTALL_FOLDER = re.compile(rb"^s\d+:.*(?:-packages|/lib/python3\.\d+t?)(?=/|$)", re.DOTALL)
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "cpu", are in every library by chance.
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
# The garbage collector cannot see all that these hold, or what they hold differs by thread.
_HIDDEN = (np.ndarray, bytearray, threading.local, contextvars.ContextVar)


class Reading(NamedTuple):
    """A value's digest. The entries of its memo tables and registries stand apart, since a process may lack some."""

    digest: str
    entries: dict[str, str] = {}  # noqa: RUF012
    keys: dict[str, list[list[Any]]] = {}  # noqa: RUF012  (For an entry, the objects in each key that has its label.)
    classes: tuple[type, ...] = ()  # The installed ones that it holds. Their members have guards of their own.
    has_a_secret: bool = False  # It holds the value of an environment variable.
    sets: tuple[Any, ...] = ()  # Those that it holds whose order differs by process. The digest leaves that order out.

    def __str__(self) -> str:
        return "\n".join([self.digest, *map("\t".join, sorted(self.entries.items()))]) if self.entries else self.digest

    @staticmethod
    def parse(text: str) -> "Reading":
        digest, *entries = text.split("\n")
        return Reading(digest, dict(entry.split("\t") for entry in entries))


class Table(NamedTuple):
    """A table of which only the entries that are looked up count."""

    pairs: list[tuple[Any, Any]]
    is_memo: bool  # Otherwise it is a registry, and its entries under plain keys all count.


class StateGraph(Graph):
    """For one package. It keeps what it has looked into, and so can tell cheaply whether that has changed."""

    def __init__(self, package: str, outliner: Outliner) -> None:
        super().__init__()
        self._outliner, self._is_reviewed = outliner, libraries.is_reviewed(package)
        self._ignored = libraries.bookkeeping(package)
        self._watch = Watch()
        self._registrations = abc.get_cache_token()  # It counts those of virtual subclasses.
        self._namespaces: set[int] = set()
        self._hidden: dict[int, Any] = {}  # Objects that have to be described again to see whether they have changed.
        self._hidden_were = 0, ""  # How many, and their reading as they were first described.
        self._entries: dict[int, Table] = {}  # By the id of a table's node.
        self._secrets = {ATOMS[str](value) for value in _long_variables()}
        self._with_a_secret: set[int] = set()  # By the ids of nodes.
        self._sets: dict[int, Any] = {}  # Likewise.
        self._pythons_sets: set[int] = set()  # The ids of those such as `__protocol_attrs__`, which are only searched.
        self.package = package

    def _watch_with_attributes(self, holder: Any) -> None:
        """Python makes an object's dict when it is first asked for, which would otherwise look like a change."""
        self._watch.add(recipes.attributes(holder))
        self._watch.add(holder)

    def watch_namespace(self, members: Any) -> None:
        if id(members) not in self._namespaces:
            self._namespaces.add(id(members))
            self._watch.add(members)

    def reaches(self, root: Any, value: Any) -> bool:
        """Among the objects that have been described."""
        seen, pending = set(), list(root.values()) if type(root) is dict and not self.has_met(root) else [root]
        while pending:
            if (held := pending.pop()) is value:
                return True
            if id(held) not in seen and self.has_met(held):
                seen.add(id(held))
                table = self._entries.get(id(self.node(held)))
                pending += [*self.node(held).children, *(entry for _, entry in (table.pairs if table else ()))]
        return False

    def is_current(self) -> bool:
        if self._registrations != abc.get_cache_token() and not self._is_reviewed:
            return False
        if not self._watch.is_current():
            return False
        if not self._hidden:
            return True
        hidden, fresh = list(self._hidden.values()), StateGraph(self.package, self._outliner)
        if self._hidden_were[0] != len(hidden):
            self._hidden_were = len(hidden), str(self.read(hidden))
        return self._hidden_were[1] == str(fresh.read(hidden))

    def member(self, name: Any, value: Any, is_memo: bool = False) -> Any:
        """What stands for a variable or an attribute."""
        is_memo = is_memo or (self._is_reviewed and libraries.is_named_as_a_cache(name))
        return Table(self._pairs(value), True) if is_memo and isinstance(value, (dict, *_WEAK_TABLES)) else value

    def members(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        found = {name: self.member(name, value) for name, value in list(items) if name not in self._ignored}
        self._pythons_sets.update(id(held) for name, held in found.items() if type(name) is str and name[:2] == "__")
        return found

    def read(self, value: Any, namespace: Any = None) -> Reading:
        """An object with no state is known by the variable of `namespace` that holds it."""
        entries: dict[str, str] = {}
        keys: dict[str, list[list[Any]]] = {}
        classes: list[type] = []
        met: set[int] = set()

        def walk(root: Any, path: str) -> str:
            hasher, places, pending, tables = Hasher(), dict[int, int](), [root], 0
            while pending:
                node = self.node(pending.pop())
                if id(node) in places:
                    hasher.update(b"^%d;" % places[id(node)])
                    continue
                if node.tracked:
                    places[id(node)] = len(places)
                met.add(id(node))
                hasher.update(node.head)
                pending += reversed(node.children)
                if node.label == "class":
                    classes.append(node.value)
                elif type(node.value) is object and namespace:
                    hasher.update(min((n for n, v in namespace.items() if v is node.value), default="").encode())
                elif (table := self._entries.get(id(node))) and path.count("/") < 2:
                    tables += 1
                    for key, held in table.pairs:
                        label = f"{path}/{tables} {walk(key, '//')}"
                        found, in_key = walk(held, label), objects_in(key)
                        # Two keys may be alike and yet not equal.
                        entries[label] = "+".join(sorted({*entries.get(label, found).split("+"), found}))
                        # An installed name is the same in a worker, so its entry there has this label.
                        if not table.is_memo or not all(map(_is_installed, in_key)):
                            keys.setdefault(label, []).append(in_key)
            return hasher.hexdigest()

        try:
            found = walk(value, ""), entries, keys, tuple(classes)
            sets = tuple(held for node, held in self._sets.items() if node in met)
            return Reading(*found, not met.isdisjoint(self._with_a_secret), sets)
        except Exception as error:  # Describing an object runs its own pickling code.
            log_ignored(f"fingerprinting the state of {self.package}")
            return Reading(f"{UNREADABLE} {type(error).__name__}")

    def _describe(self, node: Node, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType and (home := packages.installed_home(value.__globals__)):
            self._installed_function(node, value, home)
        elif kind is dict or kind in _WEAK_TABLES:
            self._table(node, Table(self._pairs(value), False))
        elif kind is Table:
            self._table(node, value)
        elif kind is set or kind is frozenset:
            self._watch.add(value)
            node.add("set", *self._in_order(value))
        elif issubclass(kind, type) and (name := packages.installed_name(value)):
            node.tracked, node.label = False, "class"
            node.add("class", *name)
        elif issubclass(kind, types.ModuleType):
            node.tracked = False
            node.add("module", packages.installed_home(packages.namespace(value)))
        elif kind is functools._lru_cache_wrapper and not libraries.is_core(str(value.__module__)):
            for holder in value, *(held for held in gc.get_referents(value) if type(held) is dict):
                self._watch.add(holder)  # One with no limit keeps its entries in a dict.
            node.add("lru_cache", value.__wrapped__, Table(recipes.held_by(value), True))
        elif issubclass(kind, enum.Enum):
            self._watch.add(attributes := recipes.attributes(value))
            node.add("member", kind, value._name_, value._value_)
            node.add_items(pair for pair in attributes.items() if not pair[0].endswith("_"))
        elif objects.is_primitive(value):
            self._entries[id(node)] = Table(list(self._outliner.rules_of(value).items()), True)
            node.add("primitive", value.name)
        elif kind is object or issubclass(kind, logging.Logger) or libraries.is_opaque(kind):
            node.add(recipes.type_name(kind))
        else:
            self._anything_else(node, value)
        if not self._is_reviewed and id(value) not in self._pythons_sets and has_an_unsteady_order(value):
            self._sets[id(node)] = value
        if not self._secrets.isdisjoint(node.content):
            self._with_a_secret.add(id(node))
        node.content = [_INSTALL_FOLDER.sub(b"", piece) if b"/" in piece else piece for piece in node.content]

    def _anything_else(self, node: Node, value: Any) -> None:
        kind = type(value)
        name = packages.installed_name(value) if callable(value) else None
        if name and (libraries.is_core(name[0]) or not recipes.attributes(value)):
            node.tracked = False
            node.add("installed", *name)
            return
        if issubclass(kind, _HIDDEN) or kind is types.FunctionType or issubclass(kind, type):
            self._hidden[id(value)] = value
        elif kind is not tuple and kind not in ATOMS:
            self._watch_with_attributes(value)
        if objects.is_jit(value):
            node.add("jit", *objects.parts_of(value)[:2])
        elif name and kind is not types.FunctionType:
            self._instance(node, value)
        else:
            super()._describe(node, value)

    def _installed_function(self, node: Node, function: types.FunctionType, home: str) -> None:
        """It goes by where its code is from, since `functools.wraps` disguises a patch."""
        code = function.__code__
        self._watch_with_attributes(function)
        node.add("function", home, code.co_qualname, code.co_firstlineno)
        if not libraries.is_reviewed(home):  # An import hook may have rewritten it.
            node.add(code_digest(code))
        if libraries.is_core(home) and not function.__closure__:
            return
        held = dict(zip(code.co_freevars, map(self._contents_of, function.__closure__ or ()), strict=True))
        self._watch.add(keywords := function.__kwdefaults__ or {})
        node.add(function.__defaults__)
        node.add_items(self.members((held | keywords | vars(function)).items()).items())

    def _in_order(self, items: Iterable[Any]) -> tuple[Any, ...]:
        """A set's, in an order that follows neither addresses nor the hash seed."""
        return tuple(sorted(items, key=lambda it: ATOMS[type(it)](it) if type(it) in ATOMS else self.node(it).head))

    def _contents_of(self, cell: types.CellType) -> Any:
        self._watch.add(cell)
        return next(iter(gc.get_referents(cell)), ...)

    def _pairs(self, table: Any) -> list[tuple[Any, Any]]:
        self._watch.add(table if isinstance(table, dict) else table.data)
        return list(table.items())

    def _table(self, node: Node, table: Table) -> None:
        apart, kept = list[Any](), list[Any]()
        for pair in table.pairs:
            is_apart = table.is_memo or (self._is_reviewed and objects_in(pair[0]))
            (apart if is_apart else kept).append(pair)
        node.add_items((key, self.member(key, value)) for key, value in kept)
        if table.is_memo and self._is_reviewed:
            apart = [pair for pair in apart if not objects_in(pair[0])]
        self._entries[id(node)] = Table(apart, table.is_memo)

    def _instance(self, node: Node, value: Any) -> None:
        if recipe := recipes.ambient(value):
            node.add("ambient", *recipe[1])
        else:
            self._by_recipe(node, value)

    def _recipe(self, node: Node, value: Any) -> recipes.Recipe:
        kind, recipe = type(value), recipes.whole_recipe(value)
        recipes.require_unlocked(value)
        if recipe[0] is makers.blank:
            base, contents, attributes, slots = recipe[2]
            if self._is_reviewed and issubclass(kind, threading.local):  # Each thread makes its stacks at first use.
                attributes = {name: held for name, held in attributes.items() if not _is_empty(held)}
            is_lazy = functools.partial(_is_a_cached_property, kind)
            kept = self.members(pair for pair in (attributes | slots).items() if not is_lazy(pair[0]))
            lazy = Table([pair for pair in attributes.items() if is_lazy(pair[0])], True)
            return *recipe[:2], (self._in_order(contents) if base is set else contents, tuple(kept.items()), lazy)
        if kind is collections.defaultdict or kind is types.MappingProxyType:
            return kind, (getattr(value, "default_factory", None), Table(self._pairs_behind(value), False))
        if not objects.is_value(value) and not issubclass(kind, _IMMUTABLE):
            self._hidden[id(value)] = value
        return recipe

    def _pairs_behind(self, mapping: Any) -> list[tuple[Any, Any]]:
        behind = recipes.real_dict(mapping)
        return self._pairs(behind) if isinstance(behind, (dict, *_WEAK_TABLES)) else list(mapping.items())


# A recipe for one of these holds no more than the garbage collector sees.
_IMMUTABLE = (np.dtype, np.generic, enum.Enum, re.Pattern, range, slice, types.MethodType, types.BuiltinMethodType)
_IMMUTABLE += (staticmethod, classmethod, types.GenericAlias, types.UnionType)  # type: ignore[assignment]
_IMMUTABLE += (types.MemberDescriptorType, types.GetSetDescriptorType)  # type: ignore[assignment]


def _is_installed(value: Any) -> bool:
    return callable(value) and bool(packages.installed_name(value))


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (bool, list, dict, collections.deque) and not value)


def _is_a_cached_property(kind: type, name: Any) -> bool:
    return any(type(vars(base).get(name)) is functools.cached_property for base in kind.__mro__)


def objects_in(key: Any) -> list[Any]:
    """Those that are equal only to themselves."""
    if isinstance(key, tuple | list):
        return [found for item in key for found in objects_in(item)]
    return [] if type(key) in ATOMS or isinstance(key, enum.Enum | np.dtype) or type(key) is object else [key]


def _long_variables() -> list[str]:
    return [os.fsdecode(value) for value in raw_environment().values() if len(value) >= _SHORTEST_SECRET]
