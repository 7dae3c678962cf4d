"""What the parent and a worker say to each other. The user's objects are inside, as bytes, for the worker to open."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from .._fingerprint.parts import differences
from .._guards.guard import Evidence
from .._reasons import Reason
from .._steps.values import Artifact, Certificate
from .._storage.entry import Entry
from .._unmocked import os

_serial = itertools.count()
WAITS = "waits"  # A worker says this among its stages when another process holds its program's lock.


def _token() -> str:
    return f"{os.getpid()}-{next(_serial)}-{os.urandom(4).hex()}"


class Startup(NamedTuple):
    """What is fixed when a worker starts. A task with another needs another worker."""

    variables: dict[str, str]
    options: dict[str, Any]
    # The parent's devices that the worker's stand for, if it sees only some.
    devices: tuple[tuple[str, int], ...] | None
    background: bool
    is_silent: bool = False  # Stop each trace before it prints, logs or writes a file.
    gpus: tuple[int, ...] = ()  # The machine's numbers for those that it opens.
    backend: str = "cpu"  # The platform that its own devices must have.
    abstract_device: Any = None  # The caller's, as meshes describe it, if CPU devices stand in for another kind.
    is_muted: bool = False  # What it prints is dropped, since the caller may trace too.
    platform: str | None = None  # The caller's, if the worker is only to lower for it and give a certificate.


@dataclasses.dataclass(frozen=True)
class CallerState:
    """The state of the caller's process, shared by the jobs of one request."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    recursion_limit: int
    log_levels: dict[str, tuple[int, bool]]  # Each logger's own, and whether it is disabled. "" is `logging.disable`.
    users_modules: frozenset[str]
    context: bytes
    target: dict[str, str]
    devices: int
    hash_seed: str = ""  # As its guard has it.
    is_remote: bool = False  # The worker is on another machine, and asks the caller for what is in the cache.
    token: str = dataclasses.field(default_factory=_token)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A function with its signatures. Large arrays lie beside the pickle, so that parcels can share them."""

    data: bytes
    buffers: list[Any]
    modules: tuple[str, ...]  # The installed ones for the fork server to import, in order.
    absent: frozenset[str]
    token: str = dataclasses.field(default_factory=_token)


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    startup: Startup
    caller: CallerState
    cache: str | None
    parcel: Parcel
    index: int
    digest: str
    timeout: float | None
    packages: dict[str, str]  # The installed ones that it uses, each with its description.
    kind: str  # A digest of all that it asks of a machine.
    asks_for_programs: bool = False  # The caller has a remote, which may hold one that the cache lacks.
    is_lowered: bool = False  # Its parcel is a lowered program, and the answer is an `Offer`.
    only_counts: bool = False  # Survey the trace, and compile nothing.
    is_traced_twice: bool = False  # The caller traces it too, so its writes to files are diverted.
    alternatives: tuple[Startup, ...] = ()  # For a job on one GPU, a start-up for each GPU of that kind.
    patchers: tuple[str, ...] = ()  # Installed modules to import first, since they patch others.
    avoided: frozenset[str] = frozenset()  # Installed state that no earlier job of its worker's may have read.


class Built(NamedTuple):
    artifact: Artifact
    evidence: Evidence
    compiled: bool
    pages: dict[str, Entry]  # Those of the evidence's that the worker has not yet sent for this request.
    is_first: bool  # The worker has had no other job.
    complaints: list[str]
    seconds: dict[str, float]
    peak_memory: int


class Lowered(NamedTuple):
    certificate: Certificate
    pages: dict[str, Entry]
    is_first: bool

    @property
    def evidence(self) -> Evidence:
        return self.certificate.evidence


class Refused(NamedTuple):
    """The worker's answer would not be the caller's. `parts` is its own fingerprint, if that is what differed."""

    reason: Reason
    parts: dict[str, str] | None = None
    compiled: bool = False
    evidence: Evidence | None = None  # As far as it had been recorded. None if no trace could be tried.
    unfit: bool = False  # The fault lies with the machine, which would refuse any job of this kind.

    def explained(self, callers_parts: dict[str, str]) -> Reason:
        return self.reason._replace(subject=differences(callers_parts, self.parts)) if self.parts else self.reason


class Counted(NamedTuple):
    survey: Any
    evidence: Evidence
    pages: dict[str, Entry]


class Raised(NamedTuple):
    error: bytes
    summary: str
    traceback: str
    would_harm_the_caller: bool  # It is an exit or a lack of memory, so the job is not traced again there.
    evidence: Evidence


class Died(NamedTuple):
    how: str
    stage: str
    memory: int


class TimedOut(NamedTuple):
    stage: str


class Outdated(NamedTuple):
    """The worker's caches hold something that is no longer so. Another worker should take the task."""


class Lost(NamedTuple):
    """The machine went away, or the scheduler did."""


Outcome = Built | Lowered | Counted | Refused | Raised | Died | TimedOut | Lost


class Wants(NamedTuple):
    """From a worker on another machine, which then waits for an `Offer`."""

    program_keys: list[str]


class Offer(NamedTuple):
    program: Entry | None
