"""Annotations, which from Python 3.14 on are computed by a function at first use. A key holds it and never calls it."""

import gc
from types import CellType, FunctionType
from typing import Any, cast

from .bytecode import nested


def of_function(function: FunctionType) -> dict[str, Any]:
    """The attribute that holds a function's annotations, with its value."""
    annotate = getattr(function, "__annotate__", None)
    return {"__annotate__": annotate} if annotate else {"__annotations__": function.__annotations__}


def already_computed(function: FunctionType) -> dict[str, Any] | None:
    """What someone else's first use left in a function. Like a value in an `lru_cache`, it may be out of date."""
    if not getattr(function, "__annotate__", None):
        return None
    others = function.__globals__, cast(Any, function).__builtins__, function.__kwdefaults__, vars(function)
    dicts = [held for held in gc.get_referents(function) if type(held) is dict]
    return next((held for held in dicts if not any(held is other for other in others)), None)


def closure(function: FunctionType) -> tuple[CellType, ...] | None:
    """A function's cells. An annotation in a class holds its whole namespace, but sees only the names that it uses."""
    code, cells = function.__code__, function.__closure__
    if not cells or "__classdict__" not in code.co_freevars:
        return cells
    at = code.co_freevars.index("__classdict__")
    namespace = cells[at].cell_contents
    used = {name: namespace[name] for body in nested(code) for name in body.co_names if name in namespace}
    return (*cells[:at], CellType(used), *cells[at + 1 :])
