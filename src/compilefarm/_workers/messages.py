"""What the parent and a worker say to each other. The user's objects are inside, as bytes, for the worker to open."""

import dataclasses
import itertools
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .._cache.entry import Entry
from .._keys.parts import differences

_serial = itertools.count()


def _token() -> str:
    return f"{os.getpid()}-{next(_serial)}-{os.urandom(4).hex()}"


class Startup(NamedTuple):
    """What is fixed when a worker starts. A task with another needs another worker."""

    variables: dict[str, str]
    options: dict[str, Any]
    # The parent's devices that the worker's stand for, if it sees only some.
    devices: tuple[tuple[str, int], ...] | None
    background: bool


@dataclasses.dataclass(frozen=True)
class Setting:
    """The caller's surroundings, shared by the jobs of one request."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    recursion_limit: int
    users_modules: frozenset[str]
    context: bytes
    target: dict[str, str]
    devices: int
    cache: str | None
    is_remote: bool = False  # The worker is on another machine, and asks the caller for what is in the cache.
    token: str = dataclasses.field(default_factory=_token)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A function with its signatures. Large arrays lie beside the pickle, so that parcels can share them."""

    data: bytes
    buffers: list[Any]
    modules: frozenset[str]
    absent: frozenset[str]
    token: str = dataclasses.field(default_factory=_token)


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    startup: Startup
    setting: Setting
    parcel: Parcel
    index: int
    digest: str
    timeout: float | None
    packages: dict[str, str]  # The installed ones that it uses, each with its description.
    kind: str  # A digest of all that it asks of a machine.
    only_count: bool = False  # Take a census of the trace, and go no further.


class Built(NamedTuple):
    program_key: str
    program: Entry
    wiring: bytes
    compiled: bool
    dependencies: dict[str, str]
    unrepeatable: str | None
    imports: list[str]
    warnings: list[tuple[str, str, str, str, int]]
    complaints: list[str]
    seconds: dict[str, float]
    peak_memory: int


class Refused(NamedTuple):
    """The worker's answer would not be the parent's. `parts` is its own fingerprint, if that is what differed."""

    reason: str
    parts: dict[str, str] | None = None
    compiled: bool = False
    dependencies: dict[str, str] | None = None
    unfit: bool = False  # The fault lies with the machine, which would refuse any job of this kind.

    def explained(self, parents_parts: dict[str, str]) -> str:
        return f"{self.reason}: {differences(parents_parts, self.parts)}" if self.parts else self.reason


class Counted(NamedTuple):
    census: Any
    unrepeatable: str | None


class Raised(NamedTuple):
    error: bytes
    summary: str
    traceback: str
    # Whether it would be rash to try again in the parent.
    final: bool
    dependencies: dict[str, str]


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


Outcome = Built | Counted | Refused | Raised | Died | TimedOut | Lost


class Wants(NamedTuple):
    """From a worker on another machine, which then waits for an `Offer`."""

    program_key: str


class Offer(NamedTuple):
    program: Entry | None


def connection(descriptor: int) -> Connection:
    """Take over a socket from another process, keeping it from any program that this one runs."""
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def send(connection: Connection, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    connection.send_bytes(pickle.dumps(([len(buffer.raw()) for buffer in buffers], data)))
    for buffer in buffers:
        view = buffer.raw()
        while view:
            view = view[os.write(connection.fileno(), view) :]


def receive(connection: Connection) -> Any:
    sizes, data = pickle.loads(connection.recv_bytes())
    buffers = [bytearray(size) for size in sizes]
    for buffer in buffers:
        view = memoryview(buffer)
        while view:
            count = os.readv(connection.fileno(), [view])
            if not count:
                raise EOFError
            view = view[count:]
    return pickle.loads(data, buffers=buffers)
