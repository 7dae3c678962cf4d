"""The caller's hold on one Dask worker, which is to us a machine with a slot for each of its threads."""

import concurrent.futures
import dataclasses
import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any

import distributed

from ..._digest import digest
from ..._errors import summary
from ..._reasons import Code, Reason
from ..._storage import programs
from ..._storage.store import Store
from ..messages import Built, Lost, Offer, Outcome, Refused, Task, Wants
from . import agent

_serial = itertools.count()
_LARGE = 1 << 16  # Bytes that are worth sending once, and not with each job.
_GONE = (OSError, concurrent.futures.CancelledError, distributed.KilledWorker)


class DaskMachine:
    def __init__(
        self,
        client: Any,
        address: str,
        size: int,
        memory: int,
        token: str,
        on_misfit: Callable[[str, str | None, str], None],
    ) -> None:
        self.client, self.address, self.size = client, address, size
        self._memory, self._token, self._on_misfit = memory, token, on_misfit
        self.takes_nothing = self.has_worked = False
        self._refused: set[str] = set()
        self._slots: set[DaskSlot] = set()
        self._sending = threading.Lock()
        self._blobs: dict[str, Any] = {}  # What Dask holds there for us, by content.

    def free_memory(self) -> int:
        return self._memory

    def accepts(self, kind: str | None) -> bool:
        return kind is not None and not self.takes_nothing and kind not in self._refused

    def refuse(self, kind: str, difference: str) -> None:
        self._refused.add(kind)
        self._on_misfit(self.address, kind, difference)

    def slot(self) -> "DaskSlot":
        slot = DaskSlot(self, f"{self._token}-{next(_serial)}")
        self._slots.add(slot)
        return slot

    def release(self, slot: "DaskSlot") -> None:
        self._slots.discard(slot)
        if not self._slots:
            self._blobs = {}

    def lose(self) -> None:
        self.size, self._blobs = 0, {}
        for slot in list(self._slots):
            slot.interrupt()

    def blob(self, buffer: pickle.PickleBuffer) -> Any:
        """A future for these bytes on the machine. They are sent only if they are not there yet."""
        name, blobs = digest(buffer.raw()), self._blobs
        with self._sending:
            if name not in blobs:
                (blobs[name],) = self.client.scatter([buffer.raw()], workers=[self.address], hash=False, direct=False)
        return blobs[name]


class DaskSlot:
    """A job takes two Dask tasks. The first traces, and asks whether the caller's cache has the program."""

    def __init__(self, machine: DaskMachine, name: str) -> None:
        self._machine, self._name = machine, name
        self.elsewhere = machine.address
        self._future: Any = None
        self._interrupted = False
        self._parcel: tuple[str, list[Any]] = "", []

    def run(self, task: Task, on_stage: Callable[[str], None], fresh: bool = False) -> Outcome:
        self._machine.has_worked = True
        try:
            outcome = self._build(task, on_stage, fresh)
        except Exception as error:
            is_gone = isinstance(error, _GONE) or self._machine.client.status != "running"
            outcome = Lost() if is_gone else Refused(_dask_failed(error), unfit=True)
        if isinstance(outcome, Lost) and not self._interrupted:
            self._machine.lose()
        elif isinstance(outcome, Refused) and outcome.unfit:
            reason = outcome.reason
            self._machine.refuse(task.kind, reason.subject if reason.code is Code.MACHINE_UNFIT else str(reason))
        return outcome

    def _build(self, task: Task, on_stage: Callable[[str], None], fresh: bool) -> Outcome:
        on_stage("trace")
        buffers: list[pickle.PickleBuffer] = []
        message = pickle.dumps((_for_export(task), fresh), protocol=5, buffer_callback=buffers.append)
        if self._parcel[0] != task.parcel.token:
            self._parcel = task.parcel.token, list(map(self._machine.blob, buffers))
        outcome = self._call(message, self._parcel[1], lambda: on_stage("trace"))
        if not isinstance(outcome, Wants):
            return outcome
        on_stage("compile")
        store, key = Store(task.cache), outcome.program_keys[0]
        with store.lock(key, wait=True):
            offer = Offer(programs.obtain(store, outcome.program_keys))
            outcome = self._call(pickle.dumps((offer, False)), [], lambda: on_stage("compile"))
            assert not isinstance(outcome, Wants)
            if isinstance(outcome, Built) and outcome.compiled:
                store.write(programs.KIND, key, outcome.artifact.program)
                outcome = outcome._replace(complaints=list(store.complaints))
        return outcome

    def _call(self, message: bytes, blobs: list[Any], tick: Callable[[], None]) -> Outcome | Wants:
        machine, key = self._machine, f"compilefarm-{self._name}-{next(_serial)}"
        future = self._future = machine.client.submit(
            agent.run, self._name, message, *blobs, key=key, workers=[machine.address]
        )
        try:
            while not self._interrupted and machine.size:
                try:
                    future.exception(timeout=5)  # Only the waiting is timed, since a large result is slow to fetch.
                except TimeoutError:
                    tick()
                else:
                    outcome: Outcome | Wants = pickle.loads(future.result())
                    return outcome
            return Lost()
        finally:
            future.release()

    def rest(self) -> None:
        """The machine looks after its own idle workers."""

    def interrupt(self) -> None:
        self._interrupted = True
        if future := self._future:
            future.release()

    def vacate(self) -> None:
        self._parcel = "", []
        self._machine.release(self)


def _dask_failed(error: Exception) -> Reason:
    return Reason(Code.MACHINE_UNFIT, f"Dask could not run a job there ({summary(error)})")


def _for_export(task: Task) -> Task:
    """Without what belongs to this machine. The environment may hold secrets, too."""
    variables = {
        name: value for name, value in task.startup.variables.items() if name.startswith(agent.CALLERS_VARIABLES)
    }
    startup, *others = (each._replace(variables=variables) for each in (task.startup, *task.alternatives))
    caller = dataclasses.replace(task.caller, environment={}, folder="", path=[], is_remote=True)
    data: Any = pickle.PickleBuffer(task.parcel.data) if len(task.parcel.data) >= _LARGE else task.parcel.data
    parcel = dataclasses.replace(task.parcel, data=data)
    return dataclasses.replace(
        task, startup=startup, alternatives=tuple(others), caller=caller, cache=None, parcel=parcel
    )
