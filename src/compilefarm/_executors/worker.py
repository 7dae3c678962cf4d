"""A worker's life: tie it to the fork server, start a backend like the caller's, and answer tasks until killed."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jax
import psutil

from .. import _process
from .._errors import is_out_of_memory, summary
from .._fingerprint.target import target
from .._guards import confinement
from .._guards.guard import Evidence
from .._jax import context
from .._jax.compiling import Program
from .._reasons import Code, Reason
from .._storage.entry import Entry
from .._storage.programs import Supplier
from .._storage.store import Store
from . import launch
from .builder import Builder, set_environment
from .channel import adopt, receive, send
from .messages import Offer, Raised, Refused, Startup, Task, Wants

_PR_SET_PDEATHSIG = 1
_BACKGROUND_NICENESS = 10
_OBJECTS_PER_COLLECTION = 50_000  # Most of what tracing makes lives until its job ends.


def serve(server: int | None, channel: socket.socket, stages: socket.socket) -> NoReturn:
    gc.freeze()  # A collection would otherwise write to, and so copy, every page shared with the fork server.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()

    def announce(stage: str) -> None:
        stages.sendall(f"{stage} ".encode())

    def ask(program_keys: list[str]) -> Entry | None:
        send(channel, Wants(program_keys))
        offer: Offer = receive(channel)
        return offer.program

    try:
        if server is not None:
            _tie_to(server)
        startup, environment = receive(channel)
        try:
            _start_backend(startup, environment)
            builder = Builder(startup, announce, ask)
        except Exception as error:
            send(channel, Refused(Reason(Code.EXCLUSIVE_DEVICE, f"the device ({summary(error)})"), unfit=True))
            raise EOFError from None
        send(channel, "ready")
        caller = parcel = None
        while True:
            # A caller's state or a parcel that the last task had too is not sent again.
            task = receive(channel)
            caller, parcel = task.caller or caller, task.parcel or parcel
            task = dataclasses.replace(task, caller=caller, parcel=parcel)
            outcome = _compile(task, announce) if task.is_lowered else builder.build(task)
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            send(channel, outcome)
    except (EOFError, ConnectionError):
        os._exit(0)


def _compile(task: Task, announce: Callable[[str], None]) -> Offer | Raised:
    """A lowered program needs nothing of the caller's but its target."""
    announce("compile")
    supplier = Supplier(Store(None), task.name)
    try:
        if task.caller.target == target():
            supplier(Program.unpack(task.parcel.data))
    except Exception as error:
        return Raised(b"", summary(error), "", is_out_of_memory(error), Evidence())
    return Offer(supplier.entry)


def _tie_to(server: int) -> None:
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):  # When memory runs out, the kernel should pick us, not the parent.
            Path("/proc/self/oom_score_adj").write_text("500")
    if os.getppid() != server:
        raise EOFError


def _start_backend(startup: Startup, environment: dict[str, str]) -> None:
    if startup.background:
        lower = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", None)  # Windows has no niceness.
        psutil.Process().nice(lower) if lower else os.nice(_BACKGROUND_NICENESS)
    if startup.is_muted:
        with tempfile.TemporaryFile() as unread:
            for stream in 1, 2:
                os.dup2(unread.fileno(), stream)
    if startup.platform:
        confinement.restrict_this_thread()
    set_environment(environment | startup.variables)
    context.prepare_worker(startup.options)
    if (backend := jax.default_backend()) != startup.backend:  # JAX goes on with the CPU if CUDA does not start.
        raise RuntimeError(f"it has a {backend} in place of a {startup.backend}")


def main(server: int, *descriptors: int) -> NoReturn:
    _process.is_worker = True
    confinement.begin(os.environ.pop(launch.FOLDER_VARIABLE))
    serve(server, *map(adopt, descriptors))
