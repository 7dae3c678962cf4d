"""What this JAX lets us do. Each capability is lost alone, along with those that are built on it."""

import functools
from typing import NamedTuple

import jax
import jaxlib.version

from .._reasons import Code, Reason
from . import private

# On any other version of jax or jaxlib, each capability must pass its probe first.
TESTED = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")
TESTED_CPUS = ("x86_64", "AMD64")  # On any other, so must the interpreter's exact rules.


class Capability(NamedTuple):
    without_it: str
    built_on: tuple[str, ...] = ()


_TO_JIT = "calls go to jax.jit"
ALL = {
    "signature": Capability(_TO_JIT),
    "legacy_mesh": Capability("calls under `with mesh:` go to jax.jit"),
    "context": Capability(_TO_JIT),
    "program_cache": Capability("nothing is cached"),
    "lower": Capability(_TO_JIT, ("program_cache",)),
    "load": Capability(_TO_JIT, ("lower",)),
    "fast_call": Capability("calls are slower", ("load",)),
    "user_pytrees": Capability("jobs with pytree classes of your own are traced in your process"),
    "jit_hook": Capability("new jobs are traced in your process, and functions do not pickle"),
    "interception": Capability("`enable` skips no trace", ("jit_hook", "fast_call")),
    "interpreter": Capability("every program is compiled", ("interception", "context")),
    "export": Capability("bundles cannot be saved or loaded", ("signature",)),
    "fork": Capability("workers start more slowly"),
}

_failed_probes: dict[str, str] = {}


def is_tested() -> bool:
    return jax.__version__ in TESTED and jaxlib.version.__version__ in TESTED


def note_failed_probes(reasons: dict[str, str]) -> None:
    _failed_probes.update(reasons)
    why_not.cache_clear()


@functools.cache
def why_not(name: str) -> str | None:
    """Why a capability is lost, if it is. This runs no probe, and starts no backend."""
    for other in ALL[name].built_on:
        if why_not(other):
            return f"it is built on {other}"
    return next(filter(None, map(private.fault, private.NAMES.get(name, ()))), None) or _failed_probes.get(name)


def lacking(*names: str) -> Reason | None:
    """The first of these capabilities that is lost."""
    return next((Reason(Code.CAPABILITY, name, why) for name in names if (why := why_not(name))), None)


def losses() -> str | None:
    """Everything that is lost, in words."""
    lost = [f"{name} ({why_not(name)}), so {ALL[name].without_it}" for name in ALL if why_not(name)]
    if not lost:
        return None
    return (
        f"With jax {jax.__version__}, compilefarm has lost: {'; '.join(lost)}. Results stay right. "
        f"Upgrade compilefarm, or install jax=={TESTED[-1]}. `compilefarm doctor` checks again."
    )
