"""Calling conventions by function key. A key has a few slots, one for each set of dependencies seen with it."""

from collections.abc import Callable

from .._keys.dependencies import Dependencies
from .entry import Entry
from .store import Store

KIND = "functions"
_SLOTS = 8


def _slots(key: str) -> list[str]:
    return [f"{key}-{slot}" for slot in range(_SLOTS)]


def find(store: Store, key: str, broken: Callable[[Dependencies], str | None]) -> Entry | str | None:
    """The entry whose dependencies hold, or else a dependency that does not, if the key is known at all."""
    reason = None
    for slot in _slots(key):
        if entry := store.read(KIND, slot):
            reason = broken(entry.header["dependencies"])
            if reason is None:
                store.touch(KIND, slot)
                return entry
    return reason


def add(store: Store, key: str, entry: Entry) -> None:
    """Take the slot with the same dependencies, or the first free one, or the least recently used."""

    def is_available(slot: str) -> bool:
        held = store.read(KIND, slot)
        return held is None or held.header["dependencies"] == entry.header["dependencies"]

    slots = _slots(key)
    slot = next(filter(is_available, slots), None) or min(slots, key=lambda slot: store.last_used(KIND, slot))
    store.write(KIND, slot, entry)
