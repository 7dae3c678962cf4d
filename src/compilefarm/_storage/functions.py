"""Calling conventions by function key. A key has a few slots, one for each set of dependencies seen with it."""

from collections.abc import Callable, Iterator

from .entry import Entry
from .store import Store

KIND = "functions"
PAGES = "state"
_SLOTS = 8


def _slots(key: str) -> list[str]:
    return [f"{key}-{slot}" for slot in range(_SLOTS)]


def entries(store: Store, key: str) -> Iterator[tuple[str, Entry]]:
    for slot in _slots(key):
        if entry := store.read(KIND, slot):
            yield slot, entry


def page_reader(store: Store) -> Callable[[str], bytes | None]:
    def read(name: str) -> bytes | None:
        entry = store.read(PAGES, name)
        store.touch(PAGES, name)
        return entry and entry.body()

    return read


def add(store: Store, key: str, entry: Entry, is_first: bool = False) -> None:
    """Take the slot with the same dependencies, or the first free one, or the least recently used."""

    def is_available(slot: str) -> bool:
        held = store.read(KIND, slot)
        return held is None or held.header["dependencies"] == entry.header["dependencies"]

    slots = _slots(key)[: 1 if is_first else None]
    slot = next(filter(is_available, slots), None) or min(slots, key=lambda slot: store.last_used(KIND, slot))
    store.write(KIND, slot, entry)
