"""Whether interpreting a program gives XLA's bits: first by its equations, and then by the values that they meet."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._jax import jaxprs
from .._jax.jaxprs import HALVES, dtype_of
from .table import RULES, Doubt, Exact, NoRule

_SMALLEST_NORMAL = {np.dtype(np.float16): 2.0**-14, np.dtype(np.float64): 2.0**-1022}  # For the others it is 2**-126.


def _is_float(dtype: Any) -> bool:
    return dtype in HALVES or dtype.kind in "fc"


def _kind(equation: Any) -> Exact:
    """What the equation does with its own types, as MOVES, CHOOSES, ROUNDS, CALLS or LOOPS. Raises `NoRule`."""
    name = equation.primitive.name
    kind = RULES[name].exact if name in RULES else Exact.NEVER
    dtypes = [dtype_of(each.aval) for each in (*equation.invars, *equation.outvars)]
    if kind is Exact.NEVER or any(dtype is None for dtype in dtypes):
        raise NoRule(f"{name} is not exact")
    if kind in (Exact.MOVES, Exact.CALLS, Exact.LOOPS):
        return kind
    if not any(map(_is_float, dtypes)) or (name == "convert_element_type" and dtypes[0] == dtypes[1]):
        return Exact.MOVES
    if kind is Exact.INTEGERS or any(dtype.kind == "c" for dtype in dtypes):
        raise NoRule(f"{name} is not exact on {dtypes[0]}")
    if name not in ("convert_element_type", "iota"):
        return kind
    if dtypes[-1] in HALVES and (name == "iota" or dtypes[0].itemsize == 8 or dtypes[0].kind in "iu"):
        raise NoRule("XLA may round twice on the way to 16 bits")
    narrows = _is_float(dtypes[0]) and (dtypes[-1] in HALVES or dtypes[0].itemsize > dtypes[-1].itemsize)
    return Exact.ROUNDS if narrows and _is_float(dtypes[-1]) else Exact.CHOOSES


def rounds(jaxpr: Any, known: dict[int, bool]) -> bool:
    """Whether it rounds anything. Raises `NoRule` unless it is exact. `known` has the answers for inner jaxprs, by id.

    XLA merges a rounding with a later one: it fuses a multiply into an add, regroups constants, and keeps 16-bit
    floats in 32. So what has been rounded may be moved or, if it has 32 bits or more, compared, and nothing else.
    """
    if id(jaxpr) in known:
        return known[id(jaxpr)]
    rounded: set[int] = set()  # The ids of variables.
    for equation in jaxprs.opened(jaxpr)[0].eqns:
        kind = _kind(equation)
        if kind in (Exact.CALLS, Exact.LOOPS):
            held = [each for value in equation.params.values() for each in (value if type(value) is tuple else [value])]
            rounds_inside = any([rounds(inner, known) for inner in held if jaxprs.is_jaxpr(inner)])  # noqa: C419
            if rounds_inside and kind is Exact.LOOPS:
                raise NoRule("a loop rounds")
            kind = Exact.ROUNDS if rounds_inside else Exact.CHOOSES
        taken = [dtype_of(operand.aval) for operand in equation.invars if id(operand) in rounded]
        if taken and (kind is Exact.ROUNDS or (kind is Exact.CHOOSES and not HALVES.isdisjoint(taken))):
            raise NoRule("XLA may merge two roundings")
        if taken or kind is Exact.ROUNDS:
            rounded.update(id(result) for result in equation.outvars if _is_float(dtype_of(result.aval)))
    return known.setdefault(id(jaxpr), bool(rounded))


def guarded(function: Callable[..., Any], equation: Any) -> Callable[..., Any]:
    """The function, raising `Doubt` if it meets or makes a float on which XLA and NumPy may disagree."""
    kind, variables = _kind(equation), (*equation.invars, *equation.outvars)
    moves_halves = kind is Exact.MOVES and any(dtype_of(each.aval) in HALVES for each in variables)
    if kind not in (Exact.CHOOSES, Exact.ROUNDS) and not moves_halves:  # XLA may move halves by way of float32.
        return function

    def run(*operands: Any) -> Any:
        results = function(*operands)
        for value in *operands, *(results if equation.primitive.multiple_results else [results]):
            if _is_float(value.dtype) and not _is_ordinary(value):
                raise Doubt("a value is NaN, subnormal or minus zero")
        return results

    return run


def _is_ordinary(x: Any) -> bool:
    """XLA flushes subnormals, makes NaNs of its own, and simplifies as if zero had no sign."""
    smallest = _SMALLEST_NORMAL.get(x.dtype, 2.0**-126)
    return bool(((abs(x) > smallest) | (x.view(f"u{x.dtype.itemsize}") == 0)).all())
