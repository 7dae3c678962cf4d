"""Pytree registrations, read from one process and repeated in another."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from . import private

_KEYS_NOT_KNOWN = "a key path was asked of {}, and JAX does not reveal how that class names its children"


def registration(cls: type) -> tuple[Any, ...] | None:
    """`("fields", data, meta)` for a registered dataclass, `("functions", flatten, unflatten)` for other nodes."""
    entry = private.registrations.get(cls)
    if entry is None:
        return None
    flatten = entry.to_iter
    captured = _captured_by(flatten)
    if "meta_fields" in captured:
        return "fields", captured["data_fields"], captured["meta_fields"]
    return "functions", flatten, entry.from_iter


def _captured_by(function: Any) -> dict[str, Any]:
    """The closure of a function that JAX made while registering a class."""
    if getattr(function, "__globals__", None) is not vars(private.tree_util) or not function.__closure__:
        return {}
    return {
        name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
    }


class HeldRegistration:
    """Stands in for JAX's registries, which take a class only once, while a library's hooks see a half-made class."""

    flatten_with_keys: Any = None

    def register_node(self, cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any = None) -> None:
        self.flatten_with_keys = flatten_with_keys

    def register_dataclass_node(self, cls: type, data: Any, meta: Any) -> None:
        pass


@contextlib.contextmanager
def holding_registrations() -> Iterator[HeldRegistration]:
    real, held, before = private.registries, HeldRegistration(), set(private.registrations)
    private.tree_util._all_registries = (held,)
    try:
        yield held
    finally:
        private.tree_util._all_registries = real
        for cls in private.registrations.keys() - before:
            del private.registrations[cls]


def register(cls: Any, how: tuple[Any, ...], held: HeldRegistration, doubt: Callable[[str], None]) -> None:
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


def _guess_keys(cls: type, flatten: Any, doubt: Callable[[str], None]) -> Any:
    """Number the children, as JAX does by default. That is harmless while JAX only wants names for its messages."""

    def flatten_with_keys(node: Any) -> Any:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("jax._src.tree_util", "jax._src.tree"):
            caller = caller.f_back
        if not caller.f_globals.get("__name__", "").startswith("jax."):
            doubt(_KEYS_NOT_KNOWN.format(cls.__qualname__))
        children, data = flatten(node)
        return [(jax.tree_util.FlattenedIndexKey(i), child) for i, child in enumerate(children)], data

    return flatten_with_keys
