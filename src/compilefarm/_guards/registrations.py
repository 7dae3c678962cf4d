"""What a program can register for a class that is not its own. Other modules keep that, so no walk meets it."""

import collections.abc
import copyreg
import numbers
from typing import Any

import jax
import numpy as np

from .. import _libraries as libraries
from .._fingerprint.graph import ABSTRACT
from .._jax import pytrees

_OF_PYTHON = (collections.abc.__name__, numbers.__name__)
# Every import may register its own classes with Python's abstract ones, so only those that any trace meets count.
_EVERYDAY = (np.ndarray, np.float32, jax.Array, jax.core.Tracer, bool, int, float, str, list, tuple, dict, type(None))


def of(cls: Any) -> str:
    if not issubclass(type(cls), type):
        return ""
    if cls.__module__ in _OF_PYTHON:
        return str([issubclass(each, cls) for each in _EVERYDAY])
    reducer: Any = copyreg.dispatch_table.get(cls)
    reducers_home = getattr(reducer, "__module__", None)
    return str(
        [
            pytrees.is_node(cls),
            reducers_home if reducers_home not in libraries.PASSING_REDUCERS else None,
            *(issubclass(cls, abstract) for abstract in ABSTRACT),
        ]
    )
