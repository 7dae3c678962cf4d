"""Jobs whose artifacts came in a pickle or a bundle, and so need only the last step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._errors import ignoring_errors
from .._executors.threads import loaders
from .._shipping.unpickling import NeedsAClass
from .._steps.load import load
from .._steps.values import Artifact, Request, Result, Stopwatch
from .._storage import programs
from .._waiting import awaited
from .job import Job


class Shipped(NamedTuple):
    request: Request
    artifact: Artifact
    known: Sequence[Any] = ()
    out_tree: Any = None


def load_all(shipped: Sequence[Shipped]) -> list[Job | None]:
    """A finished job for each, or None if its executable does not load here."""
    jobs: list[Job | None] = []
    for item, future in [(item, loaders.submit(_load, item, False)) for item in shipped]:
        jobs.append(None)
        with ignoring_errors("loading a shipped executable"):
            jobs[-1] = _load(item, True) if isinstance(awaited(future).exception(), NeedsAClass) else future.result()
    return jobs


def _load(shipped: Shipped, may_make_classes: bool) -> Job | None:
    (request, artifact, known, out_tree), watch = shipped, Stopwatch()
    if not request.signature or not programs.fits(artifact.program):
        return None
    with watch.phase("load"):
        executable = load(artifact, request.signature, known, may_make_classes, out_tree).executable
    result = Result(request.label, "cached", executable=executable, artifact=artifact, spans=tuple(watch.spans))
    return Job(request, result, "done")
