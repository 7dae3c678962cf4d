"""JAX keeps the trace of an inner jit, or of a loop's or a branch's body, and its other callers share that.

A write that is only replayed leaves no such trace, so the next caller would write a second time.
"""

import types
import weakref
from typing import Any

from .._fingerprint import wrappers
from .._fingerprint.graph import Graph
from .._fingerprint.walk import fingerprint
from .._jax import objects
from .._reasons import Code, Fallback
from .writes import Write


def is_any_among(traced: set[int], reached: list[Any]) -> bool:
    """Whether one of these objects, or the function inside one that is a jit, has its id in `traced`."""
    return any(id(objects.function_of(each) if objects.is_jit(each) else each) in traced for each in reached)


class InnerTraces:
    """Made before a trace. A function gains a weak reference when JAX keeps a trace of it."""

    def __init__(self, jitted: Any, reached: list[Any]) -> None:
        outer = objects.function_of(wrappers.jit_inside(jitted))
        functions = (each for each in reached if type(each) is types.FunctionType or objects.is_jit(each))
        inner = (objects.function_of(each) if objects.is_jit(each) else each for each in functions)
        self._references = [(each, weakref.getweakrefcount(each)) for each in inner if each is not outer]

    def require_no_writer(self, writes: list[Write], graph: Graph) -> None:
        written = {id(write.target) for write in writes if write.kind != "memo"}
        for function, before in self._references if written else ():
            is_kept = weakref.getweakrefcount(function) > before
            if is_kept and written & {*map(id, fingerprint(graph, {"": function}).objects)}:
                raise Fallback(Code.INNER_WRITES, getattr(function, "__name__", "?"))
