"""A folder of entries, shared between processes. Nothing that happens to it fails a job."""

import contextlib
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar

from .._format import ENTRY_VERSION
from .._settings import settings
from .._unmocked import open, os
from .._waiting import awaited
from . import eviction, locks
from .entry import Damaged, Entry

if TYPE_CHECKING:
    from .remote import Remote

CacheOption = str | os.PathLike[str] | Literal[False] | None

WRITES_PER_TRIM = 64
_ONE_READ = 1 << 16  # Bytes. Reading to the end takes four system calls, and each gives up the GIL.
_T = TypeVar("_T")


def resolve_folder(cache: CacheOption) -> str | None:
    """The folder that the `cache` option stands for, or None for no cache."""
    if cache is False:
        return None
    if cache is None or cache is True:  # type: ignore[comparison-overlap]
        cache = settings().cache or _default_folder()
    if not isinstance(cache, str | os.PathLike) or not os.fspath(cache):
        raise TypeError(f"cache: {cache!r} is not a folder. Give a path, False for no cache, or None for the default.")
    return os.path.abspath(os.path.expanduser(cache))


def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("compilefarm")


class CacheWarning(UserWarning):
    """The cache's folder cannot be used, or takes no entries."""


class Store:
    """With no folder, it holds nothing. What went wrong gathers in `complaints`, for the caller to warn of."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.complaints: dict[str, type[Warning]] = {}  # Each with its category.
        self._told: set[str] = set()
        self.cap = settings().cache_size
        self._checked: set[str] = set()
        self._untrimmed_writes = 0
        self._remote: Remote | None = None
        self._trusting = settings().trust_cache or not hasattr(os, "geteuid")
        self.root = None if folder is None else os.path.join(folder, f"v{ENTRY_VERSION}")
        for path in (folder, self.root) if folder and self.root else ():
            try:
                self._is_trusted(os.stat(os.path.join(path, "")))
            except FileNotFoundError:
                break
            except OSError as error:
                self._give_up(f"cannot be opened ({error.strerror}). Set COMPILEFARM_CACHE to a folder of yours.")
                break

    @property
    def takes_entries(self) -> bool:
        """As far as is known."""
        return bool(self.root) and CacheWarning not in self.complaints.values()

    def new_complaints(self) -> list[str]:
        if self._remote:
            self.complaints |= dict.fromkeys(self._remote.new_complaints(), UserWarning)
        new = [complaint for complaint in list(self.complaints) if complaint not in self._told]
        self._told.update(new)
        return new

    def _give_up(self, complaint: str) -> None:
        self.root = None
        self.complaints[f"compilefarm is not using the cache at {self.folder}: it {complaint}"] = CacheWarning

    def _is_trusted(self, status: os.stat_result) -> bool:
        if self._trusting or (
            status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        ):
            return True
        self._give_up(
            "could have been written by another user, and loading an entry runs code. "
            "Make it yours alone (chmod -R go-w), or set COMPILEFARM_TRUST_CACHE=1."
        )
        return False

    def read(self, kind: str, key: str) -> Entry | None:
        """Takes no lock. A damaged entry is a miss, and the next write replaces it."""
        if (root := self.root) is None:
            return None
        try:
            for folder in f"{root}/{kind}", f"{root}/{kind}/{key[:2]}":
                if folder not in self._checked and not self._is_trusted(os.stat(folder)):
                    return None
                self._checked.add(folder)
            with open(f"{folder}/{key}", "rb", buffering=0, opener=_without_blocking) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not self._is_trusted(status):
                    return None
                entry = Entry.decode(file.read(status.st_size if status.st_size < _ONE_READ else -1))
        except (OSError, Damaged):
            return None
        return entry if (entry.header.get("kind"), entry.header.get("key")) == (kind, key) else None

    def touch(self, kind: str, key: str) -> None:
        """Mark an entry as just used."""
        if root := self.root:
            with contextlib.suppress(OSError):
                os.utime(f"{root}/{kind}/{key[:2]}/{key}")

    def last_used(self, kind: str, key: str) -> float:
        try:
            return os.stat(os.path.join(self.root or "", kind, key[:2], key)).st_mtime
        except OSError:
            return 0

    def write(self, kind: str, key: str, entry: Entry) -> None:
        if (root := self.root) is None:
            return
        self.note_write()
        data = Entry(entry.header | {"kind": kind, "key": key}, entry.packed).encode()
        path = os.path.join(root, kind, key[:2], key)
        unfinished = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            descriptor = _in_private_folder(unfinished, lambda: os.open(unfinished, _NEW_FILE, 0o600))
            with open(descriptor, "wb") as file:
                eviction.note_write(root, len(data))
                file.write(data)
            os.replace(unfinished, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            self.complaints[
                f"compilefarm cannot write to the cache at {self.folder} ({error.strerror}), so new executables "
                "will be compiled again next time. Make room, or set COMPILEFARM_CACHE to another folder."
            ] = CacheWarning

    def lock(self, key: str, wait: bool) -> contextlib.AbstractContextManager[bool]:
        if (root := self.root) is None:
            return contextlib.nullcontext(True)
        folder = os.path.join(root, "locks")
        if not os.path.isdir(folder):
            with contextlib.suppress(OSError):
                _make_private(folder)
        return locks.locked(os.path.join(folder, key), wait)

    @property
    def has_remote(self) -> bool:
        return bool(self.root and settings().remote)

    @property
    def remote(self) -> "Remote | None":
        """Only a miss asks for it, and so only a miss imports it."""
        if not self.has_remote:
            return None
        from . import remote

        self._remote = remote.current()
        return self._remote

    def fetch_programs(self, keys: list[str]) -> bool:
        """Side by side. The third key of a program is the first release's, which had no remote."""
        fetches = [self.remote.fetch(self, "programs", key) for key in keys[:2] if self.remote]
        return any(awaited(fetch).result() for fetch in fetches)

    def share(self, kind: str, key: str) -> None:
        """Upload a program, or a function key's entries with all that they need, in the background."""
        if self.remote:
            self.remote.share(self, kind, key)

    def wait_for_uploads(self) -> None:
        if self._remote:
            self._remote.wait_for_uploads()

    def note_write(self) -> None:
        """Count a write towards the next trim. A worker's writes are counted by its caller."""
        self._untrimmed_writes += 1

    def trim(self, after_writes: int = 1) -> None:
        """Bring the cache under its cap, if it has been written to this often since the last time.

        It is left to another process that is doing so already.
        """
        if self._untrimmed_writes >= after_writes and (root := self.root) and os.path.isdir(root):
            self._untrimmed_writes = 0
            with contextlib.suppress(OSError), self.lock("eviction", wait=False) as is_ours:
                if is_ours:
                    eviction.enforce(root, self.cap)


_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _in_private_folder(path: str, create: Callable[[], _T]) -> _T:
    try:
        return create()
    except FileNotFoundError:
        _make_private(os.path.dirname(path))
        return create()


def _make_private(folder: str) -> None:
    """Like `os.makedirs`, which gives its mode only to the last folder."""
    with contextlib.suppress(FileExistsError):
        _in_private_folder(folder, lambda: os.mkdir(folder, 0o700))
