"""Sketches: short descriptions of what installed code holds, which two processes can compare.

A fingerprint covers an object whole, so that it can travel. A sketch only has to notice a difference, so it stops a
few levels down, and never fails. It is one of:

    a string   a leaf
    a tuple    a leaf that says what the object is, and then its parts
    a dict     a mapping or a set, by the text of each key. Under "" is how strictly it is compared.
    a list     any one of these sketches, where tracing filled something in
    None       nothing is there
"""

import collections
import contextvars
import enum
import functools
import gc
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xxhash

from .. import _libraries as libraries
from .._digest import digest_of_text
from .._fingerprint import packages, recipes
from .._fingerprint.bindings import ABSENT
from .._jax import objects
from .outlines import OPEN, STRICT, Outliner

Sketch = Any

DEPTH = 4
_MOST_ITEMS = 2000
_NUMBERS = frozenset([type(None), bool, int, float, complex, type(...)])
_MAPPINGS = (dict, types.MappingProxyType, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_NAMED = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)
_PLACE = re.compile(r"^.*(?:-packages|/lib/python3\.\d+t?)(?=/|$)", re.DOTALL)


class Sketcher:
    """Sketches each object once. It keeps what it has looked into, and so can tell cheaply whether that has changed."""

    def __init__(self, outliner: Outliner) -> None:
        self._made: dict[tuple[int, int, str], Sketch] = {}
        self._kept: list[Any] = []
        self.outliner = outliner
        self._watched: list[Any] = []
        self._contents: list[Any] = []
        # What the garbage collector cannot see into, or what differs by thread: how to read it, and what was read.
        self._readings: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self.keys: dict[str, list[Any]] = {}  # The objects in each key that is not plain data, by its text.

    def watch(self, holder: Any) -> None:
        self._watched.append(holder)
        self._contents += gc.get_referents(holder)

    def is_current(self, with_outlines: bool = True) -> bool:
        if not _same(gc.get_referents(*self._watched), self._contents):
            return False
        if with_outlines and not self.outliner.is_current():
            return False
        return all(_same(read(), before) for read, before in self._readings)

    def _read(self, read: Callable[[], list[Any]]) -> list[Any]:
        self._readings.append((read, read()))
        return self._readings[-1][1]

    def member(self, name: Any, value: Any, package: str, depth: int = DEPTH) -> Sketch:
        """A variable or attribute of a package's. What it is called says whether it is only bookkeeping."""
        if value is ABSENT or (type(name) is str and name in libraries.bookkeeping(package)):
            return None
        sketch = self.of(value, package, depth)
        return sketch | {"": OPEN} if type(sketch) is dict and libraries.is_named_as_a_cache(name) else sketch

    def of(self, value: Any, package: str, depth: int) -> Sketch:
        kind = type(value)
        if kind in _NUMBERS:
            return hex(value) if kind is int else repr(value)
        if kind is str or kind is bytes:  # Only a digest is stored, since it may be a secret.
            return f"s{digest_of_text(_PLACE.sub('', value))}" if kind is str else f"b{xxhash.xxh3_64_hexdigest(value)}"
        key = id(value), depth, package
        if key not in self._made:
            self._kept.append(value)
            try:
                self._made[key] = self._make(value, kind, package, depth - 1)
            except Exception:  # Another thread changed it meanwhile, or it is a dead proxy.
                self._made[key] = f"an unreadable {kind.__name__}"
        return self._made[key]

    def _make(self, value: Any, kind: type, package: str, depth: int) -> Sketch:
        if kind is types.FunctionType:
            return self._function(value, package, depth)
        if issubclass(kind, type):
            return f"class {_home(value.__module__)}.{value.__qualname__}"
        if issubclass(kind, types.ModuleType):
            return f"module {_home(packages.namespace(value).get('__name__'))}"
        if kind in _NAMED:
            owner = getattr(value, "__self__", None)
            is_bound = owner is not None and not isinstance(owner, types.ModuleType | type)
            return (
                ("method", value.__name__, self.of(owner, package, depth)) if is_bound and depth > 0 else value.__name__
            )
        if issubclass(kind, enum.Enum):
            return f"{kind.__qualname__}.{value._name_}"
        if issubclass(kind, np.dtype | np.generic | range | re.Pattern):
            return repr(value)
        label = f"a {_home(kind.__module__)}.{kind.__qualname__}"
        if depth < 0:
            return label
        if issubclass(kind, tuple):
            return label, *self._all(tuple.__iter__(value), package, depth)
        if kind is functools.partial or kind is types.MethodType or kind in (property, staticmethod, classmethod):
            parts = [held for held in gc.get_referents(value) if held is not kind and not _is_vars_of(held, value)]
            return label, *self._all(parts, package, depth)
        if kind is functools._lru_cache_wrapper and not libraries.is_core(str(value.__module__).partition(".")[0]):
            return label, self.of(value.__wrapped__, package, depth), self._memo(value, package, depth)
        return self._container(value, kind, label, package, depth) or self._instance(value, kind, label, package, depth)

    def _all(self, values: Iterable[Any], package: str, depth: int) -> list[Sketch]:
        return [self.of(value, package, depth) for value in list(values)[:_MOST_ITEMS]]

    def _function(self, function: types.FunctionType, package: str, depth: int) -> Sketch:
        """It goes by where its code is from, since `functools.wraps` disguises a patch."""
        code, home = function.__code__, _home(function.__globals__.get("__name__"))
        label = f"{home}:{code.co_qualname}:{code.co_firstlineno if home else ''}"
        if libraries.is_core(home) and not function.__closure__:
            return self.outliner.of(function)
        self.watch(function)
        defaults, keywords, cells = function.__defaults__, function.__kwdefaults__, function.__closure__
        if depth < 0 or not home or not (defaults or keywords or cells):
            return label
        package, parts = home.partition(".")[0], [label]
        if keywords:
            self.watch(keywords)
        parts += self._all([*(defaults or ()), *(keywords or {}).values()], package, depth)
        for name, cell in zip(code.co_freevars, cells or (), strict=True):
            self.watch(cell)
            parts.append(self.member(name, next(iter(gc.get_referents(cell)), ABSENT), package, depth))
        return tuple(parts)

    def _container(self, value: Any, kind: type, label: str, package: str, depth: int) -> Sketch:
        if issubclass(kind, _MAPPINGS):
            pairs = self._pairs(value)
            return self._mapping(zip(pairs[::2], pairs[1::2], strict=True), package, depth, STRICT)
        if issubclass(kind, list | collections.deque):
            self.watch(value)
            return label, *self._all(value, package, depth)
        if issubclass(kind, set | frozenset):
            self.watch(value)
            return self._mapping(((item, None) for item in list(value)), package, depth, STRICT)
        if kind is np.ndarray and not value.dtype.hasobject:
            return label, self._read(lambda: [_digest_of_array(value)])[0]
        return None

    def _pairs(self, mapping: Any) -> list[Any]:
        if isinstance(mapping, dict):
            self.watch(mapping)
            return [part for pair in list(dict.items(mapping)) for part in pair]
        return self._read(lambda: [part for pair in list(mapping.items()) for part in pair])

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], package: str, depth: int, strictness: str) -> Sketch:
        found = {self._key(key): self.member(key, value, package, depth) for key, value in pairs}
        return {"": strictness} | found

    def _key(self, key: Any) -> str:
        if type(key) is tuple:
            parts = list(map(self._key, key))
            text = f"({' '.join(parts)})"
            held = [item for part in parts for item in self.keys.get(part, ())]
        else:
            sketch = self.of(key, "", 0)
            text = f"primitive {key.name}" if objects.is_primitive(key) else str(sketch)
            held = [] if type(key) in (*_NUMBERS, str, bytes) or isinstance(key, enum.Enum | np.dtype) else [key]
        if held:
            text = f"@{text}"
            known = self.keys.setdefault(text, [])
            known += [item for item in held if not any(item is other for other in known)]
        return text

    def _memo(self, function: Any, package: str, depth: int) -> Sketch:
        """An `lru_cache` may hold a value that it would no longer compute."""
        if function.cache_info().currsize > _MOST_ITEMS:
            return {"": OPEN}
        self.watch(function)
        pairs = [(key, value) for key, value in recipes.held_by(function) if "@" not in self._key(_as_tuple(key))]
        return self._mapping(((_as_tuple(key), value) for key, value in pairs), package, depth, OPEN)

    def _instance(self, value: Any, kind: type, label: str, package: str, depth: int) -> Sketch:
        if objects.is_jit(value):
            return label, self.of(objects.function_of(value), package, depth + 1)
        if objects.is_primitive(value):
            return label, self.outliner.rules_of(value)
        if objects.is_array(value):
            return label, _digest_of_array(np.asarray(objects.data_of(value)))
        if kind is contextvars.ContextVar:
            return label, self.member(value.name, self._read(lambda: [_value_of(value)])[0], package, depth)
        if issubclass(kind, threading.local):
            found = self._read(lambda: [part for pair in recipes.attributes(value, kind).items() for part in pair])
            members = dict(zip(found[::2], found[1::2], strict=True))
        elif libraries.is_opaque(kind):
            return label
        else:
            members = recipes.attributes(value)
            self.watch(members)
            if slots := recipes.slots(value):
                self.watch(value)
                members = members | slots
        sketches = {name: self.member(name, held, package, depth) for name, held in list(members.items())}
        return label, strict({str(name): sketch for name, sketch in sketches.items() if sketch is not None})


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


@functools.lru_cache(maxsize=4096)
def _home(module: Any) -> str:
    """The names of the user's modules depend on how they were run."""
    return module if isinstance(module, str) and packages.is_installed(module) else ""


def _is_vars_of(held: Any, value: Any) -> bool:
    return held is getattr(value, "__dict__", None)


def _as_tuple(key: Any) -> Any:
    return tuple(key) if isinstance(key, list) else key


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _digest_of_array(array: np.ndarray[Any, Any]) -> str:
    return sys.intern(f"{array.dtype}{array.shape} {xxhash.xxh3_64_hexdigest(array.tobytes())}")


def agrees(recorded: Sketch, found: Sketch, matters: Callable[[str], bool]) -> bool:
    """Whether a worker's sketch holds here. `matters` says if its trace could have asked for a key that it lacked."""
    if recorded == found:
        return True
    if type(recorded) is list:
        return any(agrees(choice, found, matters) for choice in recorded)
    if type(recorded) is tuple and type(found) is tuple and len(recorded) == len(found):
        return all(agrees(*pair, matters) for pair in zip(recorded, found, strict=True))
    if type(recorded) is not dict or type(found) is not dict:
        return False
    for key in recorded.keys() | found.keys():
        ours, theirs = found.get(key), recorded.get(key)
        if key.startswith("@") and (key not in found or key not in recorded):
            if ours is not None and recorded[""] != OPEN and matters(key):
                return False
        elif not (recorded[""] == OPEN and None in (ours, theirs)) and not agrees(theirs, ours, matters):
            return False
    return True


def grown(before: Sketch, after: Sketch) -> Sketch:
    """A sketch that both agree with, if all that happened is that something was filled in. Otherwise raises."""
    if agrees(before, after, lambda _: True) and type(before) is not dict:
        return before
    if before is None or before == "None":
        return [before, after]
    if type(before) is tuple and type(after) is tuple and len(before) == len(after):
        return tuple(map(grown, before, after))
    if type(before) is dict and type(after) is dict:
        if before[""] == OPEN:
            return before | after
        return {key: grown(before.get(key), after.get(key)) for key in before | after}
    raise ValueError("it changed")


def strict(members: dict[str, Sketch]) -> Sketch:
    return {"": STRICT} | members


def ordered(sketch: Sketch) -> Any:
    """The same, in an order that does not depend on the process."""
    if type(sketch) is dict:
        return sorted((key, ordered(value)) for key, value in sketch.items())
    return tuple(map(ordered, sketch)) if type(sketch) is tuple else sketch
