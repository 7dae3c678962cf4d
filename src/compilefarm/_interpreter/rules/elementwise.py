"""Arithmetic, comparisons, bits and conversions."""

import functools
from typing import Any

import numpy as np

from ..._jax.jaxprs import HALVES
from ..table import Doubt, Exact, rule

elementwise = functools.partial(rule, elementwise=True)

_UFUNCS: dict[Exact, dict[str, Any]] = {
    Exact.ROUNDS: {"add add_any": np.add, "sub": np.subtract, "mul": np.multiply, "square": np.square, "sqrt": np.sqrt},
    Exact.CHOOSES: {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
    | {"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite}
    | {"neg": np.negative, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil},
    Exact.INTEGERS: {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    Exact.NEVER: {name: getattr(np, name) for name in "exp exp2 expm1 log log2 cbrt real imag".split()}  # noqa: SIM905
    | {name: getattr(np, name) for name in "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2".split()},  # noqa: SIM905
}
for _exact, _functions in _UFUNCS.items():
    for _names, _function in _functions.items():
        elementwise(_names, _exact)(_function)

elementwise("rsqrt")(lambda x: 1 / np.sqrt(x))
elementwise("logistic")(lambda x: 1 / (1 + np.exp(-x)))
elementwise("one_minus_square")(lambda x: (1 - x) * (1 + x))
elementwise("fma fmuladd")(lambda x, y, z: (x * np.asarray(y, np.float64) + z).astype(x.dtype))
elementwise("pow")(lambda x, y: np.power(x, y.astype(x.dtype)))
elementwise("conj", ignores="input_dtype")(lambda x, *, out: np.conj(x).astype(out.dtype))
elementwise("nextafter", halves=True)(np.nextafter)
elementwise("clamp", Exact.CHOOSES)(lambda low, x, high: np.minimum(np.maximum(x, low), high))
elementwise("polynomial", ignores="unroll")(
    lambda x, *coefficients: functools.reduce(lambda total, each: total * x + each, reversed(coefficients))
)


@elementwise("log1p")
def _log1p(x: Any) -> Any:
    """NumPy's loses all precision on a small complex number."""
    if x.dtype.kind != "c":
        return np.log1p(x)
    small = np.log1p(x.real * (2 + x.real) + x.imag**2) / 2 + 1j * np.arctan2(x.imag, 1 + x.real)
    return np.where(abs(x) < 0.5, small, np.log1p(x))


@elementwise("complex")
def _complex(real: Any, imaginary: Any, *, out: Any) -> Any:
    result = np.empty(np.broadcast(real, imaginary).shape, out.dtype)
    result.real, result.imag = real, imaginary
    return result


@elementwise("integer_pow", Exact.INTEGERS)
def _integer_pow(x: Any, *, y: int) -> Any:
    """By squaring, as JAX does. `np.power` is many times slower on floats."""
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else np.ones_like(x)
    even = _integer_pow(x * x, y=y // 2)
    return even * x if y % 2 else even


@elementwise("div", Exact.INTEGERS)
def _divide(x: Any, y: Any, *, is_exact: bool) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(_is_zero(y, is_exact), ~x.dtype.type(0), (x - np.fmod(x, y)) // y)


@elementwise("rem", Exact.INTEGERS)
def _remainder(x: Any, y: Any, *, is_exact: bool) -> Any:
    return np.where(_is_zero(y, is_exact), x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _is_zero(divisor: Any, is_exact: bool) -> Any:
    if is_exact and not np.all(divisor):
        raise Doubt("XLA may simplify a division by zero")
    return divisor == 0


@elementwise("round", Exact.CHOOSES)
def _round(x: Any, *, rounding_method: Any) -> Any:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@elementwise("select_n", Exact.MOVES)
def _select(which: Any, result: Any, *others: Any) -> Any:
    if which.dtype == bool and others:
        return np.where(which, others[0], result)
    for number, other in enumerate(others, 1):
        result = np.where(which >= number, other, result)
    return result


def _as(kind: str, x: Any) -> Any:
    """The same bits, as signed or unsigned integers."""
    return x.view(f"{kind}{x.dtype.itemsize}")


# NumPy, like XLA, shifts every bit out when the distance is negative or too large.
elementwise("shift_left", Exact.INTEGERS)(np.left_shift)
elementwise("shift_right_logical", Exact.INTEGERS)(lambda x, y: (_as("u", x) >> _as("u", y)).view(x.dtype))
elementwise("shift_right_arithmetic", Exact.INTEGERS)(lambda x, y: (_as("i", x) >> _as("i", y)).view(x.dtype))
elementwise("population_count", Exact.INTEGERS)(lambda x: np.bitwise_count(_as("u", x)).astype(x.dtype))


@elementwise("clz", Exact.INTEGERS)
def _count_leading_zeros(x: Any) -> Any:
    filled = _as("u", x)
    for distance in 1, 2, 4, 8, 16, 32:
        filled = filled | filled >> distance
    return np.bitwise_count(~filled).astype(x.dtype)


@elementwise("convert_element_type", Exact.ROUNDS, ignores="weak_type", halves=True)
def _convert(x: Any, *, new_dtype: Any) -> Any:
    if x.dtype == new_dtype:
        return x
    x = x.real if x.dtype.kind == "c" != new_dtype.kind else x.astype(np.float32) if x.dtype in HALVES else x
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return x.astype(new_dtype)
    # XLA gives the nearest integer for a float that is out of range, and 0 for NaN.
    limits, integer = np.iinfo(new_dtype), new_dtype.type
    too_low, too_high = x < float(limits.min), x >= float(limits.max + 1)
    within = np.where(too_low | too_high | np.isnan(x), 0, x).astype(new_dtype)
    return np.where(too_low, integer(limits.min), np.where(too_high, integer(limits.max), within))


@elementwise("reduce_precision")
def _reduce_precision(x: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
    limits = np.finfo(x.dtype)
    if mantissa_bits < limits.nmant:
        fraction, exponent = np.frexp(x)
        x = np.ldexp(np.rint(np.ldexp(fraction, mantissa_bits + 1)), exponent - mantissa_bits - 1)
    if exponent_bits < limits.nexp:
        largest = 2 ** (exponent_bits - 1)
        x = np.where(abs(x) >= 2.0**largest, x * np.inf, np.where(abs(x) < 2.0 ** (2 - largest), x * 0, x))
    return x
