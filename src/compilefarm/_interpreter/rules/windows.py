"""Reductions over sliding windows, and their derivatives."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..table import Exact, rule
from .moves import pad
from .reductions import identity


def windows(x: Any, fill: Any, sizes: Any, strides: Any, padding: Any, spacing: Any, dilation: Any) -> Any:
    """A view with an axis for each of the windows' places, and then one for each axis within a window."""
    padded = pad(x, fill, padding_config=[(*ends, step - 1) for ends, step in zip(padding, spacing, strict=True)])
    spans = [(size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True)]
    return sliding_window_view(padded, spans)[tuple(slice(None, None, step) for step in (*strides, *dilation))]


def _geometry(equation: Any) -> tuple[Any, ...]:
    given = equation.params
    ones = [1] * len(given["padding"])
    spacing, dilation = given.get("base_dilation", ones), given.get("window_dilation", ones)
    return given["window_dimensions"], given["window_strides"], given["padding"], spacing, dilation


windowed = functools.partial(rule, ignores="window_dimensions window_strides padding base_dilation window_dilation")


def _by_offset(x: Any, fill: Any, equation: Any) -> list[Any]:
    """For each place within a window, the item that every window has there."""
    view = windows(x, fill, *_geometry(equation))
    return [view[(..., *offset)] for offset in np.ndindex(view.shape[x.ndim :])]


def _register(name: str, combine: Any, exact: Exact) -> None:
    windowed(name, exact)(
        lambda x, *, equation: functools.reduce(combine, _by_offset(x, identity(combine, x.dtype), equation))
    )


_register("reduce_window_sum", np.add, Exact.INTEGERS)
_register("reduce_window_max", np.maximum, Exact.CHOOSES)
_register("reduce_window_min", np.minimum, Exact.CHOOSES)


@windowed("reduce_window", halves=True)
def _reduce_window(*operands: Any, jaxpr: Any, consts: Any, equation: Any, out: Any) -> Any:
    given, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    totals = [np.full(out.shape, first) for first in initial]
    for items in zip(*(_by_offset(x, fill, equation) for x, fill in zip(given, initial, strict=True)), strict=True):
        totals = jaxpr.over_arrays(*totals, *items)
    return totals


def _chosen(x: Any, comparison: Any, equation: Any) -> Any:
    """For each window, the flat index of its first largest or smallest item. Padding has the index -1."""
    combine, choose = {"ge": (np.maximum, np.argmax), "le": (np.minimum, np.argmin)}[comparison.name]
    places = np.stack(_by_offset(np.arange(x.size).reshape(x.shape), -1, equation))
    best = choose(np.stack(_by_offset(x, identity(combine, x.dtype), equation)), 0)
    return np.take_along_axis(places, best[None], 0)[0]


@windowed("select_and_scatter_add")
def _select_and_scatter_add(source: Any, x: Any, *, select_prim: Any, equation: Any) -> Any:
    result = np.zeros(x.size + 1, source.dtype)
    np.add.at(result, _chosen(x, select_prim, equation), source)
    return result[:-1].reshape(x.shape)


@windowed("select_and_gather_add")
def _select_and_gather_add(tangents: Any, x: Any, *, select_prim: Any, equation: Any) -> Any:
    return np.append(tangents, tangents.dtype.type(0))[_chosen(x, select_prim, equation)]
