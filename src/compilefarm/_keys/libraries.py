"""All that is special to one library. No library is imported on account of these tables."""

import _locale
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Set
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._jax import rules
from .._reasons import Code, Fallback
from . import makers

# Recipes by the name of a type. See `recipes`.
RULES: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    # A counter, of which only sameness matters. A new one cannot collide with those that the worker has given out.
    "flax.ids.FlaxId": lambda _: (makers.new, ("flax.ids", "uuid")),
}

# Objects that a trace cannot tell from another, by the name of their type: the attribute that holds the other.
STANDS_FOR = {"compilefarm.Function": "_original"}

# Modules whose reducers for other people's types come and go with an import: Dask's, for this one. A worker has none.
PASSING_REDUCERS = ("tblib.pickling_support",)

# Their native code opens files itself. Some map them, which no count of the bytes read would show.
READ_FILES_NATIVELY = frozenset(
    "cv2 duckdb h5py lmdb netCDF4 polars pyarrow rasterio safetensors tables tensorstore".split()  # noqa: SIM905
)

# Importing these starts a backend, after which the fork server could not fork.
START_A_BACKEND = ("blackjax",)

# Environment variables that a library reads when it is imported, by prefix.
_VARIABLES = {"equinox": ("EQX_",), "flax": ("FLAX_", "NNX_"), "jaxtyping": ("JAXTYPING_",)}


# Every job runs these, and they keep much that changes from trace to trace. Their settings are in the context. So only
# their code, their constants and their tables of code are compared with a worker's.
_CORE = frozenset(["jax", "jaxlib", "numpy", "ml_dtypes", "opt_einsum"]) | frozenset(
    "abc collections contextlib copy copyreg dataclasses enum functools itertools math operator re types typing".split()  # noqa: SIM905
)
# What these hold belongs to one process. What tracing reads through them is recorded as it happens.
_MACHINERY = frozenset(
    """
    _thread asyncio atexit builtins compilefarm concurrent faulthandler gc importlib inspect io linecache logging
    multiprocessing os pickle posix posixpath site subprocess sys tempfile threading tokenize traceback warnings
    _py_warnings weakref _weakrefset zipimport
    """.split()  # noqa: SIM905
)
# Variables and attributes that differ between processes and cannot change a trace, by package.
_BOOKKEEPING = {
    "": "__doc__ __module__ __file__ __path__ __cached__ __loader__ __spec__ __builtins__ __warningregistry__ "
    "__slotnames__ __annotations__ __annotations_cache__ __annotate_func__ __static_attributes__ _abc_impl "
    "__abstractmethods__ __dataclass_fields__ __dataclass_params__ __dict__ __weakref__ __orig_bases__ __parameters__ "
    "cache_token _hash _classSetupFailed _class_cleanups tearDown_exceptions",  # The last three are unittest's.
    "jax": "compile_or_get_cached _all_registries _cpp_pjit _get_fastpath_data",
    "equinox": "_currently_initialising _has_dataclass_init",
    "flax": "uuid _STATE_DICT_REGISTRY update_context_stacks",  # The last is `wrappers.around_a_trace`'s concern.
    "gin": "_OPERATIVE_CONFIG",
    "multipledispatch": "_ordering",
    "typing": "_check_generic _collect_parameters",  # Importing typing_extensions replaces them.
}


@functools.cache
def is_core(package: str) -> bool:
    return package in _CORE


def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def is_opaque(kind: type) -> bool:
    """Whether there is nothing to compare in an object's attributes."""
    return is_machinery(kind.__module__) or kind.__module__ == "typing" or rules.is_tracing_state(kind)


@functools.cache
def bookkeeping(package: str) -> frozenset[str]:
    """What is carried to a worker counts as such too, since it is in the key."""
    carried = [state.path.rpartition(".")[2] for state in _CARRIED if state.module.partition(".")[0] == package]
    return frozenset([*_BOOKKEEPING[""].split(), *_BOOKKEEPING.get(package, "").split(), *carried])


def is_memo(name: Any) -> bool:
    """Whether a dict of this name may hold more, or less, in one process than in another."""
    return type(name) is str and name.lower().rstrip("s0123456789").endswith(("cache", "cached", "memo"))


def generated_from(function: Any) -> list[Any] | None:
    """What a library wrote a function from, if its code cannot count. beartype's has addresses in its names."""
    if not function.__code__.co_filename.startswith("<@beartype("):
        return None
    return [*(function.__kwdefaults__ or {}).values()]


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


class _Ambient:
    """Settings that NumPy and the standard library keep in native code. Each is empty while it is as Python starts."""

    _ERRORS: Any = MappingProxyType({"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"})
    _DECIMAL: Any = MappingProxyType(
        {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "clamp": 0}
    )
    _TRAPS = ("DivisionByZero", "InvalidOperation", "Overflow")

    @property
    def numpy_errors(self) -> dict[str, Any]:
        changed = {name: how for name, how in np.geterr().items() if how != self._ERRORS[name]}
        if {"call", "log"} & {*changed.values()}:
            raise Fallback(Code.HANDLER, "a NumPy error callback")
        return changed

    @numpy_errors.setter
    def numpy_errors(self, changed: dict[str, Any]) -> None:
        np.seterr(**(self._ERRORS | changed))

    @property
    def decimal_context(self) -> dict[str, Any]:
        if "decimal" not in sys.modules:
            return {}
        context = sys.modules["decimal"].getcontext()
        found = {
            name: getattr(context, name) for name in self._DECIMAL if getattr(context, name) != self._DECIMAL[name]
        }
        traps = tuple(sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on))
        return found | ({} if traps == self._TRAPS else {"traps": traps})

    @decimal_context.setter
    def decimal_context(self, changed: dict[str, Any]) -> None:
        import decimal

        traps = [getattr(decimal, name) for name in changed.get("traps", self._TRAPS)]
        decimal.setcontext(decimal.Context(**(self._DECIMAL | changed | {"traps": traps})))

    @property
    def locale(self) -> str:
        return "" if (found := _locale.setlocale(_locale.LC_NUMERIC)) == "C" else found

    @locale.setter
    def locale(self, name: str) -> None:
        _locale.setlocale(_locale.LC_NUMERIC, name or "C")


numpy_printing, ambient = _Printing(), _Ambient()

_AMBIENT = (
    State(__name__, "numpy_printing.options", empty_by_default=True),
    State(__name__, "ambient.numpy_errors", empty_by_default=True),
    State(__name__, "ambient.decimal_context", empty_by_default=True),
    State(__name__, "ambient.locale", empty_by_default=True),
)
_CARRIED = (
    *_AMBIENT,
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


def current(reached: Set[str], is_jaxs_own: bool = False) -> dict[State, Any]:
    """The state of the libraries that a job reaches and, unless it is all JAX's, whatever is switched on in others."""
    for state, handler in () if is_jaxs_own else _HANDLERS.items():
        if getattr(*state.holder(), None):
            raise Fallback(Code.HANDLER, handler)
    values = {}
    for state in _AMBIENT if is_jaxs_own else _CARRIED:
        holder, name = state.holder()
        value = getattr(holder, name, state)
        if value is not state and (value if state.empty_by_default else state.module.partition(".")[0] in reached):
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
