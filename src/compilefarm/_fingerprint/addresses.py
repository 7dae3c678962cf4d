"""Finds the results of `id` among what a walk has described. In another process they would stand for nothing.

Installed code is free to call `id`, since it mostly does so to tell objects apart during one call. If it keeps the
answers, as numbers or within strings, a copy of its object behaves unlike the original.
"""

import gc
import re
from collections.abc import Container, Iterator

from .._reasons import Code, Fallback
from .nodes import ATOMS, Node
from .recipes import type_name
from .walk import Fingerprint

_SAMPLES = id(object()), id(type("Large", (), {}))  # Python keeps small and large objects far apart.
_POSSIBLE = range(min(_SAMPLES) // 16 * 8, 2 * max(_SAMPLES), 8)
_DIGITS = re.compile(rb"[\da-fA-F]{%d,}" % len(f"{_POSSIBLE.start:x}"))
_LONGEST = 31  # Digits. Our own digests have 32.


def require_none(found: Fingerprint) -> None:
    """Raises `Fallback` if the walk met the address of a live object. No node is searched twice."""
    holders = {number: node for node in found.whole.values() for number in _numbers_in(node) if number in _POSSIBLE}
    if holders and (match := next(_live_objects_at(holders), None)):
        address, held = match
        raise Fallback(Code.COPY_DIFFERS, f"a {type(holders[address].value).__name__} holds the id() of a {held}")
    for node in found.whole.values():
        node.content = []


def _numbers_in(node: Node) -> Iterator[int]:
    """The long ones among its integers and within its strings, read as hexadecimal and as decimal."""
    if node.content[:1] == [ATOMS[str]("table")]:  # Only its digest is spelled.
        text = ascii(node.value).encode()
    else:
        text = b" ".join([piece for piece in node.content if piece.startswith((b"i", b"s"))])
    for digits in _DIGITS.findall(text):
        if len(digits) <= _LONGEST:
            yield int(digits, 16)
            yield from map(int, re.findall(rb"\d+", digits))


def _live_objects_at(wanted: Container[int]) -> Iterator[tuple[int, str]]:
    """The address and the type of each. The collector does not track every object, but it tracks what holds one."""
    for tracked in gc.get_objects():
        for live in tracked, *gc.get_referents(tracked):
            if id(live) in wanted:
                yield id(live), type_name(type(live))
