"""Wrappers such as `equinox.filter_jit`, which rearrange their arguments and pass them to a jit object of their own.

We replace only that object, so the wrapper's handling of static values, donation and errors stays its own.
For any other function these do nothing.
"""

import copy
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from .._keys import libraries, recipes
from .spec import Spec


def _attribute(function: Any) -> str | None:
    name = libraries.FILTERS.get(recipes.type_name(type(function)))
    return name if name and hasattr(function, name) else None


def jit_inside(function: Any) -> Any:
    name = _attribute(function)
    return getattr(function, name) if name else function


def around(function: Any, replacement: Any) -> Any:
    """The function, with this in place of the jit object inside it."""
    if not (name := _attribute(function)):
        return replacement
    rewired = copy.copy(function)
    object.__setattr__(rewired, name, replacement)
    return rewired


class _Reached(Exception):
    pass


def inner_spec(function: Any, spec: Spec) -> Spec:
    """The arguments that the jit object inside would get."""
    if not _attribute(function):
        return spec
    abstract: dict[int, tuple[Any, Any]] = {}

    def disguise(leaf: Any) -> Any:
        """The wrapper would take a ShapeDtypeStruct for a static value."""
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        array = np.empty(0)
        abstract[id(array)] = array, leaf
        return array

    def lower(*args: Any) -> None:
        raise _Reached(*args)

    args, kwargs = jax.tree.map(disguise, (spec.args, spec.kwargs))
    try:
        around(function, SimpleNamespace(lower=lower)).lower(*args, **kwargs)
    except _Reached as reached:
        inner = Spec(*jax.tree.map(lambda leaf: abstract.get(id(leaf), (None, leaf))[1], reached.args))
    return inner if spec.device is None else inner.on(spec.device)
