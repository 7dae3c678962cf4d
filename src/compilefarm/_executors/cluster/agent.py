"""What runs inside a Dask worker. It keeps workers of our own, passes bytes to them, and never imports JAX."""

import dataclasses
import functools
import os
import pickle
import platform
import threading
import time
from pathlib import Path
from typing import Any

import distributed

from ..._digest import digest
from ..._files import import_path, working_folder
from ..._fingerprint import packages
from .. import resources
from ..host import Host, HostSlot
from ..messages import Lost, Offer, Task, Wants

# The caller decides these, since they shape an executable. Which devices are visible is up to each machine.
CALLERS_VARIABLES = ("XLA_", "NPROC", "PJRT_", "COMPILEFARM_CPU", "COMPILEFARM_TRUST")

# Seconds before a worker is ended for a caller that has gone quiet. One that owes an answer may be waiting on a lock.
_IDLE, _UNANSWERED = 60, 3600
_TICK = 2

_host = Host()
_lock = threading.Lock()
_slots: dict[str, tuple[HostSlot, float]] = {}  # Each with the time at which it is given up.


@functools.cache
def software() -> dict[str, str]:
    """What must be the same on two machines before either may open the other's messages."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    ours = {"Python": platform.python_version(), "compilefarm": f"build {digest(sources)[:8]}"}
    return ours | {top: packages.describe(top) for top in ("jax", "jaxlib")}


def greet(dask_worker: Any) -> tuple[dict[str, str], int]:
    """What a caller needs to know of this machine before it sends anything."""
    free = resources.free_memory()
    return software(), min(free, dask_worker.memory_manager.memory_limit or free)


def run(name: str, packed: bytes, *blobs: Any) -> bytes:
    """One step of a job, in the slot of that name. As a Dask task, it holds one of the Dask worker's threads."""
    dask_worker = distributed.get_worker()
    key = dask_worker.get_current_task()
    message, fresh = pickle.loads(packed, buffers=blobs)
    with _lock:
        if isinstance(message, Offer) and not (name in _slots and _slots[name][0].is_occupied):
            return pickle.dumps(Lost())
        if not _slots:
            threading.Thread(target=_tidy, name="compilefarm-agent", daemon=True).start()
        slot = _slots[name][0] if name in _slots else _host.slot()
        _slots[name] = slot, float("inf")

    def on_stage(stage: str) -> None:
        # Dask cannot stop a thread. It marks the task when its caller cancels it, or dies.
        if getattr(dask_worker.state.tasks.get(key), "state", None) != "executing":
            slot.interrupt()

    outcome = None
    try:
        if isinstance(message, Offer):
            outcome = slot.tell(message, on_stage)
        else:
            outcome = slot.run(_settle(message), on_stage, fresh)
    finally:
        with _lock:
            _slots[name] = slot, time.monotonic() + (_UNANSWERED if isinstance(outcome, Wants) else _IDLE)
            _give_up([name] * slot.is_interrupted)
    return pickle.dumps(outcome)


def _settle(task: Task) -> Task:
    """Give a task this machine's environment and folders. The caller checks whatever tracing reads of them."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(CALLERS_VARIABLES)}
    caller = dataclasses.replace(
        task.caller, environment=ours | task.startup.variables, folder=working_folder(), path=import_path()
    )
    parcel = dataclasses.replace(
        task.parcel, data=bytes(task.parcel.data), buffers=list(map(pickle.PickleBuffer, task.parcel.buffers))
    )
    return dataclasses.replace(task, caller=caller, parcel=parcel)


def leave(prefix: str) -> None:
    """End one caller's workers."""
    with _lock:
        _give_up([name for name in _slots if name.startswith(prefix)])


def _tidy() -> None:
    while True:
        time.sleep(_TICK)
        with _lock:
            if not _slots:
                return
            now = time.monotonic()
            _give_up([name for name, (_, until) in _slots.items() if until < now])
            for slot, until in _slots.values():
                if until < now + _IDLE - _TICK:
                    slot.rest()


def _give_up(names: list[str]) -> None:
    for name in names:
        slot, until = _slots[name]
        slot.interrupt()
        if until < float("inf"):  # A busy one is left for its own thread to finish with.
            slot.vacate()
            del _slots[name]
    if names and not _slots:
        _host.stop()
