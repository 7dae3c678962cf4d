"""How a job's worker is started: with the caller's devices, with some of them, or with CPU devices that stand in."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from .._fingerprint.target import target
from .._jax import context, devices
from .._jax.target import THREADS
from .._reasons import Code, Reason
from .._settings import settings
from .._unmocked import os
from .messages import Startup

_BACKEND_VARIABLES = ("XLA_", "CUDA_", "HIP_", "ROCR_", "NPROC", "PJRT_")


def with_devices(used: Iterable[Any], everything: Sequence[Any], background: bool) -> Startup:
    """How to start a worker for a job that uses these of the default backend's devices."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_BACKEND_VARIABLES)}
    variables |= {"COMPILEFARM_CPU": settings().cpu or "", "COMPILEFARM_TRUST": ",".join(settings().trust)}
    variables |= {"PJRT_NPROC": target()[THREADS]} if THREADS in target() else {}
    options = context.startup_options()
    chosen = [device for device in everything if device in used]
    if (backend := everything[0].platform) != "gpu":
        return Startup(variables, options, None, background, backend=backend)
    # A worker takes only what autotuning needs, and returns it.
    variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    startup = Startup(variables, options, None, background, backend=backend)
    if len(chosen) == len(everything):
        return startup._replace(gpus=tuple(device.local_hardware_id for device in chosen))
    return _seeing(startup._replace(devices=tuple((device.platform, device.id) for device in chosen)), chosen)


def _seeing(startup: Startup, gpus: Sequence[Any]) -> Startup:
    numbers = tuple(gpu.local_hardware_id for gpu in gpus)
    visible = {name: ",".join(map(str, numbers)) for name in startup.options if name.endswith("_visible_devices")}
    return startup._replace(options=startup.options | visible, gpus=numbers)


def alternatives(startup: Startup, everything: Sequence[Any]) -> tuple[Startup, ...]:
    """An executable for one GPU serves any of its kind, so each of those can stand for it in a worker."""
    if len(startup.gpus) != 1 or startup.devices is None:
        return ()
    kind = next(gpu.device_kind for gpu in everything if gpu.local_hardware_id in startup.gpus)
    return tuple(_seeing(startup, [gpu]) for gpu in everything if gpu.device_kind == kind)


def without_devices(background: bool) -> Startup:
    """For a worker that only lowers, for the caller's platform, and so needs no more than the CPU backend."""
    everything, abstract = jax.devices(), None
    if devices.address(everything[0])[0] != "cpu":
        abstract = devices.abstract_device(everything[0])
        with contextlib.suppress(RuntimeError):  # `JAX_PLATFORMS` may leave the CPU out.
            everything = [*everything, *jax.local_devices(backend="cpu")]
    options = {"jax_platforms": "cpu", "jax_platform_name": "", "jax_num_cpu_devices": len(everything)}
    addresses, platform = tuple(map(devices.address, everything)), jax.export.default_export_platform()
    return Startup({}, options, addresses, background, abstract_device=abstract, is_muted=True, platform=platform)


def why_compile_here(has_cluster: bool) -> Reason | None:
    """Why no worker is to open the device, if that is known without trying."""
    if settings().compile == "here":
        return Reason(Code.COMPILE_HERE)
    if jax.process_count() > 1:
        return Reason(Code.MULTI_HOST)
    if (backend := jax.default_backend()) not in ("cpu", "gpu"):
        return Reason(Code.EXCLUSIVE_DEVICE, f"a {backend.upper()}")
    if backend == "gpu" and not has_cluster and _preallocates():
        return Reason(Code.EXCLUSIVE_DEVICE, "a GPU whose memory this process has preallocated")
    return None


def _preallocates() -> bool:
    is_off = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0")
    return not is_off and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() != "platform"
