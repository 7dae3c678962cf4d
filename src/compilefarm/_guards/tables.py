"""Tells a memo table, whose entries any process would compute alike, from other dicts that installed code fills."""

import inspect
from types import CodeType
from typing import Any

from .flow import ATTRIBUTE, Flow


def memoises_in(code: CodeType, table: str) -> bool:
    """Whether a function uses this global as an `lru_cache` would: only under one key, made of all its arguments."""
    flow, arguments = Flow(code), inspect.getargs(code)
    uses = [_use_of(flow, at) for at, step in enumerate(flow.steps) if step[:2] == ("LOAD_GLOBAL", table)]
    keys = {_parts(flow, key) for _, key in uses}
    if len(keys) != 1 or code.co_freevars or {"STORE_SUBSCR", "setdefault"}.isdisjoint(how for how, _ in uses):
        return False
    parts = keys.pop()
    return None not in parts and {*arguments.args, arguments.varargs, arguments.varkw} - {None} <= {*parts}


def _use_of(flow: Flow, load: int) -> tuple[str, int | None]:
    """What is done with a table that has been loaded, and the instruction that gives the key, if there is one."""
    if (taker := flow.taker(load)) is None:
        return "", None
    op, name = flow.steps[taker][:2]
    if op in ATTRIBUTE and name in ("get", "setdefault") and (call := flow.call_of(taker)):
        return name, next(iter(flow.givers(call, flow.steps[call].value or 0)), None)
    table, key = flow.givers(taker, 2)[:: -1 if op == "CONTAINS_OP" else 1]
    return op, key if table == load and op in ("CONTAINS_OP", "BINARY_SUBSCR", "STORE_SUBSCR") else None


def _parts(flow: Flow, at: int | None) -> tuple[Any, ...]:
    """The arguments, by name, and the constants that a key is made of. None stands for anything else."""
    if at is None:
        return (None,)
    op, value = flow.steps[at][:2]
    if op == "BUILD_TUPLE":
        return tuple(part for giver in flow.givers(at, value) for part in _parts(flow, giver))
    if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return (f"the constant {value!r}",)
    if not op.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return (None,)
    stores = [place for place, step in enumerate(flow.steps) if step.op.startswith("STORE_") and step.value == value]
    if not stores:
        return (value,)
    is_set_once = len(stores) == 1 and stores[0] < at and value not in inspect.getargs(flow.code).args
    return _parts(flow, flow.givers(stores[0], 1)[0]) if is_set_once else (None,)
