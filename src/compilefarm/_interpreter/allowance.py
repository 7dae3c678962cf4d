"""What a program costs to interpret and to compile, by estimate, and so for how long it may be interpreted."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._unmocked import time

SMALLEST_COMPILE = 0.02  # Seconds.
MOST_BYTES = 48 << 20  # That a run may hold besides its arguments. XLA fuses operations, and so holds much less.
_TO_COMPILE, _TO_INTERPRET = 5e-4, 3e-6  # Seconds for an equation.
_FOR_AN_ITEM, _FOR_A_PRODUCT = 1e-9, 5e-11
_SLOWER = {"random_bits": 40, "threefry2x32": 40, "erf_inv": 20, "sort": 60, "gather": 5, "scatter": 20, "fft": 20}
# The share of its compile time that is spent on interpreting a program before it counts as hot. If the caller will have
# to wait for the compile, the whole is what limits the loss best.
_SHARE = 0.25


class Cost(NamedTuple):
    equations: int = 0  # Those of an inner jaxpr count at each call, since XLA inlines them.
    seconds: float = 0  # Of one run, in which each `while` goes round once.
    bytes: int = 0  # The most that it holds at once.

    @property
    def to_compile(self) -> float:
        return SMALLEST_COMPILE + _TO_COMPILE * self.equations

    def is_worth_interpreting(self, is_exact: bool) -> bool:
        """An exact run also checks its values."""
        return self.seconds <= self.to_compile / (4 if is_exact else 2)

    def allowance(self, will_wait: bool) -> float:
        return self.to_compile if will_wait else max(_SHARE * self.to_compile, SMALLEST_COMPILE)


def of_equation(equation: Any, inner: Sequence[Cost]) -> Cost:
    """Its bytes are those that it needs as it runs, besides its results."""
    name, operands = equation.primitive.name, [operand.aval for operand in equation.invars]
    if inner:
        combine = max if name == "cond" else sum
        seconds = combine(cost.seconds for cost in inner) + _TO_INTERPRET
        repeats = equation.params["length"] if name == "scan" else 1
        return Cost(sum(cost.equations for cost in inner), seconds * repeats, max(cost.bytes for cost in inner))
    items = max(
        [math.prod(each.aval.shape) for each in (*equation.invars[: name != "dynamic_slice"], *equation.outvars)],
        default=0,
    )
    products = scratch = 0
    if name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        products = equation.outvars[0].aval.size * math.prod(operands[0].shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        filters = max(operands[1].shape[equation.params["dimension_numbers"].rhs_spec[0]], 1)
        products = equation.outvars[0].aval.size * operands[1].size // filters
        items += (scratch := products // filters * equation.params["feature_group_count"])
    elif "window_dimensions" in equation.params:
        items = scratch = (
            items * math.prod(equation.params["window_dimensions"]) // math.prod(equation.params["window_strides"])
        )
    elif slower := _SLOWER.get(name.partition("-")[0]):
        items, scratch = items * slower, items * 3
    return Cost(1, _TO_INTERPRET + _FOR_AN_ITEM * items + _FOR_A_PRODUCT * products, 4 * scratch)


class _Clock(threading.local):
    deadline = math.inf
    on_overrun: Callable[[], None]


_clock = _Clock()


@contextlib.contextmanager
def limited(seconds: float, on_overrun: Callable[[], None]) -> Iterator[None]:
    """After that long, `on_overrun` is called at each turn of a loop. It may raise, to stop the run."""
    outer = dict(vars(_clock))
    _clock.deadline, _clock.on_overrun = time.perf_counter() + seconds, on_overrun
    try:
        yield
    finally:
        vars(_clock).clear()
        vars(_clock).update(outer)


def look_at_the_clock() -> None:
    if time.perf_counter() > _clock.deadline:
        _clock.on_overrun()
