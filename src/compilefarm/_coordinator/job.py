"""A job, which is a function and one signature, and the report that users see of it."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import jax

    from .._cache.entry import Entry
    from .._jax.context import Context
    from .._jax.executable import Executable
    from .._jax.program import Lowered
    from .._jax.signature import Signature
    from .._keys.key import Snapshot

Route = Literal["cached", "retraced", "worker", "local"]

# The stages at which it is not yet known whether a job will have to be traced here.
UNSETTLED = ("queued", "unpack", "trace", "lower")


class Span(NamedTuple):
    phase: str
    start: float
    seconds: float
    in_worker: bool
    thread: int  # The one that did the work, or waited on the worker.


@dataclass(eq=False)
class Job:
    name: str
    jitted: Any
    # None if only `jax.jit` can serve it. The reason says why, and `example` holds its arguments.
    signature: "Signature | None"
    number: int = 0  # Among its function's jobs.
    example: Any = None
    reason: str = ""
    title: str = ""

    stage: str = "queued"
    route: Route | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    error: BaseException | None = None
    executable: "Executable | None" = None
    compiled: Any = None  # What `jax.jit` compiled, for a job without an executable of ours.
    program: "Entry | None" = None
    program_key: str = ""
    imports: list[str] = field(default_factory=list)  # Modules that register what the program calls.
    context: "Context | None" = None
    is_workers_fault: bool = False  # Its error is a crash or a timeout, not one that the function raised.
    peak_memory: int = 0
    size: int = 0  # Of its executable, compressed.
    saved: float = 0  # Seconds that the cache spared it.
    spans: list[Span] = field(default_factory=list)
    was_compiled: bool = False  # By a worker, for this request, though its result could not be used.

    snapshot: "Snapshot | None" = None
    key: str = ""
    dependencies: dict[str, str] = field(default_factory=dict)  # What a worker's trace read, if it then came back.
    lowered: "Lowered | None" = None

    @property
    def label(self) -> str:
        return self.title or (f"{self.name}[{self.number}]" if self.number else self.name)

    @property
    def outcome(self) -> str:
        return "failed" if self.error else str(self.route)

    @property
    def is_done(self) -> bool:
        return self.stage == "done"

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.record(phase, started, time.perf_counter() - started)

    def record(self, phase: str, start: float, seconds: float, in_worker: bool = False) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds
        self.spans.append(Span(phase, start, seconds, in_worker, threading.get_ident()))


class Report:
    """How one job went. It follows the job, so `route` is None while the job is under way."""

    __module__ = "compilefarm"

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def route(self) -> Route | None:
        """`cached`, `retraced`, `worker` or `local`."""
        return self._job.route if self._job.is_done else None

    @property
    def reason(self) -> str:
        """Why the job did not take a faster route. Empty for `cached`."""
        return self._job.reason

    @property
    def seconds(self) -> dict[str, float]:
        """Time spent, by phase."""
        return dict(self._job.seconds)

    @property
    def compiled(self) -> "jax.stages.Compiled | None":
        """The executable as JAX shows it, for `as_text` and the like. None unless the job succeeded."""
        executable = self._job.executable
        compiled: jax.stages.Compiled | None = executable.compiled if executable else self._job.compiled
        return compiled

    def __repr__(self) -> str:
        return f"<Report of {self._job.label}: route={self.route!r}, reason={self.reason!r}>"
