"""A team's cache. It fills the local folder and is filled from it, and nothing that happens to it fails a job."""

import atexit
import functools
import math
import re
import threading
import warnings
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from .._errors import summary
from .._format import REMOTE_VERSION
from .._settings import settings
from .._threads import Threads
from .._unmocked import os, time
from .._waiting import wait_at_exit
from . import functions, secrets
from .entry import Damaged, Entry
from .store import Store

_AT_ONCE = 32  # Requests, for each of the two round trips and for uploads.
_TOO_SLOW = "it is slower than compiling. Check the network, or unset COMPILEFARM_REMOTE"
EXTRA = "it needs an extra. Run `pip install '.[remote]'` in compilefarm's folder"


def current() -> "Remote":
    return _remote(os.getpid(), settings().remote, settings().signing_key, settings().trusted_keys)


@functools.cache
def _remote(pid: int, url: str, signing_key: str, trusted: str) -> "Remote":
    return Remote(url, signing_key, trusted)


class Remote:
    """After a failure that is not one object's, it is left alone for the rest of the process."""

    def __init__(self, url: str, signing_key: str, trusted: str) -> None:
        self.url, self.trusted, self.signer = _shown(url), list[str](), ""
        self.complaint: str | None = None  # Only the first is kept.
        self.uploaded, self._is_told, self._is_down = 0, False, False
        self._lock, self._owner = threading.RLock(), os.getpid()
        self._fetches: dict[tuple[Any, ...], Future[bool]] = {}
        self._uploads: dict[str, Future[bool]] = {}
        self._unfinished: set[Future[bool]] = set()  # Uploads.
        self._held: set[str] = set()  # The names of the objects that it is known to have.
        # A function's transfer waits for those of its parts, so the two cannot share threads.
        self._for_functions, self._for_parts = (
            Threads("compilefarm-remote", lambda: _AT_ONCE, is_abandoned=True) for _ in range(2)
        )
        try:
            from . import bucket, signing

            self._secret = signing.read_secret(signing_key) if signing_key else None
            self.signer = signing.public_name(self._secret) if self._secret else ""
            self.trusted = list(dict.fromkeys([*signing.read_public(trusted), *filter(None, [self.signer])]))
            if not self.trusted:
                raise ValueError("no key is trusted. Set COMPILEFARM_TRUSTED_KEYS or COMPILEFARM_SIGNING_KEY")
            self._bucket = bucket.Bucket(url, bool(self._secret))
        except ImportError:
            self._give_up(EXTRA)
        except Exception as error:
            self._give_up(_shown(str(error)))
        atexit.register(self._finish)

    @property
    def takes_uploads(self) -> bool:
        return not self._is_down and bool(self._secret) and self._bucket.is_writable

    @property
    def _check_credentials(self) -> str:
        where = self._bucket.credentials_from
        return f"Check the credentials, which are looked for {where}" if where else "Check that you may use it"

    def new_complaints(self) -> list[str]:
        with self._lock:
            if self._is_told or not self.complaint:
                return []
            self._is_told = True
            return [self.complaint]

    def _finish(self) -> None:
        if os.getpid() == self._owner:
            self.wait_for_uploads()
        for complaint in self.new_complaints():
            warnings.warn(complaint, stacklevel=1)

    def wait_for_uploads(self) -> None:
        wait_at_exit(self._unfinished.copy(), "uploading {} object(s) to the remote")

    def _give_up(self, why: str) -> None:
        self._is_down = True
        self.complaint = self.complaint or f"compilefarm is not using the remote {self.url}: {why}."

    def _start(self, kind: str, work: Callable[[], bool], name: str) -> "Future[bool]":
        def guarded() -> bool:
            from .bucket import Refused, TooSlow

            try:
                return work()
            except TooSlow:
                self._give_up(_TOO_SLOW)
            except (Damaged, Refused) as error:  # S3 also refuses a missing object to a reader who may not list.
                why = error if isinstance(error, Damaged) else f"was refused (403). {self._check_credentials}"
                self.complaint = self.complaint or f"compilefarm passed over {name} in the remote {self.url}: it {why}."
            except Exception as error:
                self._give_up(
                    f"{_shown(summary(error))[:300]}. Check the URL and the network. {self._check_credentials}"
                )
            return False

        done: Future[bool] = Future()
        try:
            if not self._is_down:
                return (self._for_functions if kind == functions.KIND else self._for_parts).submit(guarded)
            done.set_result(False)
        except RuntimeError:  # The interpreter is ending, and can start no thread.
            done.set_result(guarded())
        return done

    def fetch(self, store: Store, kind: str, key: str) -> "Future[bool]":
        """Whether it has been brought into the folder, with all that it needs."""
        index, name = (store.root, kind, key), _name(kind, key)
        with self._lock:
            if (future := self._fetches.get(index)) is None:
                future = self._fetches[index] = self._start(kind, lambda: self._fetch(store, kind, key), name)
                future.add_done_callback(lambda _: self._fetches.pop(index, None))
        return future

    def _fetch(self, store: Store, kind: str, key: str) -> bool:
        from . import bucket, signing

        started = time.monotonic()
        if self._is_down or (data := self._bucket.get(_name(kind, key))) is None:
            return False
        entries = signing.unseal(_name(kind, key), data, self.trusted)
        if kind != functions.KIND:
            self._held.add(_name(kind, key))
            store.write(kind, key, entries[0])
            if time.monotonic() - started > max(bucket.SILENCE, entries[0].header.get("seconds", math.inf)):
                self._give_up(_TOO_SLOW)
            return True
        parts = {part for entry in entries for part in _parts(entry) if not store.last_used(*part)}
        futures.wait([self.fetch(store, *part) for part in parts])
        for entry in entries:
            functions.add(store, key, entry)
        return True

    def share(self, store: Store, kind: str, key: str) -> "Future[bool] | None":
        if not self.takes_uploads:
            return None
        name = _name(kind, key)
        with self._lock:
            if kind == functions.KIND or name not in self._uploads:  # Only a function key's content can change.
                self._uploads[name] = self._start(kind, lambda: self._upload(store, kind, key), name)
                self._unfinished.add(self._uploads[name])
                self._uploads[name].add_done_callback(self._unfinished.discard)
            return self._uploads[name]

    def _upload(self, store: Store, kind: str, key: str) -> bool:
        from . import signing

        if (name := _name(kind, key)) in self._held:
            return True
        if kind == functions.KIND:
            entries = [entry for _, entry in functions.entries(store, key) if may_leave(entry, store)]
            parts = [self.share(store, *part) for entry in entries for part in _parts(entry)]
            if not all(part and part.result() for part in parts):
                return False
        else:
            entries = list(filter(None, [store.read(kind, key)]))
        if not entries or self._is_down:
            return False
        assert self._secret
        self._bucket.put(name, signing.seal(name, entries, self._secret))
        with self._lock:
            self.uploaded += 1
        return True


def may_leave(entry: Entry, store: Store) -> bool:
    """Whether a function's entry is of use to this release, and no way to guess an environment variable."""
    if "refusal" in entry.header or "guards" not in entry.header or secrets.in_guards(entry.header["guards"]):
        return False
    return not any(secrets.in_page(name, functions.page_reader(store)) for name in entry.header["pages"])


def _parts(entry: Entry) -> list[tuple[str, str]]:
    return [("programs", entry.header["program"]), *((functions.PAGES, name) for name in entry.header["pages"])]


def _name(kind: str, key: str) -> str:
    return f"v{REMOTE_VERSION}/{kind}/{key}"


def _shown(text: str) -> str:
    """The first line, without the passwords and tokens that a URL can hold."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?\S*", "", text.strip().partition("\n")[0])
