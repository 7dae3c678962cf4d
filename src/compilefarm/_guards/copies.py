"""What a trace gives besides its program: an output tree, callbacks and writes. They come back from a worker as copies.

The job's own objects do not: they are written as their places in the walk.
"""

import collections
import dis
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _libraries as libraries
from .._fingerprint import addresses, packages, recipes
from .._fingerprint.bindings import Binding, Bindings
from .._fingerprint.graph import Graph, Unordered
from .._fingerprint.nodes import Node
from .._fingerprint.walk import Fingerprint, fingerprint
from .._jax import objects
from .._jax.executable import CallingConvention
from .._reasons import Code, Fallback
from . import sharing
from .guard import Guard
from .writes import Write

_CONTAINERS = (list, dict, set, bytearray, collections.deque, np.ndarray)


class _NoGlobals(Bindings):
    """A function that a trace has made comes back with the caller's own globals."""

    def of_function(self, function: types.FunctionType) -> list[Binding]:
        return []


class CopyGraph(Graph):
    def __init__(self, known: Sequence[Any]) -> None:
        super().__init__(_NoGlobals())
        self._places = {id(value): place for place, value in enumerate(known)}

    def _describe(self, node: Node, value: Any) -> None:
        if id(value) in self._places:
            node.tracked = False
            node.add("place", self._places[id(value)])
        elif isinstance(value, set | frozenset):
            node.add("set", Unordered(value))
        elif not libraries.is_a_stack(value):
            super()._describe(node, value)

    def _recipe(self, node: Node, value: Any) -> recipes.Recipe:
        """An object's `__dict__` is met as an object only if something else holds it."""
        own = recipes.attributes(value)
        return tuple(dict(own) if part is own else part for part in super()._recipe(node, value))

    def copied(self, *roots: Any) -> Fingerprint:
        """Its objects are those that come back as copies. Raises `Fallback` if one cannot be described."""
        try:
            return fingerprint(self, {"it": roots})
        except Fallback as fallback:
            raise Fallback(Code.CANNOT_RETURN, fallback.reason.subject) from fallback


def can_change(value: Any) -> bool:
    """Whether a copy could come to differ from its original, or could be told from it."""
    if isinstance(value, _CONTAINERS):
        return True
    if type(value) is types.FunctionType:
        assigns = value.__closure__ and dis.opmap["STORE_DEREF"] in value.__code__.co_code[::2]
        return bool(assigns or vars(value).keys() - {"__wrapped__"}) and not packages.installed_name(value)
    if isinstance(value, type | types.ModuleType) or objects.is_value(value):
        return False
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    is_plain = libraries.is_core(type(value).__module__) and type(value) is not types.SimpleNamespace
    is_generator = type(value).__module__.startswith("numpy.random")
    return is_generator or not (is_frozen or is_plain or type(value).__module__ == "builtins" or _is_named(value))


def _is_named(value: Any) -> bool:
    return bool(recipes.singleton_name(value) or recipes.ambient(value))


def require_unshared(
    convention: CallingConvention,
    writes: list[Write],
    known: Sequence[Any],
    imported: Sequence[Any],
    holder_of: Callable[[Any, bool], Any],
) -> list[Any]:
    """Raises `Fallback` unless all that comes back as a copy, and can change, was made by this trace and is its alone.

    `imported` is what the user's modules hold that the trace imported. `holder_of` names the installed variable that
    holds an object, if any. Returns all that comes back as a copy.
    """
    graph = CopyGraph(known)
    stored = [write.changed for write in writes if write.kind != "memo"]
    results = [result for write in writes if write.kind == "memo" for *_, result in write.changed]
    walks = graph.copied(convention.fields["host_callbacks"], convention.out_tree, stored), graph.copied(results)
    for walk in walks:
        addresses.require_none(walk)
    copied, memoised = (walk.objects for walk in walks)
    in_a_memo = set(map(id, memoised)).intersection(map(id, copied))
    in_a_module = set(map(id, imported))
    shared = sharing.first_shared([*copied, *memoised], known)
    for value in [*copied, *memoised]:
        if subject := holder_of(value, True):
            owner = str(Guard("state", subject, ""))
        elif id(value) in in_a_memo and can_change(value):
            owner = "an lru_cache"
        elif id(value) in in_a_module and can_change(value):
            owner = "a module"
        elif value is shared:
            owner = "another object"
        else:
            continue
        raise Fallback(Code.CANNOT_RETURN, f"it would be a copy of the {type(value).__name__} that {owner} holds")
    return copied


def outline(convention: CallingConvention, writes: list[Write], known: Sequence[Any]) -> frozenset[str]:
    """Enough of all that a trace gave to tell whether one in another process gave it too. Raises `Fallback`."""
    graph, callbacks = CopyGraph(known), list(convention.fields["host_callbacks"])
    parts: list[tuple[str, Any]] = [("its output tree", convention.out_tree), ("its callbacks", callbacks)]
    parts.append(("its constants", convention.results_depend_on()))
    for target, kind, changed, _ in writes:
        if target is not None and kind != "memo":
            items = changed.items() if type(changed) is dict else enumerate(changed)
            parts += [("its writes", (target, kind, item[1] if kind == "set" else item)) for item in items]
    return frozenset(f"{label}:{fingerprint(graph, {label: value}).digest}" for label, value in parts)
