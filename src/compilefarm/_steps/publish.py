"""Step 5: point a function key at an artifact. An isolated trace of the function must have given its program."""

import time

from .._format import REFUSAL_VERSION
from .._reasons import Reason
from .._storage import functions
from .._storage.entry import Entry
from .._storage.store import Store
from .values import Found

_REFUSAL_LASTS = 7 * 24 * 3600  # Seconds. Its cause may lie in something that no key covers, and may be mended.


def publish(key: str, label: str, found: Found, store: Store) -> None:
    artifact, evidence = found
    header = {"name": label, "program": artifact.program_key, "imports": artifact.imports} | evidence._asdict()
    functions.add(store, key, Entry.of(header, artifact.convention))
    store.share(functions.KIND, key)


def publish_refusal(key: str, label: str, reason: Reason, dependencies: dict[str, str] | None, store: Store) -> None:
    """Have the job go local at once, and start no worker, while these dependencies hold. None overrules all else."""
    refusal = {"code": reason.code.name, "subject": reason.subject, "detail": reason.detail}
    lifetime = {"version": REFUSAL_VERSION, "until": time.time() + _REFUSAL_LASTS}
    entry = Entry.of({"name": label, "dependencies": dependencies or {}, "refusal": refusal | lifetime})
    functions.add(store, key, entry, is_first=dependencies is None)
