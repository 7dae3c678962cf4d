"""A `Function` as a pickle: its source by value, and its executables for a process with the same target.

Stored pickles name `restore`, and hold the dictionary that `reduce` makes. See docs/formats.md.
"""

import contextlib
import pickle
import sys
from typing import Any

from .. import _process
from .._cache import programs, verdicts
from .._cache.entry import Entry
from .._cache.store import resolve_folder
from .._coordinator import cached
from .._coordinator.job import Job
from .._errors import Detour, summary
from .._jax import capabilities, context
from .._keys.bindings import Bindings
from .._keys.fingerprint import Fingerprint, fingerprint
from .._keys.graph import Graph
from .._keys.target import target
from .._shipping import pickler
from .._shipping.arrival import Adopt, Arrival
from .function import Function
from .origin import Origin

_FORMAT = 1


def _fingerprint(contents: Any) -> Fingerprint:
    """What a function imports while it runs does not travel in a pickle, so it does not count."""
    return fingerprint(Graph(Bindings(follow_imports=False)), {"the function": contents})


def reduce(function: Function[..., Any]) -> tuple[Any, ...]:
    jobs = {index: job for index, job in function._finished_jobs().items() if job.program}
    buffers: dict[tuple[int, int], Any] = {}
    try:
        verdicts.settle(function._origin.cache)
        if lacking := capabilities.lacking("jit_hook"):
            raise Detour(lacking)
        cold, _ = _pack((function._plain, []), buffers)
    except Exception as error:
        raise pickle.PicklingError(
            f"{function._name}: {error}. Pass that value as an argument, or make it inside."
        ) from error
    attempts = [cold]
    with contextlib.suppress(Exception):  # Executables are only a saving.
        indices = [(signature, list(call_context)) for signature, call_context in jobs]
        warm, found = _pack((function._plain, indices), buffers)
        attempts.insert(0, warm | {"target": target(), "jobs": [_pack_job(job, found) for job in jobs.values()]})
    origin = function._origin
    cache = None if origin.cache == resolve_folder(None) else origin.cache
    state = {
        "format": _FORMAT,
        "python": list(sys.version_info[:2]),
        "key": function._key,
        "name": function._name,
        "is_precompiled": function._is_precompiled,
        "origin": [cache, origin.retrace, origin.salt, origin.timeout, origin.workers],
        "attempts": attempts,
    }
    return restore, (state,)


def _pack(contents: Any, copies: dict[Any, Any]) -> tuple[dict[str, Any], Fingerprint]:
    found, aside = _fingerprint(contents), pickler.SetAside(copies)
    source = pickler.dumps(contents, Bindings(follow_imports=False), buffers=aside)
    return {"source": source, "buffers": aside.buffers, "digest": found.digest, "jobs": []}, found


def _pack_job(job: Job, found: Fingerprint) -> dict[str, Any] | None:
    assert job.executable and job.program
    try:
        wiring = pickler.dumps(job.executable.wiring, known=found.objects)
    except Exception:
        return None
    return {"wiring": wiring, "program": job.program.encode(), "program_key": job.program_key, "imports": job.imports}


def restore(state: dict[str, Any]) -> Function[..., Any]:
    name = state["name"]
    _process.refuse_if_forked(name)
    if state["format"] > _FORMAT:
        raise pickle.UnpicklingError(f"{name} was pickled by a later compilefarm. Upgrade it to load this.")
    if tuple(state["python"]) != sys.version_info[:2]:
        raise pickle.UnpicklingError(
            f"{name} was pickled by Python {'.'.join(map(str, state['python']))}, whose bytecode this one cannot run. "
            "Load it with that version, or use compilefarm.save, which needs no source."
        )
    verdicts.settle(state["origin"][0])
    usable = not capabilities.lacking(*context.SERVING)
    plain, ready = _arrive(name, state["attempts"] if usable else state["attempts"][-1:])
    function = Function._of(
        plain, state["key"], name, Origin(*state["origin"]), state["is_precompiled"] and bool(ready)
    )
    jobs = [Job(name, function._jitted, signature, number) for number, ((signature, _), _, _) in enumerate(ready)]
    loads = [
        (job, packed["wiring"], Entry.decode(packed["program"]), packed["program_key"], packed["imports"], known)
        for job, (_, packed, known) in zip(jobs, ready, strict=True)
    ]
    cached.load_all([load for load in loads if programs.fits(load[2])])
    for job, ((_, call_context), _, _) in zip(jobs, ready, strict=True):
        if job.executable:
            function._add(job, frozenset(call_context))
    return function


def _arrive(name: str, attempts: list[dict[str, Any]]) -> tuple[Any, list[Any]]:
    """The function, and those of its jobs that may be used.

    This process's own definitions are best, if they prove to be the same. Otherwise the copies serve, but its own
    classes are still kept, since its arguments will be instances of them.
    """
    failure: Exception | None = None
    for attempt in attempts:
        if "target" in attempt and attempt["target"] != target():
            continue
        for adopt in Adopt.EVERYTHING, Adopt.CLASSES:
            try:
                buffers = [bytearray(buffer) for buffer in attempt["buffers"]]
                plain, indices = contents = pickler.loads(attempt["source"], Arrival(adopt), buffers=buffers)
                if attempt is attempts[-1] and adopt is Adopt.CLASSES:
                    return plain, []
                if (found := _fingerprint(contents)).digest == attempt["digest"]:
                    jobs = zip(indices, attempt["jobs"], strict=True)
                    return plain, [(index, packed, found.objects) for index, packed in jobs if packed]
            except Exception as error:
                failure = error
    assert failure
    raise pickle.UnpicklingError(
        f"{name} cannot be rebuilt here ({summary(failure)}). Install the packages that it was made with."
    ) from failure
