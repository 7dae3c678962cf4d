"""What a trace writes to the walk's objects. A worker finds it and takes it back, and the caller repeats it."""

import contextlib
import importlib
import operator
import os
import types
from typing import Any, NamedTuple

import numpy as np

from .._fingerprint import packages, recipes
from .._fingerprint.bindings import ABSENT, Binding
from .._process import raw_environment
from . import memos

_BY_VALUE = (bool, int, float, complex, str, bytes)


class Write(NamedTuple):
    """Stored calling conventions hold these as plain tuples."""

    target: Any  # None for the process: its environment, or its imports.
    kind: str  # The part of the target, as in `_parts`.
    changed: Any  # A dict of new values; or for a list and a set, what was added.
    removed: tuple[Any, ...] = ()  # Keys or items.


def _parts(target: Any) -> dict[str, Any]:
    """A shallow copy of each part of an object that can be written to."""
    if target is None:
        return {"items": dict(raw_environment())}
    kind = type(target)
    if kind is Binding:
        return {} if target.owner is None else {"variable": _only(target.name, target.owner.get(target.name, ABSENT))}
    if kind is types.CellType:
        with contextlib.suppress(ValueError):
            return {"cell": {"cell_contents": target.cell_contents}}
        return {"cell": {}}
    if issubclass(kind, type):
        return {} if packages.installed_name(target) else {"class": recipes.class_namespace(target)}
    if issubclass(kind, types.ModuleType):
        return {}
    parts: dict[str, Any] = {"attributes": recipes.attributes(target) | recipes.slots(target)}
    if issubclass(kind, np.ndarray):
        parts["flags"] = {"WRITEABLE": target.flags.writeable}
    for base, name in (dict, "items"), (list, "list"), (set, "set"):
        if issubclass(kind, base):
            parts[name] = _copy_of(target) if base is dict else list(base.__iter__(target))
    return parts


def _copy_of(table: dict[Any, Any]) -> dict[Any, Any]:
    return table.copy() if type(table) is dict else dict(dict.items(table))


def _only(name: str, value: Any) -> dict[str, Any]:
    return {} if value is ABSENT else {name: value}


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _BY_VALUE and repr(old) == repr(new))


def _difference(target: Any, kind: str, old: Any, new: Any) -> Write | None:
    if kind == "list":
        kept = len(old) <= len(new) and all(map(operator.is_, old, new))
        added = new[len(old) :]
        return Write(target, "whole list", new) if not kept else Write(target, kind, added) if added else None
    if kind == "set":
        before, after = set(old), set(new)
        return None if before == after else Write(target, kind, list(after - before), tuple(before - after))
    if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())) and list(old) == list(new):
        return None
    changed = {key: value for key, value in new.items() if not _is_same(old.get(key, ABSENT), value)}
    removed = tuple(key for key in old if key not in new)
    if target is None:
        changed, removed = (
            {os.fsdecode(k): os.fsdecode(v) for k, v in changed.items()},
            tuple(map(os.fsdecode, removed)),
        )
    return Write(target, kind, changed, removed) if changed or removed else None


class Journal:
    """Made before a trace."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects
        self._before = [(target, _parts(target)) for target in {id(o): o for o in [None, *objects]}.values()]

    def writes(self) -> list[Write]:
        found = (
            (target, kind, before[kind], now) for target, before in self._before for kind, now in _parts(target).items()
        )
        return [write for each in found if (write := _difference(*each))]

    def take_back(self) -> list[Write]:
        """What has been written since, which this undoes. A walk then shows whether anything else has changed."""
        writes, undoing = [], []
        for target, before in self._before:
            for kind, now in _parts(target).items():
                if write := _difference(target, kind, before[kind], now):
                    writes.append(write)
                    undoing.append(_difference(target, kind, now, before[kind]))
        replay(filter(None, undoing))
        # Several bindings may stand for one variable, and that does no harm, since they write the same.
        return writes


def take_memos(objects: list[Any]) -> list[Write]:
    """What the user's `lru_cache`s hold, which this empties."""
    found = [Write(each, "memo", calls) for each in objects if memos.is_memoised(each) and (calls := memos.calls(each))]
    for write in found:
        write.target.cache_clear()
    return found


def replay(writes: Any) -> None:
    for target, kind, changed, removed in writes:
        if kind == "imports":
            for name in changed:
                importlib.import_module(name)
        elif kind == "memo":
            memos.fill(target, changed)
        elif kind == "whole list":
            list.__setitem__(target, slice(None), changed)
        elif kind == "list":
            list.extend(target, changed)
        elif kind == "set":
            set.difference_update(target, removed)
            set.update(target, changed)
        else:
            for key in removed:
                with contextlib.suppress(KeyError, AttributeError):
                    _put(target, kind, key, ABSENT)
            for key, value in changed.items():
                _put(target, kind, key, value)


def _put(target: Any, kind: str, key: Any, value: Any) -> None:
    """No code of the user's runs: whatever a `__setattr__` or a `__setitem__` did is among the writes already."""
    owner: Any
    is_slot = kind == "attributes" and type(getattr(type(target), key, None)) is types.MemberDescriptorType
    if kind in ("class", "cell") or is_slot:
        owner = type if kind == "class" else object
        owner.__delattr__(target, key) if value is ABSENT else owner.__setattr__(target, key, value)
        return
    if kind == "flags":
        holder = target.flags
    elif kind == "items":
        holder = os.environ if target is None else target
    else:
        holder = target.owner if kind == "variable" else recipes.attributes(target)
    owner = next(base for base in type(holder).__mro__ if holder is os.environ or not recipes.is_python_class(base))
    owner.__delitem__(holder, key) if value is ABSENT else owner.__setitem__(holder, key, value)


def touched(writes: Any) -> list[Any]:
    return [write[0] for write in writes]
