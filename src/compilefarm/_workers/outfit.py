"""Packs what a worker needs: the caller's surroundings, a function with its signatures, and the right devices."""

import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax

from .._digest import digest
from .._errors import Detour, summary
from .._jax import context, devices, objects
from .._jax.signature import Signature
from .._keys import packages
from .._keys.key import Observer, Snapshot
from .._keys.target import target
from .._shipping import pickler
from . import launch
from .messages import Parcel, Setting, Startup, Task

_BACKEND_VARIABLES = ("XLA_", "CUDA_", "HIP_", "ROCR_", "NPROC", "PJRT_")


def why_no_workers(platform: str, processes: int) -> str | None:
    if processes > 1:
        return "the job spans several hosts, and a worker cannot join them"
    if platform not in ("cpu", "gpu"):
        return f"a second process cannot open a {platform.upper()}"
    return None


def startup(used: Iterable[Any], everything: Sequence[Any], background: bool) -> Startup:
    """How to start a worker for a job that uses these of the default backend's devices."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_BACKEND_VARIABLES)}
    options = context.startup_options()
    chosen = [device for device in everything if device in used]
    if everything[0].platform != "gpu":
        return Startup(variables, options, None, background)
    # The parent may hold most of each GPU's memory already. A worker takes only what autotuning needs, and returns it.
    variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    if len(chosen) == len(everything):
        return Startup(variables, options, None, background)
    visible = ",".join(str(device.local_hardware_id) for device in chosen)
    options |= {name: visible for name in options if name.endswith("_visible_devices")}
    return Startup(variables, options, tuple((device.platform, device.id) for device in chosen), background)


class _Job(Protocol):
    jitted: Any
    signature: Signature | None
    snapshot: Snapshot | None

    @property
    def label(self) -> str: ...


class Outfitter:
    """For the jobs of one request. With `keep`, what it packs stays true if the user's arrays change later."""

    def __init__(self, observer: Observer, cache: str | None, background: bool, keep: bool) -> None:
        if reason := why_no_workers(jax.default_backend(), jax.process_count()):
            raise Detour(reason)
        self._observer, self._background = observer, background
        self._copies: dict[tuple[int, int], Any] | None = {} if keep else None
        self._startups: dict[frozenset[Any], Startup] = {}
        self._known_demands: dict[tuple[frozenset[str], frozenset[int]], tuple[dict[str, str], str]] = {}
        try:
            folder, packed_context = os.getcwd(), pickler.dumps(observer.context)
        except Exception as error:
            raise Detour(f"the caller's context cannot travel ({summary(error)})") from error
        self._setting = Setting(
            environment=dict(os.environ),
            folder=folder,
            path=launch.import_path(),
            argv=list(sys.argv),
            recursion_limit=sys.getrecursionlimit(),
            users_modules=packages.users_modules(),
            context=packed_context,
            target=target(),
            devices=jax.local_device_count(),
            cache=cache,
        )

    def tasks(self, jobs: Sequence[_Job], timeout: float | None) -> list[tuple[Task, frozenset[int]]]:
        """For jobs of one function: each one's task, and the GPUs that it will use."""
        contents = [(job.signature, job.snapshot) for job in jobs if job.signature and job.snapshot]
        parcel, tasks = self._parcel(jobs[0].jitted, contents), []
        for index, (job, (_, snapshot)) in enumerate(zip(jobs, contents, strict=True)):
            startup, gpus = self._startup(snapshot)
            used, kind = self._demands(snapshot.fingerprint.modules, gpus, startup)
            task = Task(job.label, startup, self._setting, parcel, index, snapshot.digest, timeout, used, kind)
            tasks.append((task, gpus))
        return tasks

    def _demands(self, modules: frozenset[str], gpus: frozenset[int], startup: Startup) -> tuple[dict[str, str], str]:
        if (modules, gpus) not in self._known_demands:
            tops = sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)
            used = {top: packages.describe(top) for top in tops}
            self._known_demands[modules, gpus] = used, digest(repr((used, startup, self._setting.target)))
        return self._known_demands[modules, gpus]

    def _parcel(self, jitted: Any, jobs: Sequence[tuple[Signature, Snapshot]]) -> Parcel:
        aside = pickler.SetAside(self._copies)
        bindings = self._observer.graph.bindings
        contents = jitted, [(signature, snapshot.library_state) for signature, snapshot in jobs]
        try:
            data = pickler.dumps(contents, bindings, buffers=aside)
        except Exception as error:
            raise Detour(f"it cannot be pickled ({summary(error)})") from error
        modules = frozenset().union(*(snapshot.fingerprint.modules for _, snapshot in jobs))
        buffers = list(map(pickle.PickleBuffer, aside.buffers))
        return Parcel(data, buffers, frozenset(filter(sys.modules.get, modules)), frozenset(bindings.absent))

    def _startup(self, snapshot: Snapshot) -> tuple[Startup, frozenset[int]]:
        """How to start the job's worker, and the GPUs that it will use."""
        everything = jax.local_devices()
        used = self._gpus(snapshot, everything) if everything[0].platform == "gpu" else frozenset()
        if used not in self._startups:
            self._startups[used] = startup(used, everything, self._background)
        return self._startups[used], frozenset(device.id for device in used)

    def _gpus(self, snapshot: Snapshot, everything: Sequence[Any]) -> frozenset[Any]:
        if any(map(self._observer.graph.has_met, devices.listings())):
            return frozenset(everything)
        found = {*filter(objects.is_device, snapshot.fingerprint.objects), *self._observer.context.devices()}
        return frozenset(found.intersection(everything) or everything[:1])
