"""Step 3: trace a function and lower it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from .. import _libraries as libraries
from .._errors import ignoring_errors
from .._fingerprint import recipes, wrappers
from .._fingerprint.graph import Graph
from .._fingerprint.target import program_keys
from .._fingerprint.walk import fingerprint
from .._guards.copies import CopyGraph
from .._jax import compiling, context, objects, program
from .._jax.executable import CallingConvention
from .._jax.program import Lowering
from .._jax.signature import Signature
from .._reasons import Code, Reason
from .._shipping import pickler
from .._shipping.unpickling import UnpickleContext
from .values import Request, Stopwatch


def trace(
    jitted: Any,
    signature: Signature,
    epoch: int | None,
    watch: Stopwatch,
    lower: bool = True,
    platform: str | None = None,
) -> Any:
    """A `Lowering`, or JAX's `Traced` without `lower`. It reuses no trace of another epoch. None is JAX's own."""
    with context.tracing_in(epoch) if epoch else contextlib.nullcontext(), wrappers.around_a_trace(jitted):
        with watch.phase("trace"):
            traced = program.trace(jitted, signature)
        if not lower:
            return traced
        with watch.phase("lower"):
            return Lowering(traced, platform)


def trace_request(request: Request, epoch: int | None, watch: Stopwatch, lower: bool = True) -> Any:
    """Trace under the request's context. Raises `Fallback` if only `jax.jit` can."""
    assert request.signature
    with request.context.applied():
        return trace(request.jitted, request.signature, epoch, watch, lower)


def gives(lowering: Lowering, key: str, convention: CallingConvention) -> bool:
    """Whether a lowering would compile to this program with this calling convention."""
    # A key with names holds the stack of whoever traced, so no other trace would match it.
    is_same = compiling.wants_names_in_keys() or key in program_keys(lowering.program().parts())
    return is_same and computes_alike(lowering.traced_half(), convention)


def computes_alike(*conventions: CallingConvention) -> bool:
    return len({fingerprint(Graph(), {"its constants": each.results_depend_on()}).digest for each in conventions}) == 1


def new_object_in(tree: Any, known: Sequence[Any]) -> Reason | None:
    """Names what an output tree holds that is equal only to itself and is not among the job's objects, if anything.

    Two traces give trees that do not match then, so every use of the function must share one trace.
    """
    copied = None
    with ignoring_errors("copying an output tree"):
        if not (copied := CopyGraph(known).copied(tree).objects):
            return None
        if pickler.loads(pickler.dumps(tree, known=known), UnpickleContext(may_make_classes=False), known) == tree:
            return None
    foreign = [each for each in copied or () if callable(each) or recipes.is_python_class(type(each))]
    suspects = [
        each
        for each in foreign
        if not libraries.is_core(type(each).__module__) and not recipes.overrides(type(each), "__eq__")
    ]
    # Tracebacks are in checkify's errors, and no two of those match anyway.
    if not suspects and any(map(objects.is_traceback, copied or ())):
        return None
    culprit = suspects[0] if suspects else tree
    return Reason(Code.NEW_OBJECT, getattr(culprit, "__qualname__", None) or f"a {type(culprit).__qualname__}")
