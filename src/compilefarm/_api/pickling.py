"""A `Function` as a pickle: its source by value, and its executables for a process with the same target.

Stored pickles name `restore`, and hold the dictionary that `reduce` makes. See internals/formats.md.
"""

import pickle
import sys
from typing import Any

from .. import _process
from .._driver.shipped import Shipped, load_all
from .._errors import ignoring_errors, log_ignored, summary
from .._fingerprint.bindings import Bindings
from .._fingerprint.frozen import PickleGraph
from .._fingerprint.target import is_ours, target
from .._fingerprint.walk import Fingerprint, fingerprint
from .._format import PICKLE_VERSION
from .._jax import capabilities
from .._jax.context import SERVING
from .._reasons import Fallback
from .._shipping import pickler
from .._shipping.unpickling import Adopt, UnpickleContext
from .._signals import letting_signals_through
from .._steps.values import Artifact, Policy, Result
from .._storage import verdicts
from .._storage.entry import Entry
from .._storage.store import resolve_folder
from .function import Function, settled_context


def _fingerprint(contents: Any) -> Fingerprint:
    return fingerprint(PickleGraph(), {"the function": contents})


@letting_signals_through
def reduce(function: Function[..., Any]) -> tuple[Any, ...]:
    jobs = {index: job.result for index, job in function._finished_jobs().items() if job.result.artifact}
    buffers: dict[tuple[int, int], Any] = {}
    try:
        verdicts.settle(function._policy.cache)
        if lacking := capabilities.lacking("jit_hook"):
            raise Fallback(*lacking)
        cold, _ = _pack((function._original, []), buffers)
    except Exception as error:
        raise pickle.PicklingError(
            f"{function._name}: {error}. Pass that value as an argument, or make it inside."
        ) from error
    attempts = [cold]
    with ignoring_errors("pickling executables"):  # Executables are only a saving.
        indices = [(signature, list(call_context)) for signature, call_context in jobs]
        warm, found = _pack((function._original, indices), buffers)
        attempts.insert(0, warm | {"target": target(), "jobs": [_pack_job(job, found) for job in jobs.values()]})
    policy = function._policy
    cache = None if policy.cache == resolve_folder(None) else policy.cache
    state = {
        "format": PICKLE_VERSION,
        "python": list(sys.version_info[:2]),
        "key": function._key,
        "name": function._name,
        "is_precompiled": function._is_precompiled,
        "origin": [cache, policy.retrace, policy.salt, policy.timeout, policy.workers],
        "attempts": attempts,
    }
    return restore, (state,)


def _pack(contents: Any, copies: dict[Any, Any]) -> tuple[dict[str, Any], Fingerprint]:
    found, aside = _fingerprint(contents), pickler.SetAside(copies)
    source = pickler.dumps(contents, Bindings(follow_imports=False), buffers=aside)
    return {"source": source, "buffers": aside.buffers, "digest": found.digest, "jobs": []}, found


def _pack_job(result: Result, found: Fingerprint) -> dict[str, Any] | None:
    assert result.executable and result.artifact
    key, program, _, imports = result.artifact
    try:
        convention = pickler.dumps(result.executable.convention, known=found.objects)
    except Exception:
        log_ignored("pickling a calling convention")
        return None
    return {"wiring": convention, "program": program.encode(), "program_key": key, "imports": list(imports)}


def restore(state: dict[str, Any]) -> Function[..., Any]:
    name = state["name"]
    _process.refuse_if_forked(name)
    if state["format"] > PICKLE_VERSION:
        raise pickle.UnpicklingError(f"{name} was pickled by a later compilefarm. Upgrade it to load this.")
    if tuple(state["python"]) != sys.version_info[:2]:
        raise pickle.UnpicklingError(
            f"{name} was pickled by Python {'.'.join(map(str, state['python']))}, whose bytecode this one cannot run. "
            "Load it with that version, or use compilefarm.save, which needs no source."
        )
    policy = Policy(*state["origin"])
    context = settled_context(policy)
    usable = not capabilities.lacking(*SERVING) and Policy().in_force().retrace == "auto"
    original, ready = _arrive(name, state["attempts"] if usable else state["attempts"][-1:])
    function = Function._of(original, state["key"], name, policy, state["is_precompiled"] and bool(ready))
    shipped = [
        Shipped(function._job(signature, context, number).request, _artifact(packed), known)
        for number, ((signature, _), packed, known) in enumerate(ready)
    ]
    for job, ((_, call_context), _, _) in zip(load_all(shipped), ready, strict=True):
        if job:
            function._add(job, frozenset(call_context))
    return function


def _artifact(packed: dict[str, Any]) -> Artifact:
    return Artifact(packed["program_key"], Entry.decode(packed["program"]), packed["wiring"], tuple(packed["imports"]))


def _arrive(name: str, attempts: list[dict[str, Any]]) -> tuple[Any, list[Any]]:
    """The function, and those of its jobs that may be used.

    This process's own definitions are best, if they prove to be the same. Otherwise the copies serve, but its own
    classes are still kept, since its arguments will be instances of them.
    """
    failure: Exception | None = None
    for attempt in attempts:
        if "target" in attempt and not is_ours(attempt["target"]):
            continue
        for adopt in Adopt.EVERYTHING, Adopt.CLASSES:
            try:
                buffers = [bytearray(buffer) for buffer in attempt["buffers"]]
                original, indices = contents = pickler.loads(attempt["source"], UnpickleContext(adopt), buffers=buffers)
                if attempt is attempts[-1] and adopt is Adopt.CLASSES:
                    return original, []
                if (found := _fingerprint(contents)).digest == attempt["digest"]:
                    jobs = zip(indices, attempt["jobs"], strict=True)
                    return original, [(index, packed, found.objects) for index, packed in jobs if packed]
            except Exception as error:
                failure = error
    assert failure
    raise pickle.UnpicklingError(
        f"{name} cannot be rebuilt here ({summary(failure)}). Install the packages that it was made with."
    ) from failure
