"""The CPU that XLA compiles for: this machine's, or the baseline that `COMPILEFARM_CPU` names."""

import contextlib
import functools
import itertools
import platform
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from .._digest import digest
from .._errors import log_ignored
from .._settings import settings
from .._unmocked import open, os

# The levels of the x86-64 psABI, in LLVM's words. Each includes those before it.
_LEVELS = {
    "x86-64-v2": "64bit cmov cx8 fxsr mmx sse sse2 crc32 cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}
# The other flags describe the kernel, the hypervisor or a mitigation, and no compiler looks at them.
_INSTRUCTION_SETS = (
    "sse ssse pni avx amx fma f16c bmi adx aes vaes sha gfni pclmul vpclmul popcnt abm lzcnt movbe movdir cx16 apx xop "
    "fp asimd sve sme bf16 i8mm atomics crc32 lrcpc fcma jscvt frint"
)
# The field numbers that lead through XLA's serialized topology to its triple, CPU name and features.
_PATH = 9, 2, 5


class Machine(NamedTuple):
    triple: str
    name: str
    features: str  # Such as "+avx,-avx2".


def _topology() -> Any:
    """Only a newer JAX can serialize it."""
    return topologies.get_attached_topology("cpu")


@functools.cache
def _native() -> Machine | None:
    """None if this JAX does not say."""
    try:
        message = _topology().serialize()
        for number in _PATH:
            message = dict(_fields(message))[number]
        return Machine(*(value.decode() for _, value in _fields(message)))
    except Exception:
        log_ignored("reading the CPU that XLA compiles for")
        return None


@functools.cache
def baseline() -> str | None:
    """Raises if one is asked for and cannot be had."""
    if not (name := settings().cpu):
        return None
    if (native := _native()) is None:
        raise RuntimeError(
            f"COMPILEFARM_CPU: jax {jax.__version__} cannot compile for another CPU. Install jax 0.12.1 or later, or "
            "unset it."
        )
    if lacking := [feature for feature in _features(name) if f"+{feature}" not in native.features.split(",")]:
        raise RuntimeError(
            f"COMPILEFARM_CPU: this CPU ({native.name}) cannot run code for {name}, since it lacks "
            f"{', '.join(lacking[:5])}. Give a lower baseline, or unset it."
        )
    return name


def _features(name: str) -> list[str]:
    return " ".join(list(_LEVELS.values())[: list(_LEVELS).index(name) + 1]).split()


@functools.cache
def baseline_devices() -> dict[int, Any]:
    """By id, devices that can only be compiled for."""
    name, native = baseline(), _native()
    assert name and native
    wanted = _features(name)
    known = [feature[1:] for feature in native.features.split(",")]
    features = ",".join(f"{'+' if feature in wanted else '-'}{feature}" for feature in known)
    machine = _message([(number, text.encode()) for number, text in enumerate((native.triple, name, features), 1)])
    topology = _replaced(_topology().serialize(), _PATH, machine)
    return {device.id: device for device in _topology().deserialize(topology).devices}


def description() -> str:
    native = _native()
    if (name := baseline()) and native:
        return f"{native.triple} {name}"
    return f"{native.triple} {native.name} features {digest(native.features)[:12]}" if native else as_the_system_says()


@functools.cache
def as_the_system_says() -> str:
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


def threads() -> int:
    """How many XLA divides a program's loops among, found as it finds it."""
    for name in "PJRT_NPROC", "NPROC":
        with contextlib.suppress(KeyError, ValueError):
            return int(os.environ[name])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Protocol buffers, as far as a topology needs: its fields are whole numbers and strings of bytes.


def _fields(message: bytes) -> list[tuple[int, Any]]:
    rest, fields = iter(message), list[tuple[int, Any]]()

    def number() -> int:
        byte = next(rest, 0)
        return byte if byte < 128 else (byte - 128) | number() << 7

    while tag := number():
        fields.append((tag >> 3, bytes(itertools.islice(rest, number())) if tag & 7 else number()))
    return fields


def _message(fields: list[tuple[int, Any]]) -> bytes:
    def number(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    return b"".join(
        number(tag << 3) + number(value)
        if isinstance(value, int)
        else number(tag << 3 | 2) + number(len(value)) + value
        for tag, value in fields
    )


def _replaced(message: bytes, path: tuple[int, ...], new: bytes) -> bytes:
    if not path:
        return new
    return _message([(n, _replaced(value, path[1:], new) if n == path[0] else value) for n, value in _fields(message)])
