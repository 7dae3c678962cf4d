"""Finds, in the user's code, what gives another result in another process: the order of a set, `hash` and `id`.

A set that the code builds counts as iterated unless all that takes it is known to be blind to its order.
"""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .._fingerprint.bytecode import by_identity, nested
from .flow import ATTRIBUTE, Flow

_MAKES_A_SET = ("union", "intersection", "difference", "symmetric_difference")
_TAKES_A_SET = ("issubset", "issuperset", "isdisjoint", *_MAKES_A_SET)
_BLIND_METHODS = ("add", "clear", "discard", "remove", "update", "difference_update", *_TAKES_A_SET)
_BLIND_FUNCTIONS = ("sorted", "len", "min", "max", "any", "all", "bool", "set", "frozenset")
_BLIND_OPERATIONS = (
    "CONTAINS_OP",
    "COMPARE_OP",
    "IS_OP",
    "TO_BOOL",
    "POP_",
    "UNARY_NOT",
    "SET_UPDATE",
    "BINARY_SUBSCR",
)
_MESSAGES = ("FORMAT_", "CONVERT_VALUE")
_VARIABLE = ("STORE_FAST", "STORE_DEREF")
_NUMBERS = (int, float, bool)
# What these give is only ever compared with what they give in the same process.
_FOR_PYTHONS_OWN_USE = ("__hash__", "__eq__", "__repr__", "__deepcopy__")
ITERATES_A_SET = "iterates over a set that it builds"


def process_dependence(code: CodeType, namespace: dict[str, Any]) -> str | None:
    """What this code does that a worker cannot do as the caller would, in words."""
    for name, loads in ("hash", ("LOAD_GLOBAL",)), ("id", ("LOAD_GLOBAL",)), ("__hash__", ATTRIBUTE):
        is_named = name in code.co_names and name not in namespace and code.co_name not in _FOR_PYTHONS_OWN_USE
        if is_named and any(step.op in loads and step.value == name for step in Flow(code).steps):
            return f"calls {name.strip('_')}()"
    return ITERATES_A_SET if iterates_a_new_set(code) else None


def installed_dependence(code: CodeType, namespace: dict[str, Any]) -> str | None:
    """For installed code, which often calls `hash` only to see that it can, and `id` only to tell objects apart."""
    watched = {"id"} if code.co_name == "__init__" else {"id", "hash"}  # An object may keep its own hash.
    names = watched.intersection(code.co_names) - namespace.keys()
    if not names or code.co_name in _FOR_PYTHONS_OWN_USE:
        return None
    flow = Flow(code)
    for at, (op, name, *_) in enumerate(flow.steps):
        if op != "LOAD_GLOBAL" or name not in names:
            continue
        call = flow.call_of(at)
        if (taker := flow.taker(call or at)) is None:
            use = keywords = None
        else:
            use, keywords = flow.steps[taker].op, flow.steps[taker - 1].value
        if name == "hash" and call and use != "POP_TOP":
            return "calls hash()"
        if use == "BINARY_OP" or (not call and type(keywords) is tuple and "key" in keywords):
            return f"computes with {name}() or sorts by it"
    return None


def iterates_a_global(code: CodeType, name: str) -> bool:
    """Whether the order of the set that this global holds can be seen."""
    flow = Flow(code)
    return any(_is_seen(flow, at, set()) for at, step in enumerate(flow.steps) if step[:2] == ("LOAD_GLOBAL", name))


def has_an_unsteady_order(value: Any) -> bool:
    """Whether this is a set that another process may iterate otherwise."""
    is_a_set = issubclass(type(value), set | frozenset)
    return is_a_set and len(value) > 1 and not all(type(item) in _NUMBERS for item in value)


def may_be_iterated(code: CodeType, offset: int) -> bool:
    """Whether the order of the set that this instruction makes can be seen."""
    flow = Flow(code)
    return _is_seen(flow, max(at for at, step in enumerate(flow.steps) if step.offset <= offset), set())


@by_identity
def iterates_a_new_set(code: CodeType) -> bool:
    is_named = not {"set", "frozenset", "keys", "items", *_MAKES_A_SET}.isdisjoint(code.co_names)
    is_written = dis.opmap["BUILD_SET"] in code.co_code[::2] or any(map(_is_a_set, code.co_consts))
    if code.co_name == "<setcomp>" or not (is_named or is_written):
        return False
    flow = Flow(code)
    return any(at is None or _is_seen(flow, at, set()) for at in _new_sets(flow))


def _is_a_set(constant: Any) -> bool:
    """On Python 3.11 a comprehension is a function of its own."""
    if type(constant) is frozenset:
        return has_an_unsteady_order(constant)
    return type(constant) is CodeType and constant.co_name == "<setcomp>"


def _new_sets(flow: Flow) -> Iterator[int | None]:
    """The instructions that leave a new set on the stack, or something that makes one."""
    for at, (op, value, *_) in enumerate(flow.steps):
        if op == "BUILD_SET" and not _is_harmless_literal(flow, at):
            yield at
        elif op == "LOAD_CONST" and _is_a_set(value):
            yield at if type(value) is frozenset else flow.taker(at + 1)
        elif op in ("LOAD_GLOBAL", "LOAD_NAME") and value in ("set", "frozenset"):
            if (call := flow.call_of(at)) is None or flow.steps[at + 1].value != "range":
                yield call or at
        elif op in ATTRIBUTE and value in _MAKES_A_SET and (call := flow.call_of(at)):
            yield call
        elif op in ATTRIBUTE and value in ("keys", "items") and (call := flow.call_of(at)):
            takers = [flow.taker(call)]
            if takers[0] and flow.steps[takers[0]].op in _VARIABLE:
                takers = list(map(flow.taker, flow.loads_of(flow.steps[takers[0]].value)))
            yield from (taker for taker in takers if taker and flow.steps[taker].op == "BINARY_OP")


def _is_harmless_literal(flow: Flow, at: int) -> bool:
    """Whether it has one item or only numbers, and is not kept where more could be added."""
    count, taker = flow.steps[at].value, flow.taker(at)
    items = [step.value for step in flow.steps[at - count : at] if step.op in ("LOAD_CONST", "LOAD_SMALL_INT")]
    if not count and type(flow.steps[at + 1].value) is frozenset:
        count, items = len(flow.steps[at + 1].value), list(flow.steps[at + 1].value)
    if not count or taker is None or flow.steps[taker].op.startswith(("STORE", "BINARY")):
        return False
    return bool(count == 1 or sum(type(item) in _NUMBERS for item in items) == count)


def _is_seen(flow: Flow, at: int, followed: set[str]) -> bool:
    if (taker := flow.taker(at)) is None:
        return True
    op, value = flow.steps[taker][:2]
    if op.startswith((*_BLIND_OPERATIONS, *_MESSAGES)):
        return False
    if op == "BINARY_OP":
        return _is_seen(flow, taker, followed)
    if op in ATTRIBUTE:
        return value not in _BLIND_METHODS
    if op in _VARIABLE:
        if value in followed or value in flow.code.co_freevars:
            return value not in followed
        followed.add(value)
        flows = [flow, *(Flow(body) for body in nested(flow.code) if value in body.co_freevars)]
        return any(_is_seen(inner, load, followed) for inner in flows for load in inner.loads_of(value))
    if (callee := flow.callee(taker)) is None:
        return True
    (how, name), keywords = flow.steps[callee][:2], flow.steps[taker - 1].value
    if type(keywords) is tuple:
        return "axis_names" not in keywords
    if how in ATTRIBUTE:
        return name not in _TAKES_A_SET
    return not (op == "CALL" and (name == "isinstance" or (name in _BLIND_FUNCTIONS and value == 1)))
