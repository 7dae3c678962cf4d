"""The signatures that a function was called with lately. After an edit they will probably be wanted again."""

import base64
import json
from typing import Any

from .._digest import digest, digest_parts
from .._errors import ignoring_errors, log_ignored
from .._jax.signature import Signature
from .._shipping import pickler
from .._shipping.unpickling import Adopt, UnpickleContext
from .._storage.entry import Entry
from .._storage.store import Store
from .._unmocked import time
from . import history

MOST = 16
_LARGEST = 1 << 18  # Bytes for one signature.
_DAY = 24 * 3600
_RECENT = 30 * _DAY


def _index(jitted: Any) -> str:
    return digest(f"signatures\0{history.identity(jitted)}")


def _read(store: Store, jitted: Any) -> dict[str, Any]:
    """Each signature's time of use and pickle, by a digest of its description. The newest is last."""
    entry = store.read(history.KIND, _index(jitted))
    known = json.loads(entry.body()) if entry else {}
    return {name: item for name, item in known.items() if item[0] > time.time() - _RECENT}


def note(store: Store, jitted: Any, signature: Signature) -> None:
    name, known = digest_parts(signature.describe(jitted)), _read(store, jitted)
    if store.root is None or (name in known and known[name][0] > time.time() - _DAY):
        return
    large = pickler.SetAside(None)
    try:
        packed = pickler.dumps(signature, buffers=large)
    except Exception:
        log_ignored("pickling a signature")
        return
    if len(packed) <= _LARGEST and not large.buffers:
        known.pop(name, None)
        known[name] = time.time(), base64.b64encode(packed).decode()
        body = json.dumps(dict(list(known.items())[-MOST:])).encode()
        store.write(history.KIND, _index(jitted), Entry.of({"name": history.qualified_name(jitted)}, body))


def recall(store: Store, jitted: Any) -> list[Signature]:
    """Newest first, with this process's classes in them. One that no longer makes sense is passed over."""
    signatures = []
    for _, packed in reversed(_read(store, jitted).values()):
        with ignoring_errors("unpickling a signature"):
            signatures.append(
                pickler.loads(base64.b64decode(packed), UnpickleContext(Adopt.EVERYTHING, may_import=False))
            )
    return signatures
