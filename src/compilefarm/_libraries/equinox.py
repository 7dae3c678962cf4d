"""Equinox, the libraries built on it, and the type checkers that it is used with."""

import itertools
import traceback
from collections.abc import Iterable, Iterator
from types import CellType
from typing import Any

from .._files import OUR_FOLDER
from .._jax.objects import is_shown_in_tracebacks
from .rules import Rules, State

RULES = Rules(
    reviewed="equinox diffrax lineax optimistix jaxtyping wadler_lindig",
    # The last two only repeat what each class's definition says.
    bookkeeping={"equinox": "_currently_initialising _has_dataclass_init _module_info"},
    carried=(
        State("equinox._errors", "EQX_ON_ERROR"),
        State("equinox._errors", "EQX_ON_ERROR_BREAKPOINT_FRAMES"),
        State("jaxtyping._config", "config.jaxtyping_disable"),
    ),
    variables={"equinox": "EQX_", "jaxtyping": "JAXTYPING_"},
    # One marks its frame with random bytes, and the other looks for the marks and formats the stack. See `Stack`.
    harmless="equinox._jit:_call equinox._errors:branched_error_if_impl",
)


class Stack:
    """The frames that `error_if` shows, innermost first: those of the trace, and then those of whoever loads it."""

    def __init__(self, inner: list[Any]) -> None:
        self._inner, self._outer = inner, list[Any]()
        for frame, line in traceback.walk_stack(None):
            if mark := "__equinox_jit_id__" in frame.f_code.co_varnames and frame.f_locals.get("__equinox_jit_id__"):
                self._outer.append(mark)
            if not frame.f_code.co_filename.startswith(OUR_FOLDER) and is_shown_in_tracebacks(frame):
                self._outer.append(
                    traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False)
                )

    def __iter__(self) -> Iterator[Any]:
        yield from self._inner
        yield from (each if type(each) is bytes else traceback.format_list([each])[0] for each in self._outer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self._inner,)


def _is_a_frame(value: Any) -> bool:
    return type(value) is str and value.startswith('  File "')


def is_a_stack(value: Any) -> bool:
    if type(value) is list and value:  # It holds frames, and the marks of jits.
        return any(map(_is_a_frame, value)) and all(type(item) is bytes or _is_a_frame(item) for item in value)
    return type(value) is Stack


def cut_stacks(objects: Iterable[Any]) -> list[str]:
    """Take a worker's own frames out of the stacks that these objects hold. Returns the frames that are left."""
    left = []
    for cell in objects:
        if type(cell) is CellType and cell != CellType() and is_a_stack(cell.cell_contents):
            inner = list(itertools.takewhile(lambda each: OUR_FOLDER not in str(each), cell.cell_contents))
            cell.cell_contents = Stack([each for each in inner if type(each) is str])
            left += cell.cell_contents._inner
    return left


def generated_from(function: Any) -> list[Any] | None:
    """What a library wrote a function from, if its code cannot count. beartype's has addresses in its names."""
    if not function.__code__.co_filename.startswith("<@beartype("):
        return None
    return [*(function.__kwdefaults__ or {}).values()]
