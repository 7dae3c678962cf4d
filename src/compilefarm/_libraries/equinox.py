"""Equinox, the libraries built on it, and the type checkers that it is used with."""

from typing import Any

from .rules import Rules, State

RULES = Rules(
    reviewed="equinox diffrax lineax optimistix jaxtyping",
    bookkeeping={"equinox": "_currently_initialising _has_dataclass_init"},
    carried=(
        State("equinox._errors", "EQX_ON_ERROR"),
        State("equinox._errors", "EQX_ON_ERROR_BREAKPOINT_FRAMES"),
        State("jaxtyping._config", "config.jaxtyping_disable"),
    ),
    variables={"equinox": "EQX_", "jaxtyping": "JAXTYPING_"},
)


def generated_from(function: Any) -> list[Any] | None:
    """What a library wrote a function from, if its code cannot count. beartype's has addresses in its names."""
    if not function.__code__.co_filename.startswith("<@beartype("):
        return None
    return [*(function.__kwdefaults__ or {}).values()]
