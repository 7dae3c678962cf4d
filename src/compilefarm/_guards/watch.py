"""Tells whether any of many objects has come to hold something else, far sooner than describing them again would."""

import gc
import itertools
import operator
import types
from collections.abc import Collection
from typing import Any

from .._fingerprint import recipes


class _Contents:
    """What each of a row of collections held. Their sizes show an item that has moved from one to the next."""

    def __init__(self) -> None:
        self._sizes, self._items = list[int](), list[Any]()

    def add(self, held: Collection[Any]) -> None:
        self._sizes.append(len(held))
        self._items += held

    def are(self, now: list[Collection[Any]]) -> bool:
        items = list(itertools.chain.from_iterable(now))
        return list(map(len, now)) == self._sizes and all(map(operator.is_, items, self._items))


class Watch:
    """It asks the garbage collector what an object holds, and looks itself for what the collector does not show."""

    def __init__(self) -> None:
        self._objects, self._in_objects = list[Any](), _Contents()
        self._views, self._in_views = list[Collection[Any]](), _Contents()
        self._filled_slots: list[tuple[Any, list[str]]] = []

    def add(self, holder: Any) -> None:
        kind = type(holder)
        # The collector leaves out keys that are strings, and in Python 3.13 all that an object's `__dict__` holds.
        for view in (dict.keys(holder), dict.values(holder)) if issubclass(kind, dict) else ():
            self._views.append(view)
            self._in_views.add(view)
        if kind is not dict:
            self._objects.append(holder)
            self._in_objects.add(gc.get_referents(holder))
            # Nor does it say which slot a value is in, which matters if one is empty.
            filled = list(recipes.slots(holder))
            members = (member for cls in kind.__mro__ for member in vars(cls).values())
            if filled and len(filled) < operator.countOf(map(type, members), types.MemberDescriptorType):
                self._filled_slots.append((holder, filled))

    def is_current(self) -> bool:
        return (
            self._in_views.are(self._views)
            and self._in_objects.are(list(map(gc.get_referents, self._objects)))
            and all(list(recipes.slots(holder)) == filled for holder, filled in self._filled_slots)
        )
