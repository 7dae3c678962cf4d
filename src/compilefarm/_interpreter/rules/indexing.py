"""Gather and scatter."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..table import Doubt, Exact, NoRule, rule

_HINTS = "unique_indices indices_are_sorted"


def _windows(x: Any, indices: Any, sizes: Any, indexed: Any, batched: Any, mode: Any) -> tuple[Any, Any]:
    """For each index, the window that starts there or as near as fits, and whether the index was within bounds.

    `indexed` are the axes that an index gives starts for. `batched` pairs other axes with axes of the indices.
    """
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise NoRule(mode.name)
    batch = indices.shape[:-1]
    starts, is_within = [np.zeros(batch, np.intp)] * x.ndim, np.ones(batch, bool)
    for place, axis in enumerate(indexed):
        given = indices[..., place].astype(np.intp if indices.dtype.kind == "i" else np.uintp)
        within = np.minimum(np.maximum(given, 0), x.shape[axis] - sizes[axis])
        starts[axis], is_within = within.astype(np.intp), is_within & (within == given)
    for axis, of_indices in batched:
        starts[axis] = np.broadcast_to(np.indices(batch, sparse=True)[of_indices], batch)
    return sliding_window_view(x, sizes)[tuple(starts)] if x.ndim else np.full(batch, x), is_within


@rule("gather", Exact.MOVES, ignores=_HINTS)
def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any = None
) -> Any:
    numbers, batch = dimension_numbers, indices.shape[:-1]
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    windows, is_within = _windows(x, indices, slice_sizes, numbers.start_index_map, batched, mode)
    if mode.name == "FILL_OR_DROP" and not is_within.all():
        windows = np.array(windows)
        windows[~is_within] = np.asarray(fill_value).astype(
            x.dtype, casting="unsafe" if fill_value is not None else "no"
        )
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    result = windows.reshape((*batch, *(size for axis, size in enumerate(slice_sizes) if axis not in dropped)))
    return np.moveaxis(result, range(len(batch), result.ndim), numbers.offset_dims) if result.ndim else result


def _scatter(combine: Any, operands: Any, numbers: Any, mode: Any, is_exact: bool) -> Any:
    x, indices, updates = operands
    dropped, within_window = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}, numbers.update_window_dims
    given = (updates.shape[axis] for axis in within_window)
    sizes = [1 if axis in dropped else next(given) for axis in range(x.ndim)]
    batched = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    numbered = np.arange(x.size).reshape(x.shape)
    places, is_within = _windows(numbered, indices, sizes, numbers.scatter_dims_to_operand_dims, batched, mode)
    updates = np.moveaxis(np.asarray(updates), within_window, range(-len(within_window), 0)).reshape(places.shape)
    if mode.name != "CLIP" and not is_within.all():
        places, updates = places[is_within], updates[is_within]
    result, places, updates = x.flatten(), places.ravel(), updates.ravel()
    if is_exact and combine is None and np.unique(places).size < places.size:
        raise Doubt("XLA may write to one place in any order")
    combine.at(result, places, updates) if combine else result.put(places, updates)
    return result.reshape(x.shape)


def _register(name: str, combine: Any) -> None:
    """Plain `scatter` has a jaxpr only under `.at[].apply`, and then no rule."""
    ignores = f"{_HINTS} update_consts {'update_jaxpr' if combine else ''}"
    rule(name, Exact.INTEGERS if combine else Exact.MOVES, ignores)(
        lambda *operands, dimension_numbers, mode, is_exact: _scatter(
            combine, operands, dimension_numbers, mode, is_exact
        )
    )


_register("scatter", None)
_register("scatter-add", np.add)
_register("scatter-sub", np.subtract)
_register("scatter-mul", np.multiply)
_register("scatter-min", np.minimum)
_register("scatter-max", np.maximum)
