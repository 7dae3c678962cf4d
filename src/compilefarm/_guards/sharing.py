"""Objects that keep their contents in one place, as `args` and `vars(args)` do, or an array and its view.

Their copies each have a place of their own, so a write to one copy does not show in the other.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._digest import digest
from .._fingerprint import recipes
from .._fingerprint.bindings import Binding
from .guard import Guard

_VIEWING = np.ndarray, np.void


def _dicts_of(value: Any) -> list[Any]:
    if type(value) is Binding:
        return [] if value.owner is None else [value.owner]
    return [recipes.real_dict(recipes.attributes(value)), *[value] * issubclass(type(value), dict)]


def _memory_of(value: Any) -> Any:
    """The object that owns an array's memory. Any other object stands for itself."""
    inner = value.obj if type(value) is memoryview else value.base if issubclass(type(value), _VIEWING) else None
    return value if inner is None else _memory_of(inner)


def _groups(objects: Sequence[Any], with_memory: bool) -> Iterable[list[int]]:
    """The places of the objects that share something. An object that is its own `__dict__` is listed twice."""
    found: dict[int, tuple[Any, list[int]]] = {}
    for place in {id(value): place for place, value in enumerate(objects)}.values():
        value = objects[place]
        has_memory = with_memory and issubclass(type(value), np.ndarray | bytearray)
        for shared in (*_dicts_of(value), *[_memory_of(value)] * has_memory):
            found.setdefault(id(shared), (shared, []))[1].append(place)
    return (places for _, places in found.values() if len(places) > 1)


def guards(objects: list[Any], written: Iterable[int | None]) -> list[Guard]:
    """One that holds while no more and no fewer objects share the contents of those that a trace wrote to."""
    subject = " ".join(str(place) for place in written if place is not None)
    return [Guard("sharing", subject, observe(objects, subject))] if subject else []


def observe(objects: list[Any], subject: str) -> str:
    written = {id(objects[int(place)]) for place in subject.split()}
    return digest(str([group for group in _groups(objects, False) if any(id(objects[at]) in written for at in group)]))


def first_shared(copied: list[Any], known: Sequence[Any]) -> Any:
    """One of the objects that are to be copied, if it shares its contents with any other."""
    copied = [each for each in copied if type(each) is not Binding]  # A variable is never copied.
    groups = _groups([*copied, *known], True) if copied else ()
    return next((copied[min(group)] for group in groups if min(group) < len(copied)), None)
