"""Calling conventions by function key. A key has a few slots, one for each set of guards seen with it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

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


class Pages(dict[str, Entry]):
    """Those that workers have sent, by name."""

    def __init__(self) -> None:
        self._stored: set[tuple[Store, str]] = set()

    def reader(self, store: Store) -> Callable[[str], bytes | None]:
        stored = page_reader(store)
        return lambda name: self[name].body() if name in self else stored(name)

    def put(self, names: Iterable[str], store: Store) -> None:
        for name in names:
            if (store, name) not in self._stored and name in self:
                self._stored.add((store, name))
                store.write(PAGES, name, self[name])


def _conditions(entry: Entry) -> tuple[Any, ...]:
    return sorted(map(tuple, entry.header["guards"])), bool(entry.header.get("only_for_plain_jit"))


def add(store: Store, key: str, entry: Entry, is_first: bool = False) -> None:
    """Take the slot with the same guards, or the first free one, or the least recently used."""

    def is_available(slot: str) -> bool:
        held = store.read(KIND, slot)
        return held is None or _conditions(held) == _conditions(entry)

    slots = _slots(key)[: 1 if is_first else None]
    slot = next(filter(is_available, slots), None) or min(slots, key=lambda slot: store.last_used(KIND, slot))
    store.write(KIND, slot, entry)
