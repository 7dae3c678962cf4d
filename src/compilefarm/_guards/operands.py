"""Finds code that asks a value what a worker's copy would answer otherwise, as in `fill is np.nan` or `view.base`.

Numbers, strings and tuples count by value, so a copy of one is a new object. A copy of a view lies in other memory, and
a copy of a set that keeps its order is of a subclass. A worker's loggers have only the caller's levels.
"""

import builtins
import collections
import contextlib
import dis
import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from .._fingerprint.graph import WITHOUT_IDENTITY
from .flow import ATTRIBUTE, Flow

_UNKNOWN = object()
_NUMBERS_AND_TEXT = (int, float, complex, str, bytes)
_SHARED_INTEGERS = range(-5, 257)  # Python has one object for each.
_OF_MEMORY = ("base", "owndata", "writeable")
_OF_LOGGERS = ("handlers", "propagate")
_TELLING = frozenset(["nan", "set", "frozenset", "filters", *_OF_MEMORY, *_OF_LOGGERS])
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")


class Question(NamedTuple):
    """An instruction that a copy may answer otherwise. Its frame, just before it runs, shows whether that is so."""

    offset: int
    deed: str
    may_differ: Callable[[FrameType], bool]


_FIELDS = MemberDescriptorType, type(Question.offset)  # Slots, and the fields of named tuples.


def questions_of(code: CodeType, namespace: dict[str, Any], is_users: bool) -> Iterator[Question]:
    if dis.opmap["IS_OP"] not in code.co_code[::2] and _TELLING.isdisjoint((*code.co_names, *code.co_consts)):
        return
    flow, variables = Flow(code), collections.ChainMap(namespace, vars(builtins))

    def holds(test: Callable[..., bool], givers: list[int | None], frame: FrameType | None) -> bool:
        return test(*(_value(flow, giver, variables, frame) for giver in givers))

    for at, (op, name, *_) in enumerate(flow.steps):
        tests: list[tuple[str, int, Callable[..., bool]]] = []
        if op == "IS_OP":
            tests.append(("may compare numbers, strings or tuples with `is`", 2, _may_be_copies))
        if op in ("IS_OP", "COMPARE_OP") and is_users and holds(_names_a_set, flow.givers(at, 2), None):
            tests.append(("asks for the exact type of a set", 2, _names_a_set))
        if op == "CONTAINS_OP" and holds(_holds_nan, flow.givers(at, 2), None):
            tests.append(("looks for NaN with `in`", 2, _holds_nan))
        if type(name) is str and name in _OF_MEMORY and (op in ATTRIBUTE or _called(flow, flow.taker(at)) == "getattr"):
            tests.append((f"may ask an array for its `{name}`", 1, _may_be_an_array))
        if op in ATTRIBUTE and name in _OF_LOGGERS:
            tests.append((f"may ask a logger for its `{name}`", 1, _may_be_a_logger))
        if op in ATTRIBUTE and name == "filters":
            tests.append(("reads `warnings.filters`", 1, lambda owner: owner is warnings))
        for deed, count, test in tests:
            if holds(test, givers := flow.givers(at, count), None):
                yield Question(flow.start_of(at), deed, functools.partial(holds, test, givers))


def _may_be_copies(*pair: Any) -> bool:
    """Whether two values may be equal, and so be one object in one process and two in another."""
    known = [value for value in pair if value is not _UNKNOWN]
    if not all(map(_counts_by_value, known)):
        return False
    if len(known) < 2:
        return True
    first, second = known
    return type(first) is type(second) and (type(first) not in _NUMBERS_AND_TEXT or first == second or first != first)


def _counts_by_value(value: Any) -> bool:
    if type(value) is int:
        return value not in _SHARED_INTEGERS
    return type(value) in _NUMBERS_AND_TEXT or issubclass(type(value), WITHOUT_IDENTITY)


def _names_a_set(*pair: Any) -> bool:
    return any(value is set or value is frozenset for value in pair)


def _holds_nan(*values: Any) -> bool:
    """Only its identity can match."""
    return any(_holds_nan(*each) if type(each) is tuple else type(each) is float and each != each for each in values)


def _may_be_an_array(value: Any) -> bool:
    return value is _UNKNOWN or issubclass(type(value), np.ndarray)


def _may_be_a_logger(value: Any) -> bool:
    return value is _UNKNOWN or issubclass(type(value), logging.Logger)


def _called(flow: Flow, call: int | None) -> Any:
    """The name of the global that this instruction calls, if it does."""
    callee = flow.callee(call)
    return callee is not None and flow.steps[callee].op == "LOAD_GLOBAL" and flow.steps[callee].value


def _value(flow: Flow, at: int | None, variables: Mapping[str, Any], frame: FrameType | None) -> Any:
    """What an instruction leaves on the stack, as far as that shows without running any code. Locals need a frame."""
    if at is None:
        return _UNKNOWN

    def operands(count: int) -> list[Any]:
        return [_value(flow, giver, variables, frame) for giver in flow.givers(at, count)]

    op, name = flow.steps[at][:2]
    if op in _CONSTANT:
        return name
    if op == "LOAD_COMMON_CONSTANT" or (op in ATTRIBUTE and name == "__class__") or _called(flow, at) == "type":
        return object  # It stands for any object that is the only one of its value.
    if op == "LOAD_GLOBAL":
        return variables.get(name, _UNKNOWN)
    if op.startswith(_LOCAL) and frame:
        return frame.f_locals.get(name, variables.get(name, _UNKNOWN) if op == "LOAD_NAME" else _UNKNOWN)
    if op in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
        return tuple(operands(name))
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if op in ATTRIBUTE:
            return _attribute(operands(1)[0], name)
        if op == "BINARY_SUBSCR":
            return _item(*operands(2))
    return _UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name)
    if type(found) in _FIELDS and not issubclass(type(owner), type):
        return found.__get__(owner)
    is_computed = hasattr(type(found), "__get__") and not callable(found)
    return _UNKNOWN if owner is _UNKNOWN or is_computed else found


def _item(holder: Any, key: Any) -> Any:
    return holder[key] if type(holder) in (dict, list, tuple) and type(key) in (int, str) else _UNKNOWN
