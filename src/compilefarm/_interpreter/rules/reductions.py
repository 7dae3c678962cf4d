"""Reductions, cumulative operations and sorts."""

import math
from typing import Any

import numpy as np

from ..table import Doubt, Exact, rule


def identity(combine: Any, dtype: Any) -> Any:
    if combine not in (np.maximum, np.minimum):
        return np.asarray(combine.identity).astype(dtype)
    is_lowest = combine is np.maximum
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max)
    return dtype.type(not is_lowest if dtype.kind == "b" else -np.inf if is_lowest else np.inf)


def _register(reduction: str, cumulative: str, combine: Any, exact: Exact) -> None:
    @rule(reduction, exact)
    def reduce(x: Any, *, axes: Any) -> Any:
        return combine.reduce(x, axes, x.dtype, initial=None if x.size else identity(combine, x.dtype))

    @rule(cumulative, exact)
    def accumulate(x: Any, *, axis: int, reverse: bool) -> Any:
        flipped = (axis,) * reverse
        return np.flip(combine.accumulate(np.flip(x, flipped), axis, x.dtype), flipped)


_register("reduce_sum", "cumsum", np.add, Exact.INTEGERS)
_register("reduce_prod", "cumprod", np.multiply, Exact.INTEGERS)
_register("reduce_max", "cummax", np.maximum, Exact.CHOOSES)
_register("reduce_min", "cummin", np.minimum, Exact.CHOOSES)
_register("reduce_and", "", np.bitwise_and, Exact.INTEGERS)
_register("reduce_or", "", np.bitwise_or, Exact.INTEGERS)
_register("reduce_xor", "", np.bitwise_xor, Exact.INTEGERS)
_register("", "cumlogsumexp", np.logaddexp, Exact.NEVER)

rule("argmax", Exact.CHOOSES)(lambda x, *, axes, index_dtype: x.argmax(*axes).astype(index_dtype))
rule("argmin", Exact.CHOOSES)(lambda x, *, axes, index_dtype: x.argmin(*axes).astype(index_dtype))


@rule("reduce", ignores="computation", halves=True)
def _reduce(*operands: Any, jaxpr: Any, dimensions: Any, out: Any) -> Any:
    """Neighbours are combined in rounds, so that each step works on whole arrays."""
    given, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    count = math.prod(given[0].shape[axis] for axis in dimensions)
    rows = [
        np.moveaxis(np.asarray(x), sorted(dimensions), range(len(dimensions))).reshape(count, *out.shape) for x in given
    ]
    rows = [np.concatenate([np.full((1, *out.shape), first), x]) for first, x in zip(initial, rows, strict=True)]
    while paired := len(rows[0]) // 2 * 2:
        combined = jaxpr.over_arrays(*(x[:paired:2] for x in rows), *(x[1:paired:2] for x in rows))
        rows = [np.concatenate([new, x[paired:]]) for new, x in zip(combined, rows, strict=True)]
    return [x[0] for x in rows]


@rule("sort", Exact.CHOOSES)
def _sort(*operands: Any, dimension: int, is_stable: bool, num_keys: int, is_exact: bool) -> Any:
    if is_exact and not is_stable and num_keys < len(operands):
        raise Doubt("XLA may order ties in any way")
    keys = [part for x in operands[:num_keys] for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    order = np.lexsort(keys[::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


@rule("top_k", Exact.CHOOSES)
def _top_k(x: Any, *, k: int, axis: int, is_exact: bool, is_stable: bool = True) -> Any:
    """Among equal items the first comes first."""
    if is_exact and not is_stable:
        raise Doubt("XLA may order ties in any way")
    order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int32)
