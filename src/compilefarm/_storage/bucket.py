"""Objects by name in S3, GCS, a folder or a web server, through obstore."""

import functools
import threading
import urllib.request
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import obstore
import obstore.exceptions
import obstore.store

from .._unmocked import time
from . import credentials
from .entry import Damaged

LARGEST = 1 << 30  # Bytes in one object.
SILENCE = 5  # Seconds for which a server may say nothing.
_SLOWEST = 100_000  # Bytes a second, over all transfers. XLA makes executables about this fast.
_SCHEMES = ("s3", "gs", "file", "https", "http")

Refused = obstore.exceptions.PermissionDeniedError


class TooSlow(Exception):
    pass


def _download(url: str) -> Iterator[bytes]:
    with urllib.request.urlopen(url, timeout=SILENCE) as reply:
        yield from iter(reply.read1, b"")


class Bucket:
    def __init__(self, url: str, will_write: bool) -> None:
        scheme = urlsplit(url).scheme
        if scheme not in _SCHEMES:
            raise ValueError(
                "COMPILEFARM_REMOTE is not a URL that we know. Start it with s3://, gs://, file:// or https://"
            )
        self.is_writable = not scheme.startswith("http")
        self._url, self._will_write, self._lock = url, will_write, threading.Lock()
        self._received = self._sending = 0  # Bytes. Transfers share the network, so they are judged together.
        self._credentials, self.credentials_from = credentials.find(scheme)
        self._store = functools.cache(self._make_store)
        self._store(SILENCE)

    def _make_store(self, silence: float) -> Any:
        if urlsplit(self._url).scheme == "file":
            return obstore.store.LocalStore.from_url(self._url, mkdir=self._will_write)
        # Plain HTTP is allowed, since a signature vouches for each object.
        limits = {"connect_timeout": SILENCE, "read_timeout": silence, "timeout": LARGEST / _SLOWEST}
        client: Any = {name: timedelta(seconds=seconds) for name, seconds in limits.items()} | {"allow_http": True}
        # A quick failure is tried again. A time-out is not, because it comes after the time for that has passed.
        retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=1)}
        kind: Any = obstore.store if self.is_writable else obstore.store.HTTPStore
        return kind.from_url(self._url, client_options=client, retry_config=retries, **self._credentials)

    def get(self, name: str) -> bytes | None:
        started, received, chunks = time.monotonic(), self._received, []
        try:
            size, stream = self._open(name)
        except (FileNotFoundError, obstore.exceptions.NotFoundError):
            return None
        total = 0
        for chunk in stream:
            if max(size, total := total + len(chunk)) > LARGEST:
                raise Damaged("is larger than the limit of 1 GiB")
            chunks.append(chunk)
            with self._lock:
                self._received += len(chunk)
            if time.monotonic() - started > SILENCE + (self._received - received) / _SLOWEST:
                raise TooSlow
        return b"".join(chunks)

    def _open(self, name: str) -> tuple[int, Iterable[bytes]]:
        """An object's size, if the server gives it, and its bytes. obstore refuses a reply that does not."""
        try:
            found = obstore.get(self._store(SILENCE), name)
        except obstore.exceptions.GenericError as error:
            if self.is_writable or "Content-Length" not in str(error):
                raise
            parts = urlsplit(self._url)
            return 0, _download(parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl())
        return found.meta["size"], found.stream(min_chunk_size=1)

    def put(self, name: str, data: bytes) -> None:
        """A reader sees the whole of one writer's object."""
        if len(data) > LARGEST:
            raise Damaged("is larger than the limit of 1 GiB")
        with self._lock:
            self._sending += len(data)
        try:
            # The server is silent for as long as an upload lasts. Rounding keeps the clients few.
            allowed = SILENCE + (1 << (self._sending // _SLOWEST).bit_length()) - 1
            obstore.put(self._store(allowed), name, data, use_multipart=False)
        finally:
            with self._lock:
                self._sending -= len(data)
