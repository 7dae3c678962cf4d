"""Step 2: what the cache holds under a function key."""

import itertools
from typing import NamedTuple

from .._format import REFUSAL_VERSION
from .._guards.check import Checker
from .._guards.guard import INSTALLED, Evidence, Guard
from .._reasons import Code, Fallback, Reason
from .._storage import functions, programs
from .._storage.store import Store
from .._unmocked import time
from .values import Artifact, Found, Keyed


class Missed(NamedTuple):
    reason: Reason | None = None  # None if the key is not known.
    state: Guard | None = None  # As it is found here, if installed state is the cause.


def look_up(
    keyed: Keyed, store: Store, checker: Checker, checks_state: bool = True, is_for_plain_jit: bool = False
) -> Found | Missed:
    """Raises `Fallback` if the job is remembered to go local.

    Some of the libraries' state belongs to a thread, so only the caller's can check it.
    """
    fingerprint, missed = keyed.snapshot.fingerprint, Missed()
    read_page = functions.page_reader(store) if checks_state else None
    for slot, entry in functions.entries(store, keyed.key):
        header = entry.header
        refusal = header.get("refusal")
        if refusal and (not checks_state or refusal["version"] != REFUSAL_VERSION or refusal["until"] < time.time()):
            continue
        if header.get("only_for_plain_jit") and not is_for_plain_jit:
            continue
        guards = list(itertools.starmap(Guard, header["guards"]))
        evidence = Evidence(guards, *(header[name] for name in Evidence._fields[1:-1]))
        try:
            broken = checker.check(evidence, fingerprint, None if refusal else read_page)
        except LookupError:
            missed = Missed(Reason(Code.EVICTED))
            continue
        if refusal and not broken:
            store.touch(functions.KIND, slot)
            raise Fallback(Code[refusal["code"]], refusal["subject"], refusal["detail"])
        if refusal:
            continue
        if broken and broken.kind in INSTALLED:
            missed = Missed(Reason(Code.STATE_CHANGED, str(broken)), broken)
        elif broken:
            missed = Missed(Reason(Code.DEPENDENCY_CHANGED, str(broken)))
        elif program := programs.find(store, header["program"]):
            store.touch(functions.KIND, slot)
            return Found(Artifact(header["program"], program, entry.body(), tuple(header["imports"])), evidence)
        else:
            missed = Missed(Reason(Code.EVICTED))
    return missed
