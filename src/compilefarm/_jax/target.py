"""The target: everything about this process that decides whether an executable can run in it."""

import functools
import itertools
import platform
import sys

import jax
import jaxlib.version
import numpy as np

from .._digest import digest
from . import private
from .compiling import digest_options

# The other flags describe the kernel, the hypervisor or a mitigation, and no compiler looks at them.
_INSTRUCTION_SETS = (
    "sse ssse pni avx amx fma f16c bmi adx aes vaes sha gfni pclmul vpclmul popcnt abm lzcnt movbe movdir cx16 apx xop "
    "fp asimd sve sme bf16 i8mm atomics crc32 lrcpc fcma jscvt frint"
)


@functools.cache
def _processor() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            first_core = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        facts = {key.strip(): value.strip() for key, _, value in first_core}
    except OSError:
        facts = {}
    listed = (facts.get("flags") or facts.get("Features") or "").split()
    features = [flag for flag in listed if flag.startswith(tuple(_INSTRUCTION_SETS.split()))]
    if not features:
        features = [name for name, present in np._core._multiarray_umath.__cpu_features__.items() if present]  # type: ignore[attr-defined]
    # XLA tunes for the model as well, which can change the order of floating-point operations.
    model = [facts[key] for key in ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part") if key in facts]
    return " ".join([platform.machine(), *model, "features", digest(" ".join(sorted(features)))[:12]])


def versions() -> dict[str, str]:
    return {
        "Python": f"{sys.implementation.name} {platform.python_version()} on {sys.platform}",
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
    }


def target() -> dict[str, str]:
    """Labelled parts. This starts the backend, since XLA's flags and the devices are fixed only then."""
    device = jax.local_devices()[0]
    return {
        **versions(),
        "the backend": f"{device.client.platform} {' '.join(device.client.platform_version.split())}",
        "the device kind": f"{device.device_kind} {getattr(device, 'compute_capability', '')}".strip(),
        "the CPU": _processor(),
        "XLA_FLAGS": digest_options(private.CompileOptions()),
    }
