"""Matrix products, convolutions and Fourier transforms."""

import functools
import math
from typing import Any

import numpy as np

from ..._jax.jaxprs import HALVES
from ..table import Exact, NoRule, rule
from .windows import windows


def _multiplied(left: Any, right: Any, precision: Any, out: Any) -> Any:
    if type(precision) is not tuple:
        raise NoRule("it names an algorithm")
    dtype = np.result_type(left, right, np.float32 if out.dtype in HALVES else out.dtype)
    return (
        np.matmul(left, right, dtype=dtype)
        if out.dtype in HALVES
        else np.matmul(left, right, dtype=dtype).astype(out.dtype, copy=False)
    )


@functools.lru_cache(maxsize=1024)
def _as_matrices(shape: tuple[int, ...], batch: Any, contracted: Any) -> tuple[list[int], list[int]]:
    """The order and the shape that make an operand a stack of matrices, whose rows are contracted."""
    groups = batch, [axis for axis in range(len(shape)) if axis not in (*batch, *contracted)], contracted
    return [axis for group in groups for axis in group], [math.prod(shape[axis] for axis in group) for group in groups]


@rule("dot_general", Exact.INTEGERS, ignores="preferred_element_type")
def _dot(left: Any, right: Any, *, dimension_numbers: Any, out: Any, precision: Any = ()) -> Any:
    (of_left, of_right), (left_batch, right_batch) = dimension_numbers
    order, shape = _as_matrices(left.shape, left_batch, of_left)
    left = left.transpose(order).reshape(shape)
    order, shape = _as_matrices(right.shape, right_batch, of_right)
    return _multiplied(left, right.transpose(order).reshape(shape).mT, precision, out).reshape(out.shape)


@rule("conv_general_dilated", ignores="preferred_element_type")
def _convolve(
    x: Any,
    kernel: Any,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    out: Any,
    precision: Any = (),
) -> Any:
    """One matrix product for each group, of every window with every filter."""
    of_x, of_kernel, of_result = dimension_numbers
    x, kernel = x.transpose(of_x[0], *of_x[2:], of_x[1]), kernel.transpose(*of_kernel[2:], of_kernel[1], of_kernel[0])
    rank, groups = x.ndim - 2, feature_group_count * batch_group_count
    if batch_group_count > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = np.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)

    def spatial(given: Any, usual: Any = 1) -> tuple[Any, ...]:
        return usual, usual, *given, usual

    sizes, strides, ends = spatial(kernel.shape[:-2]), spatial(window_strides), spatial(padding, (0, 0))
    view = windows(x, 0, sizes, strides, ends, spatial(lhs_dilation), spatial(rhs_dilation))
    places = view.shape[1 : rank + 2]
    rows = np.moveaxis(view, rank + 2, -1).reshape(groups, math.prod(places), -1)
    result = _multiplied(rows, kernel.reshape(rows.shape[-1], groups, -1).swapaxes(0, 1), precision, out)
    return np.moveaxis(result.swapaxes(0, 1).reshape(*places, -1), -1, 1).transpose(np.argsort(of_result))


@rule("fft")
def _fft(x: Any, *, fft_type: Any, fft_lengths: Any, out: Any) -> Any:
    transform = getattr(np.fft, f"{fft_type.name.lower()}n")
    return transform(x, fft_lengths, range(-len(fft_lengths), 0)).astype(out.dtype)
