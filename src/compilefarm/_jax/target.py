"""The target: everything about this process that decides whether an executable can run in it, and with what bits."""

import contextlib
import platform
import re
import shutil
import sys

import jax
import jaxlib.version

from .._digest import digest
from .._unmocked import os, subprocess
from . import cpu, private
from .compiling import digest_options

THREADS = "XLA's thread count"
_CUDA_LIBRARIES = ("cuda_driver", "cuda_runtime", "cudnn", "cublas", "cufft", "cusolver", "cusparse")


def versions() -> dict[str, str]:
    """An executable does not depend on Python, but the pickles that are stored with it need the same minor version."""
    return {
        "Python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor} on {sys.platform}",
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
    }


def host() -> dict[str, str]:
    """What a program for the CPU depends on. Builds for a baseline are for machines of any size."""
    return {"the CPU": cpu.description()} | ({} if cpu.baseline() else {THREADS: str(cpu.threads())})


def target() -> dict[str, str]:
    """Labelled parts. This starts the backend, since XLA's flags and the devices are fixed only then."""
    if jax.local_devices()[0].platform != "gpu":
        return _with_host()
    parts = {label: value for label, value in _with_host().items() if label not in host()}
    return parts | {"ptxas": ptxas_version()}


def _with_host() -> dict[str, str]:
    device, parts = jax.local_devices()[0], _common() | host()
    if device.platform == "gpu":
        parts["the CUDA libraries"] = cuda_libraries()
    if device.platform == "tpu":
        parts["LIBTPU_INIT_ARGS"] = digest(os.environ.get("LIBTPU_INIT_ARGS", ""))
    if jax.process_count() > 1:
        parts["the process"] = f"{jax.process_index()} of {jax.process_count()}"
    return parts


def earlier_targets() -> list[dict[str, str]]:
    """As the releases described it, latest first. The first one's was enough only on one process's own CPU."""
    found = [_with_host()]
    if jax.local_devices()[0].platform == "cpu" and jax.process_count() == 1 and not cpu.baseline():
        found.append(_common() | {"the CPU": cpu.as_the_system_says()})
    python = {"Python": f"{sys.implementation.name} {platform.python_version()} on {sys.platform}"}
    return [each | python for each in found]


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


def ptxas_version() -> str:
    """Of the assembler that XLA would find: that of JAX's own CUDA, or else the one on the path."""
    folder = vars(sys.modules["jax._src.lib"]).get("cuda_path")
    program = (folder and shutil.which("ptxas", path=os.path.join(folder, "bin"))) or shutil.which("ptxas")
    said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout if program else ""
    return next(iter(re.findall(r"\bV([\d.]+)", said)), "none")
