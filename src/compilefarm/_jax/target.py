"""The target: everything about this process that decides whether an executable can run in it, and with what bits."""

import contextlib
import platform
import sys

import jax
import jaxlib.version

from .._digest import digest
from .._unmocked import os
from . import cpu, private
from .compiling import digest_options

THREADS = "XLA's thread count"
_CUDA_LIBRARIES = ("cuda_driver", "cuda_runtime", "cudnn", "cublas", "cufft", "cusolver", "cusparse")


def versions() -> dict[str, str]:
    return {
        "Python": f"{sys.implementation.name} {platform.python_version()} on {sys.platform}",
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
    }


def target() -> dict[str, str]:
    """Labelled parts. This starts the backend, since XLA's flags and the devices are fixed only then."""
    device = jax.local_devices()[0]
    parts = _common() | {"the CPU": cpu.description()}
    if not cpu.baseline():  # Those builds are for machines of any size.
        parts[THREADS] = str(cpu.threads())
    if device.platform == "gpu":
        parts["the CUDA libraries"] = cuda_libraries()
    if device.platform == "tpu":
        parts["LIBTPU_INIT_ARGS"] = digest(os.environ.get("LIBTPU_INIT_ARGS", ""))
    if jax.process_count() > 1:
        parts["the process"] = f"{jax.process_index()} of {jax.process_count()}"
    return parts


def first_releases() -> dict[str, str] | None:
    """The target as the first release described it, where that was enough: on one process's own CPU."""
    if jax.local_devices()[0].platform != "cpu" or jax.process_count() > 1 or cpu.baseline():
        return None
    return _common() | {"the CPU": cpu.as_the_system_says()}


def _common() -> dict[str, str]:
    device = jax.local_devices()[0]
    return {
        **versions(),
        "the backend": f"{device.client.platform} {' '.join(device.client.platform_version.split())}",
        "the device kind": f"{device.device_kind} {getattr(device, 'compute_capability', '')}".strip(),
        "the CPU": "",
        "XLA_FLAGS": digest_options(private.CompileOptions()),
    }


def cuda_libraries() -> str:
    """As they were loaded. They may come from the system, and so be in no package's identity."""
    names = [name for name in sys.modules.copy() if name.startswith(("jax_cuda", "jaxlib.cuda"))]
    found = []
    for module in [sys.modules[name] for name in names if name.endswith("._versions")]:
        for library in _CUDA_LIBRARIES:
            with contextlib.suppress(AttributeError, RuntimeError):  # It is not installed.
                found.append(f"{library} {getattr(module, f'{library}_get_version')()}")
    return ", ".join(found)
