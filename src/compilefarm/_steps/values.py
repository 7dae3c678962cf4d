"""The immutable values that the steps take and return. Importing this imports no JAX."""

import contextlib
import dataclasses
import numbers
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .._guards.guard import Evidence
from .._reasons import Reason
from .._settings import INTERPRET_MODES, RETRACE_MODES, settings
from .._storage.entry import Entry
from .._storage.store import CacheOption
from .._unmocked import time

if TYPE_CHECKING:
    from .._fingerprint.snapshot import Snapshot
    from .._jax.context import Context
    from .._jax.executable import Executable
    from .._jax.signature import Signature

Route = Literal["cached", "retraced", "worker", "local"]


def check_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{option}: {value!r} is not a choice. Give one of {', '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class Policy:
    """The user's options. A `Function` keeps its own, for the signatures that it meets later."""

    cache: CacheOption = None
    retrace: str = "auto"
    salt: str | None = None
    timeout: float | None = None
    workers: int | None = None
    interpret: str | None = None

    def __post_init__(self) -> None:
        check_choice("retrace", self.retrace, RETRACE_MODES)
        if self.interpret is not None:
            check_choice("interpret", self.interpret, INTERPRET_MODES)
        if self.salt is not None and not isinstance(self.salt, str):
            raise TypeError(f"salt: {self.salt!r} is not a string. Give str(value), or None.")
        if self.timeout is not None:
            if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
                raise TypeError(f"timeout: {self.timeout!r} is not a number. Give seconds, or None for no limit.")
            if not float(self.timeout) > 0:
                raise ValueError(f"timeout: {self.timeout!r} is not positive. Give seconds, or None for no limit.")

    def in_force(self) -> "Policy":
        """With `COMPILEFARM_RETRACE`, which overrides every function in a process, and `COMPILEFARM_INTERPRET`."""
        retrace = self.retrace if settings().retrace == "auto" else settings().retrace
        return dataclasses.replace(self, retrace=retrace, interpret=self.interpret or settings().interpret)

    def covering(self, inner: "Policy") -> "Policy":
        """For a function that is, or calls, one with a policy of its own. Both salts count, and the stricter mode."""
        retrace = max(self.retrace, inner.retrace, key=("auto", "verify", "always").index)
        salts = [salt for salt in dict.fromkeys([self.salt, inner.salt]) if salt is not None]
        return dataclasses.replace(self, retrace=retrace, salt="\0".join(salts) if salts else None)


class Request(NamedTuple):
    """A function and one signature, under the caller's context."""

    label: str
    jitted: Any
    signature: "Signature | None"
    context: "Context"
    policy: Policy
    example: Any = None  # A `Spec` of real arguments, for when only `jax.jit` can serve it.
    jit_only: Reason | None = None  # Why it has no signature.


class Keyed(NamedTuple):
    key: str
    snapshot: "Snapshot"
    target_parts: dict[str, str]
    policy: Policy  # The request's, covering those of the functions that it calls.

    @property
    def objects(self) -> list[Any]:
        return self.snapshot.fingerprint.objects


class Artifact(NamedTuple):
    """An executable that any process with the same target can load."""

    program_key: str
    program: Entry
    convention: bytes = b""  # Pickled, with the job's objects as their places in the walk.
    imports: tuple[str, ...] = ()  # Modules that register what the program calls.

    def to_keep(self) -> "Artifact":
        return self._replace(program=self.program.set_aside(), convention=b"")


class Found(NamedTuple):
    """What a function key points to."""

    artifact: Artifact
    evidence: Evidence


class Certificate(NamedTuple):
    """What an isolated trace lowered to, when its worker is not to compile."""

    module: str  # A digest.
    outline: frozenset[str]  # Of all else that it gave.
    traced_half: bytes  # Of the calling convention, pickled with the writes.
    imports: tuple[str, ...]
    evidence: Evidence


class Span(NamedTuple):
    phase: str
    start: float
    seconds: float
    in_worker: bool
    thread: int  # The one that did the work, or waited on the worker.


class Stopwatch:
    """Times one job's phases. `announce` is told as each begins."""

    def __init__(self, announce: Callable[[str], None] = lambda phase: None) -> None:
        self.spans: list[Span] = []
        self._announce = announce

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._announce(name)
        started = time.perf_counter()
        yield
        self.spans.append(Span(name, started, time.perf_counter() - started, False, threading.get_ident()))

    def rename_last(self, name: str) -> None:
        self.spans[-1] = self.spans[-1]._replace(phase=name)


def seconds_by_phase(spans: "list[Span] | tuple[Span, ...]") -> dict[str, float]:
    seconds: dict[str, float] = {}
    for span in spans:
        seconds[span.phase] = seconds.get(span.phase, 0) + span.seconds
    return seconds


class Result(NamedTuple):
    label: str
    route: Route | None = None
    reason: Reason | None = None
    error: BaseException | None = None
    crashed_or_timed_out: bool = False
    executable: "Executable | None" = None
    compiled_by_jit: Any = None  # The `jax.stages.Compiled` of a job that has no executable of ours.
    artifact: Artifact | None = None  # Kept beside an executable, for pickles and bundles.
    function_key: str = ""
    spans: tuple[Span, ...] = ()
    peak_memory: int = 0
    size: int = 0  # Of the executable, compressed.
    seconds_saved: float = 0

    @property
    def outcome(self) -> str:
        return "failed" if self.error else str(self.route)

    @property
    def seconds(self) -> dict[str, float]:
        return seconds_by_phase(self.spans)

    @property
    def code(self) -> str | None:
        return self.reason.code.name.lower() if self.reason else None

    @property
    def prose(self) -> str:
        return str(self.reason or "")
