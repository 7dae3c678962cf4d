"""The table of rules. A rule is a function of an equation's operands, and its keyword parameters are the equation's.

It may also take `out`, its first result's type; `outs`, all of them; `equation`; and `is_exact`, to raise `Doubt`. A
parameter that is a jaxpr arrives as a `Plan`.
"""

import enum
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


class NoRule(Exception):
    """The program cannot be interpreted."""


class Doubt(NoRule):
    """XLA may give other bits for these values."""


class Exact(enum.Enum):
    """When a rule gives XLA's bits. Each kind does so on integers, except the first."""

    NEVER = enum.auto()
    INTEGERS = enum.auto()
    MOVES = enum.auto()  # It computes nothing with its values, so on any.
    CHOOSES = enum.auto()  # It compares floats or picks among them, so on ordinary ones.
    ROUNDS = enum.auto()  # It rounds once, as IEEE 754 says, so on ordinary floats if XLA cannot merge it with another.
    CALLS = enum.auto()  # As its jaxprs do.
    LOOPS = enum.auto()  # As its jaxprs do, if they round nothing.


class Rule(NamedTuple):
    function: Callable[..., Any]
    exact: Exact
    takes: frozenset[str]
    ignores: frozenset[str]  # Parameters that cannot change its result. Any other that it does not take is a surprise.
    is_elementwise: bool
    takes_halves: bool  # Otherwise it is given 16-bit floats as float32, and its results are rounded.


RULES: dict[str, Rule] = {}


def rule(
    names: str, exact: Exact = Exact.NEVER, ignores: str = "", elementwise: bool = False, halves: bool = False
) -> Callable[[_F], _F]:
    """Registers a rule for the primitives of these names."""

    def register(function: _F) -> _F:
        code = function.__code__ if inspect.isfunction(function) else None
        takes = frozenset(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount] if code else ())
        takes_halves = halves or exact in (Exact.MOVES, Exact.CALLS, Exact.LOOPS)
        found = Rule(function, exact, takes, frozenset(ignores.split()), elementwise, takes_halves)
        RULES.update(dict.fromkeys(names.split(), found))
        return function

    return register
