"""The `cached` route, and the loading that it shares with jobs that come back from a worker."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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


class Hit(NamedTuple):
    job: Job
    entry: Entry
    program: Entry

    @property
    def is_large(self) -> bool:
        """Whether loading it is mostly XLA's work. Loading a small one beside Python code only fights for the GIL."""
        return len(self.program.packed) > 1 << 14


def look_up(batch: "Batch", job: Job) -> Hit | None:
    """Raises `Detour` if the job is remembered not to load."""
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
    return Hit(job, entry, program)


def load(batch: "Batch", job: Job, entry: Entry, program: Entry) -> None:
    job.size = len(program.packed)
    job.saved = (
        0 if job.route == "worker" else program.header["seconds"] + entry.header["seconds"] * (job.route == "cached")
    )
    if not batch.options.loads:
        batch.finish(job)
    else:
        batch.advance(job, "load")
        loaders.run(lambda: _load(batch, job, entry, program))


def _executable(
    job: Job, packed: bytes, program: Entry, key: str, imports: list[str], known: Sequence[Any], out_tree: Any = None
) -> Executable:
    assert job.signature
    with job.timing("load"):
        for module in imports:
            with contextlib.suppress(ImportError):  # The worker may only have looked for it.
                importlib.import_module(module)
        wiring = pickler.loads(packed, known=known)
        wiring = wiring if out_tree is None else wiring._replace(out_tree=out_tree)
        executable = Executable(wiring.load(programs.unpack(program)), wiring, job.signature.tree)
    job.program, job.program_key, job.imports = program, key, imports
    return executable


def load_all(loads: Iterable[tuple[Any, ...]]) -> None:
    """Load executables that came in a pickle or a bundle. A job whose executable does not load is left as it was."""

    def attempt(done: threading.Event, job: Job, *rest: Any) -> None:
        with contextlib.suppress(Exception):
            job.executable = _executable(job, *rest)
            job.route, job.stage = "cached", "done"
        done.set()

    events = []
    for arguments in loads:
        events.append(threading.Event())
        loaders.run(functools.partial(attempt, events[-1], *arguments))
    for event in events:
        event.wait()


def _load(batch: "Batch", job: Job, entry: Entry, program: Entry) -> None:
    snapshot, key = job.snapshot, entry.header["program"]
    if batch.is_cancelled or snapshot is None:
        return
    try:
        executable = _executable(job, entry.body(), program, key, entry.header["imports"], snapshot.fingerprint.objects)
        error = local.verify(batch, job, key, executable.wiring)
    except Exception as failure:
        reason = f"its executable does not load here ({summary(failure)})"
        if not isinstance(failure, MemoryError) and "RESOURCE_EXHAUSTED" not in str(failure):
            header = {"name": job.label, "dependencies": entry.header["dependencies"], "local": reason}
            functions.add(batch.store, job.key, Entry.of(header))
        job.was_compiled |= job.route == "worker"
        batch.go_local(job, reason)
        return
    if error is None:
        job.executable = executable
    batch.finish(job, error)
