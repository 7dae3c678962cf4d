"""The `cached` route, and the loading that it shares with jobs that come back from a worker."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._cache import functions, programs
from .._cache.entry import Entry
from .._errors import Detour, summary
from .._jax.executable import Executable
from .._shipping import pickler
from . import local
from .job import Job
from .threads import loaders

if TYPE_CHECKING:
    from .batch import Batch


def look_up(batch: "Batch", job: Job) -> Callable[[], None] | None:
    """On a hit, a call that starts loading. Raises `Detour` if the job is remembered not to load."""
    assert job.snapshot
    objects = job.snapshot.fingerprint.objects
    entry = functions.find(batch.store, job.key, lambda dependencies: batch.checker.broken(dependencies, objects))
    if not isinstance(entry, Entry):
        job.reason = f"{entry} changed" if entry else job.reason
        return None
    if reason := entry.header.get("local"):
        raise Detour(reason)
    program = programs.find(batch.store, entry.header["program"])
    if program is None:
        return None
    job.route, job.reason, job.stage = "cached", "", "load"
    return lambda: load(batch, job, entry, program)


def load(batch: "Batch", job: Job, entry: Entry, program: Entry) -> None:
    if batch.options.is_guess:
        batch.finish(job)
    else:
        batch.advance(job, "load")
        loaders.run(lambda: _load(batch, job, entry, program))


def _load(batch: "Batch", job: Job, entry: Entry, program: Entry) -> None:
    snapshot, signature = job.snapshot, job.signature
    if batch.is_cancelled or snapshot is None or signature is None:
        return
    try:
        with job.timing("load"):
            for module in entry.header["imports"]:
                _import_if_present(module)
            wiring = pickler.loads(entry.body(), known=snapshot.fingerprint.objects)
            executable = Executable(wiring.load(programs.unpack(program)), wiring, signature.tree)
            error = local.verify(batch, job, entry.header["program"], wiring)
    except Exception as failure:
        reason = f"its executable does not load here ({summary(failure)})"
        if not isinstance(failure, MemoryError) and "RESOURCE_EXHAUSTED" not in str(failure):
            header = {"name": job.label, "dependencies": entry.header["dependencies"], "local": reason}
            functions.add(batch.store, job.key, Entry.of(header))
        job.was_compiled |= job.route == "worker"
        batch.go_local(job, reason)
        return
    if error is None:
        job.executable, job.program = executable, program
    batch.finish(job, error)


def _import_if_present(module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:  # The worker only looked for it.
        return
