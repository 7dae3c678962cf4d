"""All that is special to one library. No library is imported on account of these tables."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._reasons import Code, Fallback
from . import makers

# Recipes by the name of a type. See `recipes`.
RULES: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    # A counter, of which only sameness matters. A new one cannot collide with those that the worker has given out.
    "flax.ids.FlaxId": lambda _: (makers.new, ("flax.ids", "uuid")),
}

# Objects that a trace cannot tell from another, by the name of their type: the attribute that holds the other.
STANDS_FOR = {"compilefarm.Function": "_original"}

# Wrappers that sort arguments into traced and static, by the name of their type: the attribute that holds the jit.
FILTERS = {"equinox._jit._JitWrapper": "_cached"}

# Modules whose reducers for other people's types come and go with an import: Dask's, for this one. A worker has none.
PASSING_REDUCERS = ("tblib.pickling_support",)

# Importing these starts a backend, after which the fork server could not fork.
START_A_BACKEND = ("blackjax",)

# Environment variables that a library reads when it is imported, by prefix.
_VARIABLES = {"equinox": ("EQX_",), "flax": ("FLAX_", "NNX_"), "jaxtyping": ("JAXTYPING_",)}


class State(NamedTuple):
    """A value outside JAX's config that changes what a library traces."""

    module: str
    path: str
    empty_by_default: bool = False

    @property
    def label(self) -> str:
        return self.path if self.module == __name__ else f"{self.module}.{self.path}"

    def holder(self) -> tuple[Any, str]:
        *owners, name = self.path.split(".")
        return functools.reduce(
            lambda held, owner: getattr(held, owner, None), owners, sys.modules.get(self.module)
        ), name


class _Printing:
    """NumPy's print options, which `jax.debug.print` captures while tracing. Empty when they are the usual ones."""

    _USUAL = MappingProxyType(
        {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False, "floatmode": "maxprec"}
        | {"sign": "-", "nanstr": "nan", "infstr": "inf", "formatter": None}
    )

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in np.get_printoptions().items() if self._USUAL.get(name, value) != value}

    @options.setter
    def options(self, changed: dict[str, Any]) -> None:
        np.set_printoptions(**{**self._USUAL, **changed})


numpy_printing = _Printing()

_CARRIED = (
    State(__name__, "numpy_printing.options", empty_by_default=True),
    State("flax.core.spmd", "_axis_rules.rules", empty_by_default=True),
    State("flax.configurations", "config._values"),
    State("flax.nnx.variablelib", "VARIABLE_CONTEXT.variable_hijax_stack", empty_by_default=True),
    State("flax.nnx.variablelib", "VARIABLE_CONTEXT.variable_ref_stack", empty_by_default=True),
    State("flax.nnx.variablelib", "VARIABLE_CONTEXT.eager_shard_stack", empty_by_default=True),
    State("flax.nnx.graphlib", "GRAPH_CONTEXT.graph_mode_stack", empty_by_default=True),
    State("flax.nnx.graphlib", "GRAPH_CONTEXT.graph_updates_stack", empty_by_default=True),
    State("numpyro.distributions.distribution", "_VALIDATION_ENABLED"),
    State("numpyro.distributions.distribution", "Distribution._validate_args"),
    State("numpyro.util", "_DISABLE_CONTROL_FLOW_PRIM"),
    State("equinox._errors", "EQX_ON_ERROR"),
    State("equinox._errors", "EQX_ON_ERROR_BREAKPOINT_FRAMES"),
    State("jaxtyping._config", "config.jaxtyping_disable"),
)
# Tracing calls these, and they record what they see, so they must be called where they live.
_HANDLERS = {
    State("numpyro.primitives", "_PYRO_STACK"): "a NumPyro handler",
    State("flax.linen.module", "_global_interceptor_stack._storage"): "a Flax method interceptor",
}


def current(reached: Set[str]) -> dict[State, Any]:
    """The state of the libraries that a job reaches, and whatever is plainly switched on in any other."""
    for state, handler in _HANDLERS.items():
        if getattr(*state.holder(), None):
            raise Fallback(Code.HANDLER, handler)
    values = {}
    for state in _CARRIED:
        holder, name = state.holder()
        if hasattr(holder, name):
            value = getattr(holder, name)
            if value if state.empty_by_default else state.module.partition(".")[0] in reached:
                values[state] = value
    return values


def variables(reached: Set[str]) -> dict[str, str]:
    prefixes = tuple(prefix for package in reached & _VARIABLES.keys() for prefix in _VARIABLES[package])
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(prefixes)} if prefixes else {}


@contextlib.contextmanager
def applied(values: dict[State, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for state, value in values.items():
            importlib.import_module(state.module)
            holder, name = state.holder()
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
