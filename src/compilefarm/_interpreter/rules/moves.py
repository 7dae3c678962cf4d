"""Rules that make arrays or rearrange them, and compute nothing."""

import functools
import itertools
from typing import Any

import numpy as np

from ..._jax.jaxprs import dtype_of
from ..table import Exact, rule

move = functools.partial(rule, exact=Exact.MOVES)

move("copy stop_gradient random_clone name", ignores="name", elementwise=True)(lambda x: x)
move("optimization_barrier device_put", ignores="srcs copy_semantics")(lambda *operands: operands)
move("empty empty2", ignores="shape dtype memory_space")(lambda *, out: np.zeros(out.shape, dtype_of(out)))
move("squeeze", ignores="dimensions")(lambda x, *, out: x.reshape(out.shape))
move("transpose")(lambda x, *, permutation: x.transpose(permutation))
move("rev")(lambda x, *, dimensions: np.flip(x, dimensions))
move("tile")(lambda x, *, reps: np.tile(x, reps))
move("concatenate")(lambda *parts, dimension: np.concatenate(parts, dimension))
move("stack")(lambda *parts, axis: np.stack(parts, axis))
move("unstack")(lambda x, *, axis: list(np.moveaxis(x, axis, 0)))
move("split")(lambda x, *, sizes, axis: np.split(x, list(itertools.accumulate(sizes[:-1])), axis))


@move("reshape")
def _reshape(x: Any, *, new_sizes: Any, dimensions: Any = None) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


@move("bitcast_convert_type")
def _bitcast(x: Any, *, new_dtype: Any, out: Any) -> Any:
    return np.ascontiguousarray(x).reshape(-1).view(new_dtype).reshape(out.shape)


@move("broadcast_in_dim")
def broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any) -> Any:
    if x.ndim:
        aligned = [1] * len(shape)
        for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
            aligned[axis] = size
        x = (x.transpose(np.argsort(broadcast_dimensions)) if x.ndim > 1 else x).reshape(aligned)
    if x.shape == shape:
        return x
    result = np.empty(shape, x.dtype)  # For small arrays, copying is quicker than `np.broadcast_to`.
    result[...] = x
    return result


@rule("iota", Exact.ROUNDS)
def _iota(*, dtype: Any, shape: Any, dimension: int) -> Any:
    return broadcast(np.arange(shape[dimension]).astype(dtype), shape=shape, broadcast_dimensions=(dimension,))


@move("slice")
def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any = None) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))]


def _window(shape: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    """Moved so that it lies within the array."""
    within = [min(max(int(start), 0), whole - size) for start, size, whole in zip(starts, sizes, shape, strict=True)]
    return tuple([slice(start, start + size) for start, size in zip(within, sizes, strict=True)])


move("dynamic_slice")(lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)])


@move("dynamic_update_slice")
def _dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(x.shape, starts, update.shape)] = update
    return result


@move("pad")
def pad(x: Any, value: Any, *, padding_config: Any) -> Any:
    """Each axis has the padding before, after and between its items. Padding that is negative cuts items off."""
    shape, filled, kept = [], [], []
    for size, (before, after, between) in zip(x.shape, padding_config, strict=True):
        end = max(before, 0) + size + max(size - 1, 0) * between
        shape.append(end + max(after, 0))
        filled.append(slice(max(before, 0), end, between + 1))
        kept.append(slice(max(-before, 0), max(shape[-1] + min(after, 0), 0)))
    result = np.full(shape, value, x.dtype)
    result[tuple(filled)] = x
    return result[tuple(kept)]
