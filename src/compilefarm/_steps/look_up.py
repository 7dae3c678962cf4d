"""Step 2: what the cache holds under a function key."""

import time

from .._format import REFUSAL_VERSION
from .._guards.dependencies import Checker
from .._reasons import Code, Fallback, Reason
from .._storage import functions, programs
from .._storage.store import Store
from .values import Artifact, Evidence, Found, Keyed


def look_up(keyed: Keyed, store: Store, checker: Checker, checks_state: bool = True) -> Found | Reason | None:
    """A hit, or else why it misses if the key is known. Raises `Fallback` if the job is remembered to go local.

    Some of the libraries' state belongs to a thread, so only the caller's can check it.
    """
    fingerprint, missed = keyed.snapshot.fingerprint, None
    for slot, entry in functions.entries(store, keyed.key):
        header = entry.header
        refusal = header.get("refusal")
        if refusal and (not checks_state or refusal["version"] != REFUSAL_VERSION or refusal["until"] < time.time()):
            continue
        if broken := checker.broken(header["dependencies"], fingerprint):
            missed = missed if refusal else Reason(Code.DEPENDENCY_CHANGED, broken)
            continue
        if refusal:
            store.touch(functions.KIND, slot)
            raise Fallback(Code[refusal["code"]], refusal["subject"], refusal["detail"])
        program = programs.find(store, header["program"])
        if program is None:
            missed = Reason(Code.EVICTED)
            continue
        evidence = Evidence(**{name: header[name] for name in Evidence._fields if name in header})
        try:
            difference = checks_state and checker.state(evidence.pages, functions.page_reader(store), fingerprint)
        except LookupError:
            missed = Reason(Code.EVICTED)
            continue
        if difference:
            missed = Reason(Code.STATE_CHANGED, difference.label, difference.dependency)
            continue
        store.touch(functions.KIND, slot)
        return Found(Artifact(header["program"], program, entry.body(), tuple(header["imports"])), evidence)
    return missed
