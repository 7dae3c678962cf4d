"""The spec of the jit inside a library's own, such as `equinox.filter_jit`, found by letting the wrapper make it."""

from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from .._fingerprint.wrappers import around, jit_inside
from .spec import Spec


class _Reached(Exception):
    pass


def inner_spec(function: Any, spec: Spec) -> Spec:
    """The arguments that the jit object inside would get."""
    if jit_inside(function) is function:
        return spec
    abstract: dict[int, tuple[Any, Any]] = {}

    def disguise(leaf: Any) -> Any:
        """The wrapper would take a ShapeDtypeStruct for a static value."""
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        array = np.empty(0)
        abstract[id(array)] = array, leaf
        return array

    def lower(*args: Any, **kwargs: Any) -> None:
        raise _Reached(args, kwargs)

    args, kwargs = spec.args, spec.kwargs
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
        args, kwargs = jax.tree.map(disguise, (args, kwargs))
    try:
        around(function, SimpleNamespace(lower=lower)).lower(*args, **kwargs)
    except _Reached as reached:
        args, kwargs = reached.args
    if abstract:
        args, kwargs = jax.tree.map(lambda leaf: abstract.get(id(leaf), (None, leaf))[1], (args, kwargs))
    inner = Spec(*args, **kwargs)
    return inner if spec.device is None else inner.on(spec.device)
