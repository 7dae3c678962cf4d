"""One object of a graph, and how plain values are spelled in it."""

import struct
from collections.abc import Callable, Iterable
from typing import Any

_INLINE_LENGTH, _INLINE_DEPTH = 8, 3
ATOMS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    type(...): lambda _: b"E",
    type(NotImplemented): lambda _: b"U",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"f" + struct.pack("<d", value),
    complex: lambda value: b"c" + struct.pack("<dd", value.real, value.imag),
    bytes: lambda value: b"b%d:%s" % (len(value), value),
    str: lambda value: b"s%d:%s" % (len(value), value.encode(errors="surrogatepass")),
}


class Node:
    """An object's own content, hashed, and the objects that it holds."""

    __slots__ = (
        "children",
        "content",
        "head",
        "label",
        "name",
        "narrowed",
        "numbered",
        "package",
        "tracked",
        "unkeyed",
        "value",
    )

    def __init__(self, value: Any) -> None:
        self.value = self.numbered = value
        self.narrowed: Any = None
        self.unkeyed: list[tuple[str, str]] = []  # By topic, what counts only if tracing asks for it.
        self.children: list[Any] = []
        self.tracked = True  # Whether it matters that two references are to the same object.
        self.package: str | None = None
        # A named node starts a part of its own. The name counts in the key; the label is only for people.
        self.name: str | None = None
        self.label = ""
        self.content: list[bytes] = []
        self.head = b""

    def add(self, *values: Any) -> None:
        self._add(values, _INLINE_DEPTH)

    def _add(self, values: tuple[Any, ...], depth: int) -> None:
        write = self.content.append
        for value in values:
            if encode := ATOMS.get(type(value)):
                write(encode(value))
            elif type(value) is tuple and depth and len(value) <= _INLINE_LENGTH:  # Cheaper than a node of its own.
                write(b"(")
                self._add(value, depth - 1)
                write(b")")
            else:
                write(b"@")
                self.children.append(value)

    def add_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        self.content.append(b"{")
        for key, value in items:
            # Wrappers copy `__module__` into their attributes, and it depends on how the file was run.
            self.add(key, None if type(key) is type(value) is str and key == "__module__" else value)
        self.content.append(b"}")
