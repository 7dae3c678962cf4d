"""The functions that recipes call to make an object again. Stored pickles name them, so they keep their names."""

import contextvars
import functools
import io
import logging
import sys
import threading
import typing
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from .. import _process
from . import packages


def same(value: Any) -> Any:
    return value


def blank(cls: type, base: Any, *value: Any) -> Any:
    """An instance on which none of its class's code has run."""
    return base.__new__(cls, *value)


def fill(instance: Any, state: tuple[Any, ...]) -> None:
    base, contents, attributes, slots = state
    for name, value in slots.items():
        _slot(type(instance), name).__set__(instance, value)
    if attributes:
        base.__getattribute__(instance, "__dict__").update(attributes)
    if contents is not None:
        base.clear(instance)
        if issubclass(base, dict):
            for key, value in contents.items():
                base.__setitem__(instance, key, value)
        else:
            (base.extend if base is list else base.update)(instance, contents)


def set_state(instance: Any, states: tuple[Any, Any, dict[str, Any]]) -> None:
    """Do as unpickling would, and then put back the attributes that it leaves out."""
    state, setter, attributes = states
    if state is not None and (setter := setter or getattr(type(instance), "__setstate__", None)):
        setter(instance, state)
    elif state is not None:
        for part in state if type(state) is tuple else [state]:
            attributes = (part or {}) | attributes
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def _slot(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))


class _InOrder:
    """A set that iterates as it did in the process it came from, which had another hash seed."""

    order: list[Any]

    def __iter__(self) -> Iterator[Any]:
        present: Any = super().__iter__()  # type: ignore[misc]
        return iter(dict.fromkeys([*(item for item in self.order if item in self), *present]))

    def __repr__(self) -> str:
        items = f"{{{', '.join(map(repr, self))}}}" if list(self) else ""
        return f"frozenset({items})" if isinstance(self, frozenset) else items or "set()"


def _noting(name: str) -> Any:
    def operation(self: Any, *others: Any) -> Any:
        made = getattr(super(_InOrder, self), name)(*others)
        for listener in on_new_set if made is not NotImplemented and len(made) > 1 else ():
            listener(sys._getframe(1))
        return made

    return operation


# In a worker, these are told the frame in which such a set gives rise to another, whose order is the worker's own.
on_new_set: list[Callable[[FrameType], None]] = []
for _name in "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__ copy".split():  # noqa: SIM905
    setattr(_InOrder, _name, _noting(_name))


class OrderedSet(_InOrder, set[Any]):
    pass


class OrderedFrozenSet(_InOrder, frozenset[Any]):
    pass


def ordered_set(frozen: bool, items: Iterable[Any]) -> Any:
    order = list(items)
    usual = frozenset(order) if frozen else set(order)
    is_watched = on_new_set and not all(type(item) in (int, float, bool) for item in order)
    if not is_watched and list(map(id, usual)) == list(map(id, order)):
        return usual
    ordered = OrderedFrozenSet(order) if frozen else OrderedSet(order)
    ordered.order = order
    return ordered


def logger(level: int, disabled: bool, name: str = "") -> logging.Logger:
    found = logging.getLogger(name)
    if _process.is_worker:
        found.setLevel(level)
        found.disabled = disabled
    return found


def standard_stream(name: str) -> Any:
    return getattr(sys, name)


class Sink(io.StringIO):
    """Stands for a file that is open for writing. If tracing uses it, the job is traced where the file is."""

    def _note_use(self, *_: Any) -> Any:
        return self.write("used")

    flush = tell = seek = truncate = fileno = close = _note_use


def lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def memoised(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def single_dispatch(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for cls, implementation in registry.items():
        function.register(cls, implementation)
    return function


def context_variable(name: str, *value: Any) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=value[0]) if value else contextvars.ContextVar(name)


def type_variable(kind: str, name: str, *value: Any) -> Any:
    return getattr(typing, kind)(name, *value)


def new(module: str, factory: str) -> Any:
    return packages.lookup(module, factory)()
