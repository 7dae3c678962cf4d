"""The actions of `compilefarm cache` that concern a team's cache."""

import os
import sys

from .._errors import UsageError, printable
from .._storage import eviction, functions
from .._storage.store import Store
from .._waiting import awaited


def keygen(path: str) -> int:
    from .._storage.remote import EXTRA

    try:
        from .._storage import signing

        print(signing.generate(path))
    except ImportError as error:
        raise UsageError(f"keygen: {EXTRA}.") from error
    except OSError as error:
        raise UsageError(f"keygen: {path} cannot be written ({error.strerror}). Give a new file's path.") from error
    return 0


def description(store: Store) -> list[str]:
    if (remote := store.remote) is None:
        return []
    lines = [f"remote    {remote.url} ({'read and written' if remote.takes_uploads else 'only read'})"]
    return lines + [f"trusted   {key}{' (ours)' * (key == remote.signer)}" for key in remote.trusted]


def push(store: Store) -> int:
    from .._storage.remote import may_leave

    if (remote := store.remote) is None:
        raise UsageError(next(iter(store.complaints), "push: there is no remote. Set COMPILEFARM_REMOTE to its URL."))
    if not remote.takes_uploads:
        why = (
            "an https remote is only read. Give its s3:// or gs:// URL"
            if remote.signer
            else "there is no key to sign with. Set COMPILEFARM_SIGNING_KEY"
        )
        raise UsageError(next(iter(remote.new_complaints()), f"push: {why}."))
    assert store.root
    held = {(file.kind, os.path.basename(file.path)[:32]) for file in eviction.files(store.root) if not file.unfinished}
    keys = [key for kind, key in held if kind == functions.KIND]
    entries = [entry for key in keys for _, entry in functions.entries(store, key) if "program" in entry.header]
    private = {("programs", entry.header["program"]) for entry in entries if not may_leave(entry, store)}
    wanted = [item for item in held - private if item[0] in (functions.KIND, "programs")]
    for upload in filter(None, [remote.share(store, *item) for item in wanted]):
        awaited(upload)
    print(f"Uploaded {remote.uploaded} objects to {printable(remote.url)}.")
    for complaint in remote.new_complaints():
        print(printable(complaint), file=sys.stderr)
    return 1 if remote.complaint else 0
