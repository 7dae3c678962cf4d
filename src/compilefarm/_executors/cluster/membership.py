"""A Dask cluster: which machines it has, and which of them may work for this process."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import distributed

from ..._errors import ignoring_errors, log_ignored, summary
from ..._fingerprint.parts import contrast
from ..._reasons import Code, Reason
from ..._unmocked import os, time
from . import agent
from .machine import DaskMachine

_CONNECTING = 4  # Seconds, as are the others.
_POLL = 0.5
_SILENCE = 30  # A scheduler that takes longer to answer counts as lost.
PATIENCE = 30  # For a first machine, or one to replace the last.
_MOST_NAMED, _MOST_DEMAND = 8, 2000
_LOST = "The cluster's scheduler was lost, so jobs are compiled here."


def _connect(cluster: Any) -> Any:
    if isinstance(cluster, distributed.Client):
        if cluster.asynchronous or cluster.status != "running":
            state = "asynchronous" if cluster.asynchronous else cluster.status
            raise ValueError(f"cluster: the Client is {state}. Give a running, blocking Client, or an address.")
        return cluster
    address = getattr(cluster, "scheduler_address", cluster)
    if not isinstance(address, str) or not address.strip():
        raise TypeError(f"cluster: {cluster!r} is not a cluster. Give a Dask Client, or tcp://host:port.")
    try:
        where = cluster.strip() if isinstance(cluster, str) else cluster
        return distributed.Client(where, timeout=_CONNECTING, set_as_default=False)
    except Exception as error:
        raise ConnectionError(
            f"cluster: no Dask scheduler answers at {address} ({summary(error)}). Check the address, and that "
            "`dask scheduler` is running there."
        ) from error


class Cluster:
    """A thread keeps the list of machines up to date, and after each look calls `on_change` for the jobs that wait."""

    def __init__(self, cluster: Any, on_change: Callable[[], int]) -> None:
        self._client, self._on_change = _connect(cluster), on_change
        self._is_ours = self._client is not cluster
        self._token = os.urandom(8).hex()
        self._lock = threading.Lock()
        self._machines: dict[str, DaskMachine] = {}
        self._greeters: dict[str, threading.Thread] = {}
        self._is_lost = False
        self._beats: dict[str, tuple[float, float]] = {}  # Each worker's last heartbeat, and when we first saw that.
        self._demand: list[Any] = []
        self._deadline: float | None = None
        self._misfits: dict[tuple[str, str], bool] = {}  # By machine and difference, with whether that has been said.
        self._notices: dict[str, bool] = {}
        self._stopped = threading.Event()
        self._look()
        give_up = time.monotonic() + _CONNECTING
        for greeter in list(self._greeters.values()):
            greeter.join(max(give_up - time.monotonic(), 0))
        threading.Thread(target=self._watch, name="compilefarm-cluster", daemon=True).start()

    def machines(self) -> list[DaskMachine]:
        return [machine for machine in list(self._machines.values()) if machine.size]

    def stop(self) -> None:
        self._stopped.set()
        self._show_demand(0)
        used = [address for address, machine in list(self._machines.items()) if machine.has_worked and machine.size]
        self._forget(list(self._machines))
        with ignoring_errors("telling Dask's workers to leave"):  # Workers that hear nothing leave by themselves.
            if used and self._client.status == "running":
                self._client.run(agent.leave, self._token, workers=used, on_error="ignore", callback_timeout=2)
        with ignoring_errors("closing Dask's client"):
            if self._is_ours:
                self._client.close(timeout=2)

    def why_stranded(self, kind: str | None) -> Reason | None:
        """Why jobs of this kind should no longer wait for the cluster, if that is so."""
        machines = self.machines()
        if any(machine.accepts(kind) for machine in machines):
            return None
        if self._is_lost or self._client.status != "running":
            self._tell(_LOST)
            return Reason(Code.CLUSTER_LOST)
        if machines and not self._greeters:
            return Reason(Code.CLUSTER_UNFIT)
        self._deadline = self._deadline or time.monotonic() + PATIENCE
        if time.monotonic() < self._deadline:
            return None
        self._tell(f"The cluster has had no machine for {PATIENCE} s, so jobs are compiled here until one joins.")
        return Reason(Code.CLUSTER_EMPTY)

    def new_notices(self) -> list[str]:
        """Each is given once. Machines that differ in the same way are named together."""
        with self._lock:
            by_difference: defaultdict[str, list[str]] = defaultdict(list)
            for (address, difference), is_said in self._misfits.items():
                by_difference[difference] += [address] * (not is_said)
            notices = [_misfit(names, difference) for difference, names in by_difference.items() if names]
            notices += [notice for notice, is_said in self._notices.items() if not is_said]
            self._misfits, self._notices = dict.fromkeys(self._misfits, True), dict.fromkeys(self._notices, True)
        return [f"compilefarm: {notice}" for notice in notices]

    def _tell(self, notice: str) -> None:
        with self._lock:
            self._notices.setdefault(notice, False)

    def _note_misfit(self, address: str, kind: str | None, difference: str) -> None:
        with self._lock:
            self._misfits.setdefault((address, difference), False)
        if self._greeters.keys() <= {address} and not any(machine.accepts(kind or "") for machine in self.machines()):
            self._tell("No machine of the cluster matches this one, so jobs that they cannot take are compiled here.")

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL):
            self._look()
            self._show_demand(self._on_change())
        self._show_demand(0)

    def _look(self) -> None:
        try:
            if self._client.status != "running":
                raise ConnectionError
            workers = self._client.sync(self._client.scheduler.identity, callback_timeout=_SILENCE)["workers"]
            threads, self._is_lost = self._able(workers), False
        except Exception:
            log_ignored("asking Dask for its workers")
            threads, self._is_lost = {}, True
            if not self._stopped.is_set():
                self._tell(_LOST)
        self._forget(
            [name for name, machine in list(self._machines.items()) if name not in threads or not machine.size]
        )
        for address in threads.keys() - self._greeters.keys() - self._machines.keys():
            greeter = threading.Thread(target=self._greet, args=[address, threads[address]], daemon=True)
            self._greeters[address] = greeter
            greeter.start()

    def _able(self, workers: dict[str, Any]) -> dict[str, int]:
        """The threads of those that would start a task: they are neither paused nor silent."""
        now, before = time.monotonic(), self._beats
        self._beats = {name: (worker["last_seen"], now) for name, worker in workers.items()}
        self._beats |= {name: beat for name, beat in before.items() if self._beats.get(name, (0,))[0] == beat[0]}
        return {
            name: worker["nthreads"]
            for name, worker in workers.items()
            if worker.get("status", "running") == "running" and now - self._beats[name][1] < _SILENCE / 2
        }

    def _show_demand(self, jobs: int) -> None:
        """An adaptive cluster grows with the tasks that wait in its scheduler. These stand for ours, and never run."""
        wanted = 0 if self._stopped.is_set() else min(jobs, _MOST_DEMAND)
        del self._demand[wanted:]
        with ignoring_errors("showing Dask the demand"):
            keys = [f"compilefarm-{self._token}-{os.urandom(4).hex()}" for _ in range(len(self._demand), wanted)]
            if keys:
                self._demand += self._client.map(int, [0] * len(keys), key=keys, resources={"compilefarm queue": 1})

    def _forget(self, addresses: list[str]) -> None:
        for address in addresses:
            if machine := self._machines.pop(address, None):
                machine.lose()

    def _greet(self, address: str, threads: int) -> None:
        try:
            answers = self._client.run(agent.greet, workers=[address], on_error="return", callback_timeout=4 * _SILENCE)
            if isinstance(answer := answers[address], OSError):
                raise answer
        except Exception:  # It has gone, or the scheduler has. The next look will tell.
            log_ignored("greeting a Dask worker")
            del self._greeters[address]
            return
        if isinstance(answer, BaseException):
            difference, memory = f"it cannot run this release of compilefarm ({summary(answer)})", 0
        else:
            difference, memory = contrast(agent.software(), answer[0]), answer[1]
        machine = DaskMachine(self._client, address, threads, memory, self._token, self._note_misfit)
        machine.takes_nothing = bool(difference)
        self._machines[address] = machine
        del self._greeters[address]
        if difference:
            self._note_misfit(address, None, difference)
        else:
            self._deadline = None


def _misfit(names: list[str], difference: str) -> str:
    listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"{listed} cannot take jobs from this process: {difference}."
