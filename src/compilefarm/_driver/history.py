"""What is remembered of a job's last build: its key's parts, to explain a miss, and its cost, to schedule it."""

import contextlib
import functools
import json
import re
import types
from typing import Any, NamedTuple

import numpy as np

from .._digest import digest
from .._files import working_folder
from .._fingerprint import packages, recipes
from .._fingerprint.bindings import Binding
from .._fingerprint.parts import differences
from .._jax import jits, objects
from .._reasons import Code, Reason
from .._steps.values import Keyed, Request
from .._storage.entry import Entry
from .._storage.store import Store

KIND = "history"
_MOST_LAYERS, _MOST_FIELDS = 16, 64
_SIMPLE = frozenset([type(None), bool, int, float, str])


class Build(NamedTuple):
    parts: dict[str, str]
    seconds: float
    memory: int


def qualified_name(jitted: Any) -> str:
    function = objects.function_of(jitted)
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def identity(jitted: Any) -> str:
    """Tells a function from its namesakes in other files, and from its own derivatives, and survives an edit."""
    function, layers = objects.function_of(jitted), list[str]()
    while function is not None and len(layers) < _MOST_LAYERS:
        is_partial = type(function) is functools.partial
        inner = function.func if is_partial else recipes.attributes(function).get("__wrapped__")
        layers.append(_layer(getattr(function, "__func__", function), is_a_wrapper=inner is not None))
        function = inner
    return " ".join(layers)


def _layer(function: Any, is_a_wrapper: bool) -> str:
    if type(function) is not types.FunctionType:
        return f"{type(function).__qualname__} {getattr(function, '__name__', '')}"
    namespace, names = function.__globals__, [function.__code__.co_qualname]
    # `grad` and `vmap` are one wrapper, which filters tracebacks, around different functions.
    for cell in (is_a_wrapper and function.__closure__) or ():
        with contextlib.suppress(ValueError):
            if type(held := cell.cell_contents) is types.FunctionType:
                names.append(held.__code__.co_qualname)
    return f"{packages.installed_home(namespace) or namespace.get('__file__') or working_folder()}:{names}"


def index(request: Request) -> str:
    """Lambdas that were given no name go by their lines."""
    code = getattr(objects.function_of(request.jitted), "__code__", None)
    line = code.co_firstlineno if code and request.label.startswith("<lambda>") else ""
    return digest(f"{request.label}\0{identity(request.jitted)}\0{line}")


def call_name(request: Request) -> str:
    """Tells most of a run's calls apart, without a key, and survives an edit."""
    assert request.signature
    given = [*(static.value for static in request.signature.statics), *jits.primitives_parameters(request.jitted)]
    simple = [value for value in given if _is_simple(value) or isinstance(value, np.dtype)]
    return digest(f"{request.label} {[leaf[:3] for leaf in request.signature.leaves]} {simple}")


def _is_simple(value: Any) -> bool:
    return type(value) in _SIMPLE or (type(value) is tuple and _SIMPLE.issuperset(map(type, value[:_MOST_FIELDS])))


def labelled_parts(request: Request, keyed: Keyed) -> dict[str, str]:
    """The key's, and finer ones that serve only to name a change: the arguments, and the fields of small objects."""
    assert request.signature
    described = request.signature.describe(request.jitted)
    parts = {f"argument `{name}`": words for name, words in described.items()}
    holders = [(each.label, each.value) for each in keyed.objects if type(each) is Binding and each.owner is not None]
    holders += [
        (f"argument `{name}`", value) for name, value in request.signature.static_values(request.jitted).items()
    ]
    for label, value in holders:
        if label in parts or label in keyed.snapshot.parts:
            parts |= _fields(label[:-1], value, 2) if id(value) in keyed.snapshot.fingerprint.whole else {}
    return parts | keyed.snapshot.parts | keyed.target_parts


def _fields(stem: str, value: Any, depth: int) -> dict[str, str]:
    if _is_simple(value):
        return {f"{stem}`": digest(repr(value))} if depth < 2 else {}
    if not depth or isinstance(value, type | types.ModuleType | types.FunctionType):
        return {}
    names = getattr(type(value), "_fields", None) if isinstance(value, tuple) else None
    fields = (
        value if type(value) is dict else dict(zip(names, value, strict=False)) if names else recipes.attributes(value)
    )
    found: dict[str, str] = {}
    for name, held in fields.items() if len(fields) <= _MOST_FIELDS else ():
        if type(name) is str:
            found |= _fields(f"{stem}[{name!r}]" if type(value) is dict else f"{stem}.{name}", held, depth - 1)
    return found


def recall(store: Store, request: Request) -> Build | None:
    entry = store.read(KIND, index(request))
    return entry and Build(json.loads(entry.body()), entry.header["seconds"], entry.header["memory"])


def remember(store: Store, name: str, label: str, build: Build) -> None:
    """`name` is the request's `index`, taken in time: a script's `__file__` is gone once it has ended."""
    header = {"name": label, "seconds": build.seconds, "memory": build.memory}
    store.write(KIND, name, Entry.of(header, json.dumps(build.parts).encode()))


def explain(last: Build | None, parts: dict[str, str]) -> Reason:
    if last is None:
        return Reason(Code.NEW)
    old = dict(last.parts)
    if any(label.startswith("argument") and old.get(label) != parts.get(label) for label in {*old, *parts}):
        old["the signature"] = parts["the signature"]  # The arguments say it better.
    for label in [label for label in parts if old.get(label, parts[label]) != parts[label]]:
        for holder in (
            {f"{label[: found.start()]}`" for found in re.finditer(r"[.\[]", label)} & old.keys() & parts.keys()
        ):
            old[holder] = parts[holder]  # So does a field, for the object that holds it.
    # A package comes and goes only along with what names it.
    packages_of_one = {label for label in old.keys() ^ parts.keys() if label.startswith("the package ")}
    old, parts = ({label: each[label] for label in each if label not in packages_of_one} for each in (old, parts))
    return Reason(Code.CHANGED, changes) if (changes := differences(old, parts)) else Reason(Code.EVICTED)
