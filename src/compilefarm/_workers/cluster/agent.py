"""What runs inside a Dask worker. It keeps a pool of our own workers, passes bytes to them, and never imports JAX."""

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
from ..._keys import packages
from .. import launch, resources
from ..messages import Lost, Offer, Task, Wants
from ..pool import LocalPool, LocalSeat

# The caller decides these, since they shape an executable. Which devices are visible is up to each machine.
CALLERS_VARIABLES = ("XLA_", "NPROC", "PJRT_")

# Seconds before a worker is ended for a caller that has gone quiet. One that owes an answer may be waiting on a lock.
_IDLE, _UNANSWERED = 60, 3600
_TICK = 2

_pool = LocalPool()
_lock = threading.Lock()
_seats: dict[str, tuple[LocalSeat, float]] = {}  # Each with the time at which it is given up.


@functools.cache
def software() -> dict[str, str]:
    """What must be the same on two machines before either may open the other's messages."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    ours = {"Python": platform.python_version(), "compilefarm": f"build {digest(sources)[:8]}"}
    return ours | {top: packages.describe(top) for top in ("jax", "jaxlib")}


def greet(dask_worker: Any) -> tuple[dict[str, str], int]:
    """Callers of any release call this, so its name and its result stay as they are."""
    free = resources.free_memory()
    return software(), min(free, dask_worker.memory_manager.memory_limit or free)


def run(name: str, packed: bytes, *blobs: Any) -> bytes:
    """One step of a job, in the seat of that name. As a Dask task, it holds one of the Dask worker's threads."""
    dask_worker = distributed.get_worker()
    key = dask_worker.get_current_task()
    message, fresh = pickle.loads(packed, buffers=blobs)
    with _lock:
        if isinstance(message, Offer) and not (name in _seats and _seats[name][0].is_occupied):
            return pickle.dumps(Lost())
        if not _seats:
            threading.Thread(target=_tidy, name="compilefarm-agent", daemon=True).start()
        seat = _seats[name][0] if name in _seats else _pool.seat()
        _seats[name] = seat, float("inf")

    def on_stage(stage: str) -> None:
        # Dask cannot stop a thread. It marks the task when its caller cancels it, or dies.
        if getattr(dask_worker.state.tasks.get(key), "state", None) != "executing":
            seat.interrupt()

    outcome = None
    try:
        if isinstance(message, Offer):
            outcome = seat.tell(message, on_stage)
        else:
            outcome = seat.run(_settle(message), on_stage, fresh)
    finally:
        with _lock:
            _seats[name] = seat, time.monotonic() + (_UNANSWERED if isinstance(outcome, Wants) else _IDLE)
            _give_up([name] * seat.is_interrupted)
    return pickle.dumps(outcome)


def _settle(task: Task) -> Task:
    """Give a task this machine's surroundings. The caller checks whatever tracing reads of them."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(CALLERS_VARIABLES)}
    setting = dataclasses.replace(
        task.setting, environment=ours | task.startup.variables, folder=os.getcwd(), path=launch.import_path()
    )
    parcel = dataclasses.replace(
        task.parcel, data=bytes(task.parcel.data), buffers=list(map(pickle.PickleBuffer, task.parcel.buffers))
    )
    return dataclasses.replace(task, setting=setting, parcel=parcel)


def leave(prefix: str) -> None:
    """End one caller's workers."""
    with _lock:
        _give_up([name for name in _seats if name.startswith(prefix)])


def _tidy() -> None:
    while True:
        time.sleep(_TICK)
        with _lock:
            if not _seats:
                return
            now = time.monotonic()
            _give_up([name for name, (_, until) in _seats.items() if until < now])
            for seat, until in _seats.values():
                if until < now + _IDLE - _TICK:
                    seat.rest()


def _give_up(names: list[str]) -> None:
    for name in names:
        seat, until = _seats[name]
        seat.interrupt()
        if until < float("inf"):  # A busy one is left for its own thread to finish with.
            seat.vacate()
            del _seats[name]
    if names and not _seats:
        _pool.stop()
