"""Pytree registrations, read from one process and repeated in another."""

import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._reasons import Code, Reason
from . import capabilities, private

_HEAP_TYPE = 1 << 9

# A registration never changes, and JAX keeps its class alive.
_listings: dict[type, tuple[Any, ...]] = {}
_registrations: dict[type, tuple[Any, ...]] = {}


def is_node(cls: type) -> bool:
    """Whether a class is registered. A named tuple is a node without being so."""
    return jax.tree_util.is_tree_node(cls) and (not hasattr(cls, "_fields") or _listed(cls) is not None)


def registration(cls: type) -> tuple[Any, ...] | None:
    """`("fields", data, meta)` for a registered dataclass, `("functions", flatten, unflatten)` for other nodes."""
    if not is_node(cls):
        return None
    if lacking := capabilities.lacking("user_pytrees"):
        raise TypeError(str(lacking))
    if cls not in _registrations:
        listed = _listed(cls) or ()
        is_dataclass = all(isinstance(name, str) for name in listed)
        count = _count_data_fields(cls, listed) if is_dataclass else 0
        _registrations[cls] = ("fields", listed[:count], listed[count:]) if is_dataclass else ("functions", *listed)
    return _registrations[cls]


def functions_of(cls: type) -> tuple[Any, ...]:
    """The functions that flatten and rebuild a class, if it was registered with any."""
    listed = _listed(cls) if is_node(cls) and not capabilities.why_not("user_pytrees") else None
    return tuple(filter(callable, listed or ()))


def _listed(cls: type) -> tuple[Any, ...] | None:
    """JAX has no way to read a registration back, but it must tell the garbage collector what it holds.

    That list has each class twice, and then its two functions, or its data fields followed by its static ones.
    """
    if cls not in _listings:
        _read_listings(len(gc.get_referents(jax.tree_util.default_registry)))
    return _listings.get(cls)


@functools.lru_cache(maxsize=1)
def _read_listings(length: int) -> None:
    held = gc.get_referents(jax.tree_util.default_registry)
    starts = [at for at in range(len(held) - 1) if held[at] is held[at + 1] and isinstance(held[at], type)]
    _listings.update((held[at], tuple(held[at + 2 : end])) for at, end in itertools.pairwise([*starts, len(held)]))


def _count_data_fields(cls: Any, names: tuple[str, ...]) -> int:
    if not names:
        return 0
    if inspect.isabstract(cls):  # It has no instances, so the answer only has to be the same in every process.
        notes = [getattr(getattr(cls, "__dataclass_fields__", {}).get(name), "metadata", {}) for name in names]
        return sum(note.get("pytree_node", True) and not note.get("static") for note in notes)
    blank = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE).__new__(cls)
    for name in names:
        object.__setattr__(blank, name, None)
    return len(list(jax.tree_util.flatten_one_level(blank)[0]))


def _captured_by(function: Any) -> dict[str, Any]:
    """The closure of a function that JAX made while registering a class."""
    if getattr(function, "__module__", None) != jax.tree_util.default_registry.__module__ or not function.__closure__:
        return {}
    return {
        name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
    }


class HeldRegistration:
    """Stands in for JAX's registries, which take a class only once, while a library's hooks see a half-made class."""

    def __init__(self) -> None:
        self.flatten_with_keys: Any = None
        self._thread = threading.get_ident()

    def register_node(self, cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any = None) -> None:
        for registry in self._real():
            registry.register_node(cls, flatten, unflatten, flatten_with_keys)
        if not self._real():
            self.flatten_with_keys = flatten_with_keys

    def register_dataclass_node(self, cls: type, data: Any, meta: Any) -> None:
        for registry in self._real():
            registry.register_dataclass_node(cls, data, meta)

    def _real(self) -> Any:
        """Another thread's registrations are none of ours, and go through."""
        return () if threading.get_ident() == self._thread else private.registries


@contextlib.contextmanager
def holding_registrations() -> Iterator[HeldRegistration]:
    held = HeldRegistration()
    if capabilities.why_not("user_pytrees"):  # Then no registered class travels, and there is nothing to hold.
        yield held
        return
    private.replace("registries", (held,))
    try:
        yield held
    finally:
        private.replace("registries", private.registries)


def register(cls: Any, how: tuple[Any, ...], held: HeldRegistration, doubt: Callable[[Reason], None]) -> None:
    """Repeat a registration. `doubt` is called if a later use of the class may differ from the original's."""
    kind, first, second = how
    if kind == "fields":
        dropped = getattr(cls, "__dataclass_fields__", {}).keys() - {*first, *second}
        jax.tree_util.register_dataclass(cls, first, second, drop_fields=tuple(dropped))
        return
    if isinstance(first, operator.methodcaller):
        with_keys = getattr(cls, "tree_flatten_with_keys", None)
    else:
        with_keys = (
            _captured_by(first).get("flatten_with_keys") or held.flatten_with_keys or _guess_keys(cls, first, doubt)
        )
    jax.tree_util.register_pytree_node(cls, first, second, with_keys)


def _guess_keys(cls: type, flatten: Any, doubt: Callable[[Reason], None]) -> Any:
    """Number the children, as JAX does by default. That is harmless while JAX only wants names for its messages."""

    def flatten_with_keys(node: Any) -> Any:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("jax._src.tree_util", "jax._src.tree"):
            caller = caller.f_back
        if not caller.f_globals.get("__name__", "").startswith("jax."):
            doubt(Reason(Code.KEY_PATHS, cls.__qualname__))
        children, data = flatten(node)
        return [(jax.tree_util.FlattenedIndexKey(i), child) for i, child in enumerate(children)], data

    return flatten_with_keys
