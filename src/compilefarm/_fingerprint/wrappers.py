"""Libraries' own jits, such as `equinox.filter_jit` and `nnx.jit`. Each rearranges its arguments for a jit inside it.

We replace only that jit, so the wrapper's handling of static values, updates, donation and errors stays its own.
For any other function these do nothing.
"""

import contextlib
import copy
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import jax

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


# For bundles, which hold a wrapper's settings and none of its source.

_EQUINOX_SETTINGS = ("_dynamic_fun", "filter_warning", "donate_first", "donate_rest")


def source_among_statics(function: Any) -> Any:
    """Equinox passes the user's function to its jit as a static value."""
    return getattr(function, "_static_fun", None) if _attribute(function) else None


def describe(function: Any) -> dict[str, Any] | None:
    if not _attribute(function):
        return None
    is_equinox = source_among_statics(function) is not None
    parameters = (function._signature if is_equinox else inspect.signature(function.fun)).parameters.values()
    found: dict[str, Any] = {"parameters": [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]}
    if is_equinox:
        return found | {"equinox": {name: getattr(function, name) for name in _EQUINOX_SETTINGS}}
    shardings = jax.tree.leaves((function.in_shardings, function.out_shardings))
    if getattr(function, "partial_args", ()) or any(type(leaf).__name__ == "StateSharding" for leaf in shardings):
        raise ValueError("an nnx.jit with bound arguments or a StateSharding needs its source. Pickle it.")
    return found | {"nnx": {"graph": getattr(function, "graph", True), "graph_updates": not hasattr(function, "graph")}}


def rebuild(described: dict[str, Any], source: Any, static_source: Any, jitted: Any) -> Any:
    """A wrapper like the one described, around this jit. `source` has only to have the right parameters."""
    if "nnx" in described:
        wrapper, settings = importlib.import_module("flax.nnx").jit(source, **described["nnx"]), {}
    else:
        wrapper = importlib.import_module("equinox").filter_jit(source)
        settings = described["equinox"] | {"_static_fun": static_source}
    for name, value in (settings | {str(_attribute(wrapper)): jitted}).items():
        object.__setattr__(wrapper, name, value)
    return wrapper
