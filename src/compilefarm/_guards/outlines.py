"""Outlines: what JAX and NumPy hold, in one string for each name.

Every job depends on thousands of their names, so this has to be quick. Their settings are in the context and their
data changes from trace to trace, so an outline covers only code, constants and the rules of primitives.
"""

import functools
import gc
import itertools
import operator
import re
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .._fingerprint import packages
from .._jax import objects, rules
from .watch import Watch

CONSTANTS = frozenset([type(None), bool, int, float, complex, str, type(...)])
_WRAPPERS = frozenset([functools.partial, MethodType, property, staticmethod, classmethod, tuple])
_DEPTH = 4
_DEFINITION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_HOMES = re.compile(r"([\w.]+):[\w.<>]+:\d")


class _Lookups:
    """What has been looked up by key, in tables that are too large to watch whole."""

    def __init__(self) -> None:
        self._tables, self._keys, self._values = list[Any](), list[Any](), list[Any]()
        self._known: set[tuple[int, Any]] = set()

    def get(self, table: dict[Any, Any], key: Any) -> Any:
        value = table.get(key)
        if (id(table), key) not in self._known:
            self._known.add((id(table), key))
            self._tables.append(table)
            self._keys.append(key)
            self._values.append(value)
        return value

    def are_current(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._tables, self._keys), self._values))


class Outliner:
    def __init__(self) -> None:
        self._made: dict[int, tuple[str, Any]] = {}
        self._watch, self._watched = Watch(), dict[int, Any]()
        self._lookups = _Lookups()
        # A function's dict and annotations appear when they are first asked for, so it is not watched whole.
        self._functions, self._definitions = dict[FunctionType, None](), list[Any]()

    def watch(self, *holders: Any) -> None:
        for holder in holders:
            if id(holder) not in self._watched:
                self._watched[id(holder)] = holder
                self._watch.add(holder)

    def is_current(self) -> bool:
        definitions = itertools.chain.from_iterable(map(_DEFINITION, self._functions))
        is_same = self._lookups.are_current() and all(map(operator.is_, definitions, self._definitions))
        return is_same and self._watch.is_current()

    def of(self, value: Any, depth: int = _DEPTH) -> str:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value, 0 if depth == _DEPTH else depth)
        if kind in CONSTANTS:
            return repr(value) if kind is not str or "/" not in value else "a path"
        if kind is ModuleType:
            return f"module {value.__name__}"
        if issubclass(kind, type):
            return f"{value.__module__}.{value.__qualname__}"
        if not depth or not (depth < _DEPTH or callable(value) or kind in _WRAPPERS):
            return kind.__name__
        if depth < _DEPTH:
            return self._holder(value, kind, depth - 1)
        if id(value) not in self._made:
            self._made[id(value)] = self._holder(value, kind, depth - 1) if kind is not tuple else "tuple", value
            # What a cache or an option holds is in no outline, and changes all the time.
            if not hasattr(kind, "cache_clear") and not objects.is_option(value):
                self.watch(value)
        return self._made[id(value)][0]

    def member(self, package: str, namespace: dict[str, Any], name: str) -> str:
        """A private variable that holds a number is left out, as a counter or a flag. NumPy keeps settings in those."""
        value = self._lookups.get(namespace, name)
        if type(value) is FunctionType:
            return self._function(value, 0)
        is_private = name[0] == "_" and not name.isupper() and package != "numpy"
        if value is None or (is_private and type(value) in CONSTANTS):
            return ""
        return str(value.name) if objects.is_primitive(value) else self.of(value)

    def rules_in(self, namespace: dict[str, Any], name: str) -> dict[str, str] | None:
        return self.rules_of(namespace[name]) if objects.is_primitive(namespace.get(name)) else None

    def rules_of(self, primitive: Any) -> dict[str, str]:
        self.watch(getattr(primitive, "__dict__", {}), primitive)
        found = {
            name: rule
            for name, table in rules.tables().items()
            if (rule := self._lookups.get(table, primitive)) is not None
        }
        outlines = {name: self.of(rule, _DEPTH - 1) for name, rule in (found | _callables(primitive)).items()}
        # Importing more of JAX adds rules for other transformations, which change nothing. These would.
        telling = [name for name, text in outlines.items() if "platform" in name or _has_users_code(text)]
        return {"overrides": " ".join(telling)} | outlines

    def _function(self, function: FunctionType, depth: int) -> str:
        """It goes by where its code is from, since `functools.wraps` disguises a patch."""
        code, defaults, keywords = definition = _DEFINITION(function)
        if function not in self._functions:
            self._functions[function] = None
            self._definitions += definition
        text = f"{function.__globals__.get('__name__')}:{code.co_qualname}:{code.co_firstlineno}"
        if defaults:
            text += self._constants(defaults)
        if keywords:
            self.watch(keywords)
            text += self._constants(keywords.values())
        if depth and function.__closure__:
            held = gc.get_referents(*function.__closure__)
            text += self._parts([part for part in held if callable(part) or type(part) is tuple], depth - 1)
        return text

    def _constants(self, values: Any) -> str:
        return str([value if type(value) in CONSTANTS else self.of(value, 0) for value in values])

    def _parts(self, parts: Any, depth: int) -> str:
        return f"({' '.join([self.of(part, depth) for part in parts])})"

    def _holder(self, value: Any, kind: type, depth: int) -> str:
        parts: Any
        if kind is functools.partial:
            parts = value.func, *value.args, *value.keywords.values()
        elif kind in _WRAPPERS:
            parts = value if kind is tuple else filter(callable, gc.get_referents(value))
        elif objects.is_primitive(value):
            return str(value.name)
        elif objects.is_jit(value):
            parts = [objects.function_of(value)]
        else:
            parts = _callables(value).values()
            self.watch(getattr(value, "__dict__", ()))
        return f"{kind.__name__} {getattr(value, '__name__', '')}{self._parts(parts, depth)}"


def _has_users_code(outline: str) -> bool:
    return not all(map(packages.is_installed, _HOMES.findall(outline)))


def _callables(value: Any) -> dict[str, Any]:
    names = getattr(value, "__dict__", None) or getattr(type(value), "__slots__", ())
    return {name: held for name in names if callable(held := getattr(value, name, None)) and name[0] != "_"}
