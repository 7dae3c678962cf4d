"""What is remembered of a job's last build: its key's parts, to explain a miss, and its cost, to schedule it."""

import json
from typing import Any, NamedTuple

from .._digest import digest
from .._jax import objects
from .._keys.parts import differences
from .._reasons import Code, Reason
from .._steps.values import Keyed, Request
from .._storage.entry import Entry
from .._storage.store import Store

KIND = "history"


class Build(NamedTuple):
    parts: dict[str, str]
    seconds: float
    memory: int


def qualified_name(jitted: Any) -> str:
    function = objects.function_of(jitted)
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _index(request: Request) -> str:
    return digest(f"{request.label}\0{qualified_name(request.jitted)}")


def labelled_parts(request: Request, keyed: Keyed) -> dict[str, str]:
    assert request.signature
    arguments = {f"argument `{name}`": words for name, words in request.signature.describe(request.jitted).items()}
    return arguments | keyed.snapshot.parts | keyed.target_parts


def recall(store: Store, request: Request) -> Build | None:
    entry = store.read(KIND, _index(request))
    return entry and Build(json.loads(entry.body()), entry.header["seconds"], entry.header["memory"])


def remember(store: Store, request: Request, build: Build) -> None:
    header = {"name": request.label, "seconds": build.seconds, "memory": build.memory}
    store.write(KIND, _index(request), Entry.of(header, json.dumps(build.parts).encode()))


def explain(last: Build | None, parts: dict[str, str]) -> Reason:
    if last is None:
        return Reason(Code.NEW)
    old = dict(last.parts)
    if any(label.startswith("argument") and old.get(label) != parts.get(label) for label in {*old, *parts}):
        old["the signature"] = parts["the signature"]  # The arguments say it better.
    return Reason(Code.CHANGED, changes) if (changes := differences(old, parts)) else Reason(Code.EVICTED)
