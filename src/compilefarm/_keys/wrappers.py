"""Libraries' own jits, such as `equinox.filter_jit` and `nnx.jit`. Each rearranges its arguments for a jit inside it.

We replace only that jit, so the wrapper's handling of static values, updates, donation and errors stays its own.
For any other function these do nothing.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from .._jax import objects
from .recipes import type_name

_NNX = "flax.nnx.transforms.compilation"
# By the name of the wrapper's type, the attribute that holds its jit.
_INSIDE = {
    "equinox._jit._JitWrapper": "_cached",
    f"{_NNX}.JitWrapped": "jitted_fn",
    f"{_NNX}.SimpleJitWrapped": "jitted_fn",
}


def _attribute(function: Any) -> str | None:
    name = _INSIDE.get(type_name(type(function)))
    return name if name and hasattr(function, name) else None


def jit_inside(function: Any) -> Any:
    name = _attribute(function)
    return getattr(function, name) if name else function


def around(function: Any, replacement: Any) -> Any:
    """The function, with this in place of the jit inside it."""
    if not (name := _attribute(function)):
        return replacement
    rewired = copy.copy(function)
    object.__setattr__(rewired, name, replacement)
    if owner_of(jit_inside(function)) is function:  # It files its calls under itself, where its jit looks for them.
        alike = {"__hash__": lambda _: hash(function), "__eq__": lambda self, other: other is self or other is function}
        rewired.__class__ = type(type(function).__name__, (type(function),), alike)
    return rewired


def owner_of(jitted: Any) -> Any:
    """The `nnx.jit` that a jit is inside and refers back to, if any. It has to be pickled first."""
    function = objects.function_of(jitted)
    return function.ctxtag if type_name(type(function)) == f"{_NNX}.JitFn" else None


@contextlib.contextmanager
def around_a_trace(jitted: Any) -> Iterator[None]:
    """`nnx.jit` notes which modules go in, and its jit looks for that note."""
    if (owner := owner_of(jitted)) is None:
        yield
        return
    graphs = sys.modules["flax.nnx.graphlib"]
    with graphs.update_context(owner):
        with graphs.split_context(owner):
            pass
        yield
