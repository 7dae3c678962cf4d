"""What is remembered of a job's last build: its key's parts, to explain a miss, and its cost, to schedule it."""

import json
from typing import Any, NamedTuple

from .._cache.entry import Entry
from .._cache.store import Store
from .._digest import digest
from .._jax import objects
from .._keys.parts import differences
from .job import Job

KIND = "history"


class Build(NamedTuple):
    parts: dict[str, str]
    seconds: float
    memory: int


def qualified_name(jitted: Any) -> str:
    function = objects.function_of(jitted)
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _index(job: Job) -> str:
    return digest(f"{job.label}\0{qualified_name(job.jitted)}")


def labelled_parts(job: Job, surroundings: dict[str, str]) -> dict[str, str]:
    assert job.signature and job.snapshot
    arguments = {f"argument `{name}`": words for name, words in job.signature.describe(job.jitted).items()}
    return arguments | job.snapshot.parts | surroundings


def recall(store: Store, job: Job) -> Build | None:
    entry = store.read(KIND, _index(job))
    return entry and Build(json.loads(entry.body()), entry.header["seconds"], entry.header["memory"])


def remember(store: Store, job: Job, build: Build) -> None:
    header = {"name": job.label, "seconds": build.seconds, "memory": build.memory}
    store.write(KIND, _index(job), Entry.of(header, json.dumps(build.parts).encode()))


def explain(last: Build | None, parts: dict[str, str]) -> str:
    if last is None:
        return "it has not been built before"
    old = dict(last.parts)
    if any(label.startswith("argument") and old.get(label) != parts.get(label) for label in {*old, *parts}):
        old["the signature"] = parts["the signature"]  # The arguments say it better.
    return differences(old, parts) or "its entry is no longer in the cache"


def because(store: Store, job: Job, surroundings: dict[str, str], reason: str) -> str:
    """The reason that no worker builds a job, with why it missed if it was ever built."""
    last = recall(store, job)
    missed = job.reason or (last and explain(last, labelled_parts(job, surroundings)))
    return f"{missed}, and {reason}" if missed else reason
