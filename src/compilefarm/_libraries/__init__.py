"""All that is special to one library. No library is imported on account of these rules."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Set
from typing import Any

from .._jax import rules as jax_rules
from .._reasons import Code, Fallback
from .._unmocked import mocked, os
from . import equinox, flax, numerics, numpyro, python
from .equinox import cut_stacks as cut_stacks
from .equinox import generated_from as generated_from
from .equinox import is_a_stack as is_a_stack
from .flax import MADE_ANEW as MADE_ANEW
from .pybind import is_made_by_pybind as is_made_by_pybind
from .pybind import is_native_enum as is_native_enum
from .rules import Rules
from .rules import State as State

_OTHERS = Rules(
    bookkeeping={"gin": "_OPERATIVE_CONFIG"},  # It is a log of the bindings that have been used.
    pure="markupsafe msgpack optree tree yaml",  # They only convert what they are given.
)
_ALL = python.RULES, numerics.RULES, flax.RULES, equinox.RULES, numpyro.RULES, _OTHERS

# Objects that a trace cannot tell from another, by the name of their type: the attribute that holds the other.
STANDS_FOR = {"compilefarm.Function": "_original", "compilefarm._guards.confinement.Diverted": "original"}
# Modules whose reducers for other people's types come and go with an import: Dask's, for this one. A worker has none.
PASSING_REDUCERS = ("tblib.pickling_support",)
# The pickling hooks of these classes write an archive, which is slow, holds the time, and fails during `fit`.
SAVING_HOOKS = ("keras.src.saving.keras_saveable.KerasSaveable",)
# Importing these starts a backend, after which the fork server could not fork.
START_A_BACKEND = ("blackjax",)


def _names(*lists: str) -> frozenset[str]:
    return frozenset(" ".join(lists).split())


_CORE, _MACHINERY = _names(numerics.CORE, python.CORE), _names(python.MACHINERY)
_SELF_CONTAINED = _names(python.SELF_CONTAINED, "compilefarm")
_REVIEWED = _names(*(rules.reviewed for rules in _ALL))
_PURE, _IMPURE = _names(*(rules.pure for rules in _ALL)), _names(python.IMPURE, numerics.IMPURE)
_CARRIED = [state for rules in _ALL for state in rules.carried]
_AMBIENT = [*python.RULES.carried, *numerics.RULES.carried]
HARMLESS, REVEALING = _names(*(rules.harmless for rules in _ALL)), _names(python.REVEALING, numerics.REVEALING)
_ALL_REVEALING, _RECORDED = _names(python.ALL_REVEALING), _names(python.RECORDED)


def is_core(module: str) -> bool:
    return module.partition(".")[0] in _CORE


def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def is_reviewed(module: str) -> bool:
    return module.partition(".")[0] in _REVIEWED


def has_its_calls_watched(module: str) -> bool:
    return not is_core(module) and not is_self_contained(module)


def is_self_contained(module: str) -> bool:
    return module.partition(".")[0] in _SELF_CONTAINED


def is_revealing(module: str, name: str) -> bool:
    """For a function that `REVEALING` does not list. A private one runs only for a public one, or for the collector."""
    is_private = name.startswith(("_", "<")) and name != "__init__"
    return module.partition(".")[0] in _ALL_REVEALING and not is_private and name not in _RECORDED


@functools.cache
def is_pure(name: str) -> bool:
    """For the dotted name of a native callable, or of a package that has some."""
    return name not in _IMPURE and (name in _PURE or ("." in name and is_pure(name.rpartition(".")[0])))


def is_opaque(kind: type) -> bool:
    """Whether there is nothing to compare in an object's attributes."""
    return kind.__module__ in ("typing", "typing_extensions") or jax_rules.is_tracing_state(kind)


@functools.cache
def bookkeeping(package: str) -> frozenset[str]:
    """What is carried to a worker counts as such too, since it is in the key."""
    carried = [state.path.rpartition(".")[2] for state in _CARRIED if state.module.partition(".")[0] == package]
    return _names(*carried, *(rules.bookkeeping.get(name, "") for rules in _ALL for name in ("", package)))


def is_named_as_a_cache(name: Any) -> bool:
    return type(name) is str and name.lower().rstrip("s0123456789").endswith(("cache", "cached", "memo"))


def current(reached: Set[str], is_jaxs_own: bool = False) -> dict[State, Any]:
    """The state of the libraries that a job reaches and, unless it is all JAX's, whatever is switched on in others."""
    if not is_jaxs_own and (name := mocked()):
        raise Fallback(Code.HANDLER, f"a mock of {name}")
    for rules in () if is_jaxs_own else _ALL:
        for state, handler in rules.handlers.items():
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
    prefixes = tuple(_names(*(rules.variables[name] for rules in _ALL for name in reached & rules.variables.keys())))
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
