"""Objects by name in S3, GCS, a folder or a web server, through obstore."""

from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import obstore
import obstore.exceptions
import obstore.store

from .entry import Damaged

LARGEST = 1 << 30  # Bytes in one object.
SILENCE = 5  # Seconds for which a server may say nothing.
_LONGEST_TRANSFER = 600
_SCHEMES = ("s3", "gs", "file", "https", "http")

Refused = obstore.exceptions.PermissionDeniedError


class Bucket:
    def __init__(self, url: str, will_write: bool) -> None:
        scheme = urlsplit(url).scheme
        if scheme not in _SCHEMES:
            raise ValueError(
                "COMPILEFARM_REMOTE is not a URL that we know. Start it with s3://, gs://, file:// or https://"
            )
        self.is_writable = not scheme.startswith("http")
        if scheme == "file":
            self._reader: Any = obstore.store.LocalStore.from_url(url, mkdir=will_write)
            self._writer = self._reader
            return

        def store(silence: float) -> Any:
            # Plain HTTP is allowed, since a signature vouches for each object.
            limits = {"connect_timeout": SILENCE, "read_timeout": silence, "timeout": _LONGEST_TRANSFER}
            client: Any = {name: timedelta(seconds=seconds) for name, seconds in limits.items()} | {"allow_http": True}
            # A quick failure is tried again. A time-out is not, because it comes after the time for that has passed.
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=1)}
            kind: Any = obstore.store if self.is_writable else obstore.store.HTTPStore
            return kind.from_url(url, client_options=client, retry_config=retries)

        # The server is silent for as long as an upload lasts, so a large one is given longer.
        self._reader, self._writer = store(SILENCE), store(_LONGEST_TRANSFER)

    def get(self, name: str) -> bytes | None:
        try:
            found = obstore.get(self._reader, name)
        except (FileNotFoundError, obstore.exceptions.NotFoundError):
            return None
        if found.meta["size"] > LARGEST:
            raise Damaged("is larger than the limit of 1 GiB")
        return bytes(found.bytes())

    def put(self, name: str, data: bytes) -> None:
        """A reader sees the whole of one writer's object."""
        if len(data) > LARGEST:
            raise Damaged("is larger than the limit of 1 GiB")
        obstore.put(self._writer if len(data) > 1 << 20 else self._reader, name, data, use_multipart=False)
