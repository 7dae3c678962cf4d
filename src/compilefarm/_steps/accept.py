"""Step 5: the only place where anything is stored under a function key."""

from typing import Any

from .._format import REFUSAL_VERSION
from .._guards.guard import Evidence
from .._reasons import Code
from .._storage import functions
from .._storage.entry import Entry
from .._storage.store import Store
from .._unmocked import time
from .values import Artifact

_REFUSAL_LASTS = 7 * 24 * 3600  # Seconds. Its cause may lie in something that no key covers, and may be mended.
# These keep a plain `jax.jit` from skipping its trace. `compile_all` promises less, and passes over them.
_ONLY_FOR_PLAIN_JIT = (Code.SPEAKS, Code.TRACE_REUSED)
# A job that was refused for one of these reasons would be so again, after wasting a worker.
_REMEMBERED = frozenset(
    Code[name]
    for name in """CANNOT_RETURN COPY_DIFFERS DEVICE_LIST HASH_SEED INNER_WRITES JIT_ONLY KEY_PATHS NEW_OBJECT
    NO_FINGERPRINT NOT_PICKLED NOT_UNPICKLED OUTSIDE_KEY PROCESS_DEPENDENT RAISED RANDOM_STATE SIDE_EFFECTS SPEAKS
    STATE_DIFFERS TRACE_REUSED TRACES_DIFFER UNREPEATABLE WORKER_DIED WORKER_DIFFERS""".split()  # noqa: SIM905
)


def accept(
    evidence: Evidence,
    key: str,
    label: str,
    store: Store,
    artifact: Artifact | None = None,
    pages: functions.Pages | None = None,
) -> None:
    """Point a key at the artifact that an isolated trace gave, for as long as the evidence's guards hold.

    If the evidence holds a refusal, the job goes local for that long instead, and starts no worker.
    """
    header: dict[str, Any] = {"name": label} | evidence._asdict()
    if (reason := evidence.refusal) is None:
        assert artifact and pages is not None
        del header["refusal"]
        pages.put(evidence.pages, store)
        header |= {"program": artifact.program_key, "imports": artifact.imports}
        functions.add(store, key, Entry.of(header, artifact.convention))
        store.share(functions.KIND, key)
    elif reason.code in _REMEMBERED:
        header["refusal"] = {"code": reason.code.name, "subject": reason.subject, "detail": reason.detail}
        header["refusal"] |= {"version": REFUSAL_VERSION, "until": time.time() + _REFUSAL_LASTS}
        header["only_for_plain_jit"] = reason.code in _ONLY_FOR_PLAIN_JIT
        functions.add(store, key, Entry.of(header), is_first=reason.code is Code.TRACE_REUSED)
