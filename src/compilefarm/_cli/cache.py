"""`compilefarm cache`. It imports no JAX, unpickles nothing, and touches only files that we name."""

import argparse
import os
import re
import time
from collections.abc import Iterator

from .._errors import UsageError, printable
from .._format import ENTRY_VERSION
from .._sizes import format_size, parse_size
from .._storage import eviction
from .._storage.entry import Damaged, Entry
from .._storage.store import CacheOption, Store, resolve_folder
from . import sharing

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *(s(?:ec|econd)?|m(?:in|inute)?|h(?:our)?|d(?:ay)?|w(?:eek)?)s?", re.ASCII)


def open_store(cache: CacheOption) -> Store:
    try:
        return Store(resolve_folder(cache))
    except (TypeError, ValueError) as error:
        raise UsageError(error) from error


def run(options: argparse.Namespace) -> int:
    if options.action == "keygen":
        return sharing.keygen(options.path)
    store = open_store(options.cache)
    assert store.folder
    root = os.path.join(store.folder, f"v{ENTRY_VERSION}")
    try:
        os.listdir(root)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(f"the cache at {store.folder} cannot be read ({error.strerror}). Check --cache.") from error
    match options.action:
        case "info":
            _info(store, root)
        case "list":
            _list(root)
        case "verify":
            return _verify(root)
        case "push":
            return sharing.push(store)
        case "prune":
            _remove(store, root, *_limits(store, options))
        case _:
            _remove(store, root, 0, 0)
    return 0


def _files(root: str) -> list[eviction.File]:
    return [file for file in eviction.files(root) if not file.unfinished]


def _info(store: Store, root: str) -> None:
    files = _files(root)
    print(f"folder    {printable(str(store.folder))}")
    print(f"size      {format_size(sum(file.size for file in files))} of {format_size(store.cap)}")
    for kind in eviction.KINDS:
        sizes = [file.size for file in files if file.kind == kind]
        print(f"{kind:10}{len(sizes)} ({format_size(sum(sizes))})")
    for line in [*sharing.description(store), *store.new_complaints()]:
        print(printable(line))


def _entries(root: str) -> Iterator[tuple[eviction.File, Entry | str]]:
    """Each file, newest first, with its entry or what is wrong with it."""
    for file in sorted(_files(root), reverse=True):
        try:
            with open(file.path, "rb") as stream:
                entry = Entry.decode(stream.read())
        except FileNotFoundError:  # A build beside us has evicted it.
            continue
        except (OSError, Damaged) as error:
            yield file, str(error)
        else:
            is_in_place = (entry.header.get("kind"), entry.header.get("key")) == (
                file.kind,
                os.path.basename(file.path),
            )
            yield file, entry if is_in_place else "it belongs under another name"


def _list(root: str) -> None:
    print(f"{'last used':18}{'kind':11}{'size':>8}  {'key':14}name")
    for file, entry in _entries(root):
        if file.kind in ("programs", "functions"):
            name = str(entry.header.get("name")) if isinstance(entry, Entry) else "(damaged)"
            used, key = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.used)), os.path.basename(file.path)[:12]
            print(f"{used:18}{file.kind:11}{format_size(file.size):>8}  {key:14}{printable(name)}")


def _verify(root: str) -> int:
    count = damaged = 0
    for file, entry in _entries(root):
        count += 1
        if isinstance(entry, str):
            damaged += 1
            print(printable(f"{file.path}: {entry}"))
    remedy = " They are never loaded. A build replaces those that it needs, and `cache clear` removes them all."
    print(f"{count} entries, {damaged} damaged.{remedy if damaged else ''}")
    return 1 if damaged else 0


def _limits(store: Store, options: argparse.Namespace) -> tuple[int, float]:
    try:
        size = store.cap if options.max_size is None else parse_size(options.max_size, "--max-size")
    except ValueError as error:
        raise UsageError(error) from error
    if options.older_than is None:
        return size, 0
    age = _AGE.fullmatch(options.older_than.strip().lower())
    if age is None or options.older_than.strip().lower().endswith("ms"):
        raise UsageError(f"--older-than: {options.older_than[:40]!r} is not an age. Write it like 30d, 12h or 45min.")
    return size, time.time() - float(age[1]) * _UNITS[age[2][0]]


def _remove(store: Store, root: str, size: int, unused_since: float) -> None:
    removed = []
    if os.path.isdir(root):
        try:
            with store.lock("eviction", wait=True):
                removed = eviction.evict(root, size, unused_since)
        except OSError as error:
            raise UsageError(f"the cache at {store.folder} cannot be changed ({error.strerror}).") from error
    print(f"Removed {len(removed)} entries ({format_size(sum(file.size for file in removed))}).")
