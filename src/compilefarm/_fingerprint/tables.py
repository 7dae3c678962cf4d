"""Large dicts, lists and tuples of plain values, such as a vocabulary. C code packs them, so no walk goes inside."""

import functools
import itertools
import marshal
from typing import Any

import numpy as np

_SHORTEST, _DEEPEST = 256, 4
_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])
_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLefdFD")
_WITHOUT_REFERENCES = 2  # The last version of `marshal` whose bytes do not depend on which objects are shared.

_KINDS = dict, list, tuple


def packed(value: Any) -> bytes | None:
    """None unless it is a table. Nothing inside one can change, so only the table itself has an identity."""
    if type(value) not in _KINDS or len(value) < _SHORTEST:
        return None
    columns = [_column(list(part)) for part in ((value, value.values()) if type(value) is dict else (value,))]
    return None if None in columns else marshal.dumps((_KINDS.index(type(value)), *columns), _WITHOUT_REFERENCES)


def _column(items: list[Any]) -> Any:
    kinds, level = set(map(type, items)), items
    if len(kinds) == 1 and (kind := type(items[0])) in _SCALARS:
        return np.dtype(kind).char, np.array(items).tobytes()
    for _ in range(_DEEPEST):
        if kinds <= _PLAIN:
            return items
        if not kinds <= {tuple, *_PLAIN}:
            break
        level = list(itertools.chain.from_iterable(item for item in level if type(item) is tuple))
        kinds = set(map(type, level))
    return None


def unpacked(data: bytes) -> Any:
    table = _unpacked(data)
    return table if type(table) is tuple else table.copy()


@functools.lru_cache(maxsize=8)
def _unpacked(data: bytes) -> Any:
    """Once for all the jobs that a worker takes."""
    number, *stored = marshal.loads(data)
    columns = [column if type(column) is list else np.frombuffer(column[1], column[0]) for column in stored]
    return dict(zip(*columns, strict=True)) if _KINDS[number] is dict else _KINDS[number](columns[0])
