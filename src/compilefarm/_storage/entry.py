"""One file of the cache: a version, a checksum, a JSON header and a compressed body. See internals/formats.md."""

import contextlib
import json
import mmap
import struct
import sys
import threading
from typing import Any, NamedTuple

import zstandard

from .._digest import Hasher
from .._format import ENTRY_VERSION as VERSION

_LARGE = 16 << 20
_MAGIC = b"CFARM\n"
_PREFIX = struct.Struct("<6sH16sI")


class Damaged(ValueError):
    pass


class _Codecs(threading.local):
    """Making one takes longer than using it on a small entry."""

    def __init__(self) -> None:
        self.compress, self.decompress = zstandard.ZstdCompressor(1).compress, zstandard.ZstdDecompressor().decompress


_codecs = _Codecs()


class Entry(NamedTuple):
    header: dict[str, Any]
    packed: bytes

    @staticmethod
    def of(header: dict[str, Any], body: bytes = b"") -> "Entry":
        return Entry(header, _codecs.compress(body))

    def body(self) -> bytes:
        return _codecs.decompress(self.packed)

    def set_aside(self) -> "Entry":
        """The same, with a large body in a nameless file, for an entry that is kept and seldom read."""
        if len(self.packed) > _LARGE and sys.platform != "win32":
            import tempfile

            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                file.write(self.packed)
                file.flush()
                mapped: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return Entry(self.header, mapped)
        return self

    def encode(self) -> bytes:
        header = json.dumps(self.header).encode()
        return _PREFIX.pack(_MAGIC, VERSION, _checksum(header, self.packed), len(header)) + header + self.packed

    @staticmethod
    def decode(data: bytes) -> "Entry":
        if len(data) < _PREFIX.size:
            raise Damaged("it is cut short")
        magic, version, checksum, length = _PREFIX.unpack_from(data)
        if (magic, version) != (_MAGIC, VERSION):
            raise Damaged(f"it is not an entry of format {VERSION}")
        header, packed = data[_PREFIX.size : _PREFIX.size + length], data[_PREFIX.size + length :]
        if len(header) != length or checksum != _checksum(header, packed):
            raise Damaged("its checksum does not match")
        return Entry(json.loads(header), packed)


def _checksum(header: bytes, packed: bytes) -> bytes:
    hasher = Hasher(struct.pack("<I", len(header)) + header)
    hasher.update(packed)
    return hasher.digest()
