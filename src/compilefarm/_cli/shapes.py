"""Arrays written as `dtype[shape]`."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_MOST_AXES = 64
_ARRAY = re.compile(r"\s*+(\w++)\s*+\[([^\[\]]*+)\]\s*+")
_KINDS = [
    (["float", "f"], [16, 32, 64]),
    (["bfloat", "bf"], [16]),
    (["int", "i", "s"], [8, 16, 32, 64]),
    (["uint", "u"], [8, 16, 32, 64]),
    (["complex", "c"], [64, 128]),
]
DTYPES = {f"{name}{bits}": f"{names[0]}{bits}" for names, sizes in _KINDS for name in names for bits in sizes}
DTYPES |= {"bool": "bool", "key": "key"}


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(word[:100].strip().lower(), list(known), n=1, cutoff=0.6)
    return f"Did you mean {close[0]!r}?" if close else otherwise


def canonical(name: str) -> str:
    """A name as Python would read it, however its accents were typed."""
    return unicodedata.normalize("NFKC", name).strip()


def parse(text: str, variables: Mapping[str, Any]) -> Array:
    """Raises ValueError, with the cause and the remedy."""
    match = _ARRAY.fullmatch(canonical(text))
    if match is None:
        raise ValueError(f"{text[:60]!r} is not an array. Write one like 'f32[8, 128]', or make the argument static.")
    name = str(variables[match[1]]) if match[1] in variables else match[1]
    dtype = DTYPES.get(name.strip().lower())
    if dtype is None:
        raise ValueError(
            f"{name[:60]!r} is not a dtype. {suggestion(name, DTYPES, 'Use one such as f32, i32 or bool.')}"
        )
    axes = [axis.strip() for axis in match[2].split(",")]
    if not axes[-1]:
        axes.pop()
    if len(axes) > _MOST_AXES:
        raise ValueError(f"an array has {len(axes)} axes, and the limit is {_MOST_AXES}.")
    return Array(dtype, tuple(_size(axis, variables) for axis in axes))


def _size(axis: str, variables: Mapping[str, Any]) -> int:
    if axis in variables:
        if type(size := variables[axis]) is not int or not 0 <= size < 10**18:
            raise ValueError(f"{axis} is {str(size)[:60]!r} in the sweep, which is not a size. Give whole numbers.")
        return size
    if not re.fullmatch(r"[0-9](_?[0-9]){0,17}", axis):
        remedy = suggestion(axis, variables, "Give a whole number, or list the name under sweep.")
        raise ValueError(f"{axis[:60]!r} is not a size or a name in the sweep. {remedy}")
    return int(axis)
