"""What `explain` learns from one trace."""

from typing import Any, NamedTuple

import numpy as np

from .._errors import ignoring_errors
from .._fingerprint import packages
from .._jax import census
from .._jax.census import Census
from .._jax.program import Lowering
from .values import Stopwatch, seconds_by_phase


class Survey(NamedTuple):
    census: Census
    can_be_interpreted: bool
    seconds: dict[str, float]  # Of "trace", "lower" and "compile", as far as they were timed.
    is_cut_short: bool = False  # The compile had not ended by then.
    program: bytes | None = None  # Packed, while its compile has yet to be timed.


def of_jaxpr(jaxpr: Any, seconds: dict[str, float]) -> Survey:
    from .._interpreter.plan import Planner

    can_be_interpreted = False
    with ignoring_errors("planning a program"), np.errstate(all="ignore"):
        can_be_interpreted = Planner(jaxpr, False).plan.cost.is_worth_interpreting(False)
    return Survey(census.take(jaxpr, packages.is_plumbing), can_be_interpreted, seconds)


def of_trace(traced: Any, watch: Stopwatch) -> Survey:
    program = None
    with ignoring_errors("lowering a program"):
        with watch.phase("lower"):
            lowered = Lowering(traced).program()
        program = lowered.pack()
    seconds = {phase: spent for phase, spent in seconds_by_phase(watch.spans).items() if phase in ("trace", "lower")}
    return of_jaxpr(traced.jaxpr, seconds)._replace(program=program)
