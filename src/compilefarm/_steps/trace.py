"""Step 3: trace a function and lower it."""

from typing import Any

from .._fingerprint import wrappers
from .._fingerprint.graph import Graph
from .._fingerprint.target import program_key
from .._fingerprint.walk import fingerprint
from .._jax import context, program
from .._jax.executable import CallingConvention
from .._jax.program import Lowering
from .._jax.signature import Signature
from .values import Request, Stopwatch


def trace(
    jitted: Any, signature: Signature, epoch: int, watch: Stopwatch, lower: bool = True, platform: str | None = None
) -> Any:
    """A `Lowering`, or JAX's `Traced` without `lower`. No trace from another epoch is reused."""
    with context.tracing_in(epoch), wrappers.around_a_trace(jitted):
        with watch.phase("trace"):
            traced = program.trace(jitted, signature)
        if not lower:
            return traced
        with watch.phase("lower"):
            return Lowering(traced, platform)


def trace_afresh(request: Request, watch: Stopwatch, lower: bool = True, epoch: int | None = None) -> Any:
    """Trace under the request's context, by default in a new epoch. Raises `Fallback` if only `jax.jit` can."""
    assert request.signature
    with request.context.applied():
        return trace(request.jitted, request.signature, epoch or context.new_epoch(), watch, lower)


def gives(lowering: Lowering, key: str, convention: CallingConvention) -> bool:
    """Whether a lowering would compile to this program with this calling convention."""
    is_alike = essence_digest(lowering.essence()) == essence_digest(convention.essence())
    return is_alike and program_key(lowering.program().parts()) == key


def essence_digest(essence: Any) -> str:
    return fingerprint(Graph(), {"its constants": essence}).digest
