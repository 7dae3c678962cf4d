"""Keeps the cache under its cap, least recently used first, without listing it after every write.

Each write appends its size to a ledger, and when the sum passes the cap, we look. NFS can lose an append, so we also
look after a tenth of the cap has been written, and after an hour.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._unmocked import open, os, time

KINDS = ("programs", "functions", "state", "history")
_OURS = re.compile(r"[0-9a-f]{32}(-\d)?(?P<unfinished>\.[0-9a-f]{16}\.tmp)?")
_LEDGER, _LAST_COUNT = "usage", "counted"
_COUNTED = b" counted\n"
_LONGEST_LEDGER = 1 << 18
_ABANDONED_AFTER = _RECOUNT_AFTER = 3600
# Evicting a little more than is needed keeps a full cache from being listed on every write.
_HEADROOM = 0.9


class File(NamedTuple):
    used: float
    size: int
    kind: str
    path: str
    unfinished: bool


def files(root: str) -> Iterator[File]:
    """Our own files and no others. Links are never followed."""
    for kind in KINDS:
        for shard in _listing(os.path.join(root, kind)):
            for item in _listing(shard.path) if len(shard.name) == 2 and shard.is_dir(follow_symlinks=False) else ():
                match = _OURS.fullmatch(item.name)
                with contextlib.suppress(OSError):
                    if match and item.is_file(follow_symlinks=False):
                        stat = item.stat()
                        yield File(stat.st_mtime, stat.st_size, kind, item.path, bool(match["unfinished"]))


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as items:
            return list(items)
    except OSError:
        return []


def note_write(root: str, size: int) -> None:
    _append(root, b"%d\n" % size, 0)


def _append(root: str, line: bytes, flags: int, name: str = _LEDGER) -> None:
    flags |= os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    descriptor = os.open(os.path.join(root, name), flags, 0o600)
    try:
        os.write(descriptor, line)
    finally:
        os.close(descriptor)


def may_exceed(root: str, cap: int) -> bool:
    try:
        with open(os.path.join(root, _LEDGER), "rb") as file:
            ledger = file.read(_LONGEST_LEDGER)
        total = len(ledger) + sum(map(int, ledger.replace(_COUNTED, b"\n").split()))
        written = sum(map(int, ledger.partition(_COUNTED)[2].split()))
        age = abs(time.time() - os.stat(os.path.join(root, _LAST_COUNT)).st_mtime)
    except (OSError, ValueError):
        return True
    is_old = written > cap * (1 - _HEADROOM) or age > _RECOUNT_AFTER or len(ledger) == _LONGEST_LEDGER
    return total > cap or is_old or _COUNTED not in ledger


def evict(root: str, size: float, unused_since: float = 0) -> list[File]:
    """Remove the least recently used files until the rest fit in `size`. A reader keeps a file that it has open."""
    _append(root, b"", os.O_TRUNC)  # Writes made during the count may be counted twice, but never not at all.
    found = sorted(files(root))
    total, removed = sum(file.size for file in found), []
    for file in found:
        due = (
            file.used < time.time() - _ABANDONED_AFTER if file.unfinished else total > size or file.used < unused_since
        )
        if due:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
                removed.append(file)
            total -= file.size
    _append(root, b"%d%s" % (total, _COUNTED), 0)
    _append(root, b"\n", os.O_TRUNC, _LAST_COUNT)
    return removed


def enforce(root: str, cap: int) -> None:
    if may_exceed(root, cap):
        evict(root, cap * _HEADROOM)
