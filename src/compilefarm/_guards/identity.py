"""Finds code that asks which object a number, a string or a tuple is, as in `fill is np.nan`.

Those count by value, and a worker's copy of one is a new object. The same goes for the exact type of a set, since a
copy that keeps its order is of a subclass.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .._fingerprint.bindings import ABSENT
from .flow import ATTRIBUTE, Flow

_BY_VALUE = (int, float, complex, str, bytes, tuple)
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


def asked_by(code: CodeType, namespace: dict[str, Any], is_users: bool) -> str | None:
    """What this code asks that a copy would answer otherwise, in words."""
    if dis.opmap["IS_OP"] not in code.co_code[::2] and {"nan", "set", "frozenset"}.isdisjoint(code.co_names):
        return None
    flow, operands = Flow(code), defaultdict[int, list[Any]](list)
    for at, value in _known_values(flow, namespace):
        taker = flow.taker(at)
        while taker and flow.steps[taker].op in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
            taker = flow.taker(taker)
        use = taker and flow.steps[taker].op
        if use == "CONTAINS_OP" and type(value) is float and value != value:  # Only its identity can match.
            return "looks for NaN with `in`"
        if use in ("IS_OP", "COMPARE_OP") and is_users and (value is set or value is frozenset):
            return "asks for the exact type of a set"
        if taker and use == "IS_OP":
            operands[taker].append(value)
    is_asked = any(all(type(value) in _BY_VALUE for value in known) for known in operands.values())
    return "compares a number, a string or a tuple with `is`" if is_asked else None


def _known_values(flow: Flow, namespace: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    """The constants, globals and globals' attributes that it loads, each with the last instruction of its loading."""
    for at, (op, name, *_) in enumerate(flow.steps):
        if op in _CONSTANT:
            yield at, None if op == "LOAD_COMMON_CONSTANT" else name  # Those are singletons, as None is.
        elif op == "LOAD_GLOBAL":
            value, last = namespace.get(name, {"set": set, "frozenset": frozenset}.get(name, ABSENT)), at
            while value is not ABSENT and flow.steps[last + 1].op in ATTRIBUTE:
                last += 1
                value = inspect.getattr_static(value, flow.steps[last].value, ABSENT)
            if value is not ABSENT and not inspect.isdatadescriptor(value):
                yield last, value
