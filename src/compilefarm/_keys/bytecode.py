"""What a code object says: its digest, and the names through which it can reach a value."""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from .._digest import digest

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL")
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_NAME")
_OPENS_NAMESPACE = {"globals", "eval", "exec", "f_globals", "__globals__"}
_KEEPS_ORDER = ("list", "tuple", "enumerate", "zip", "iter")


class Import(NamedTuple):
    module: str
    level: int
    binds_top: bool  # `import a.b` gives `a`, where `from a.b import c` starts from `a.b`.


class Use(NamedTuple):
    """A global, a free variable or an import, and the attributes taken from it in a row."""

    root: str | Import
    attributes: tuple[str, ...]
    is_free: bool = False
    only_membership: bool = False
    only_imported: bool = False


class Reach(NamedTuple):
    uses: tuple[Use, ...]
    whole_namespace: bool
    iterates_a_new_set: bool


class _Step(NamedTuple):
    op: str
    value: Any
    start: Any


def _steps(code: CodeType) -> list[_Step]:
    steps = []
    for instruction in dis.get_instructions(code):
        op, value, where = instruction.opname, instruction.argval, instruction.positions
        start = (where.lineno, where.col_offset) if where else None
        if op.count("FAST") == 2:  # Python 3.13 fuses pairs of loads and stores.
            steps += [_Step(op.partition("_")[0] + "_FAST", value[0], start)]
            steps += [_Step("STORE_FAST" if op.endswith("STORE_FAST") else "LOAD_FAST", value[1], start)]
        elif op not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"):
            steps.append(_Step(op, value, start))
    return steps


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _by_identity(analyse: Any) -> Any:
    """Cache on the very object: code objects that hold `1` and `1.0` in a nested set compare equal."""
    cached = functools.lru_cache(maxsize=8192)(lambda code, _: analyse(code))
    return functools.wraps(analyse)(lambda code: cached(code, id(code)))


@_by_identity
def code_digest(code: CodeType) -> str:
    """Everything but the file, the lines and the columns."""
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    if "__firstlineno__" in code.co_names:
        return digest(repr((shape, names, code.co_exceptiontable, list(_class_body(code)))))
    iterated = _iterated_sets(code) if any(isinstance(c, frozenset) for c in code.co_consts) else set()
    constants = [_spell(constant, id(constant) in iterated) for constant in code.co_consts]
    return digest(repr((shape, names, code.co_code, code.co_exceptiontable, constants)))


def _class_body(code: CodeType) -> Iterator[tuple[str, str]]:
    """From Python 3.13 on it stores its line number, and on 3.13.0 a tuple whose order follows the hash seed."""
    for step, after in itertools.pairwise(_steps(code)):
        if (after.op, after.value) not in [("STORE_NAME", "__firstlineno__"), ("STORE_NAME", "__static_attributes__")]:
            yield step.op, _spell(step.value, after.op == "GET_ITER")


def _iterated_sets(code: CodeType) -> set[int]:
    steps = _steps(code)
    pairs = itertools.pairwise(steps)
    return {id(step.value) for step, after in pairs if isinstance(step.value, frozenset) and after.op == "GET_ITER"}


def _spell(constant: Any, in_order: bool) -> str:
    if isinstance(constant, CodeType):
        return str(code_digest(constant))
    if isinstance(constant, tuple | frozenset):
        items = [_spell(item, in_order) for item in constant]
        return f"tuple{items}" if isinstance(constant, tuple) else f"set{items if in_order else sorted(items)}"
    return hex(constant) if type(constant) is int else repr(constant)


@_by_identity
def reach(code: CodeType) -> Reach:
    """What this code, and any code nested in it, may read or write outside its own frame."""
    bodies = [_steps(body) for body in nested(code)]
    uses: list[Use] = []
    aliases: defaultdict[str, list[Use]] = defaultdict(list)
    for steps in bodies:
        for use, store in _imports(steps):
            uses.append(use._replace(only_imported=store.op != "STORE_GLOBAL"))
            aliases[store.value].append(use)
    for steps in bodies:
        for at, (op, name, _) in enumerate(steps):
            is_global, is_local = op in _GLOBAL, op.startswith(_LOCAL)
            if not (is_global or (is_local and (name in aliases or name in code.co_freevars))):
                continue
            if name == "__name__" and steps[at + 1].value == "__module__":  # How every class body starts.
                continue
            attributes, membership = _chain(steps, at + 1) if op.startswith("LOAD") else ((), False)
            if is_global or name in code.co_freevars:
                uses.append(Use(name, attributes, not is_global, membership))
            for alias in aliases.get(name, ()) if is_local else ():
                uses.append(alias._replace(attributes=alias.attributes + attributes, only_membership=membership))
    opened = any(isinstance(use.root, str) and use.root in _OPENS_NAMESPACE for use in uses)
    opened |= any(name in body.co_names for body in nested(code) for name in ("f_globals", "__globals__"))
    return Reach(tuple(dict.fromkeys(uses)), opened, any(map(_iterates_a_new_set, bodies)))


def _chain(steps: Sequence[_Step], at: int) -> tuple[tuple[str, ...], bool]:
    end = at
    while steps[end].op in _ATTRIBUTE and (end == at or steps[end - 1].op.startswith("LOAD")):
        end += 1
    return tuple(step.value for step in steps[at:end]), steps[end].op == "CONTAINS_OP"


def _imports(steps: Sequence[_Step]) -> Iterator[tuple[Use, _Step]]:
    """Each name that an import statement binds, with the instruction that stores it."""
    for at, step in enumerate(steps):
        if step.op != "IMPORT_NAME":
            continue
        names = steps[at - 1].value if isinstance(steps[at - 1].value, tuple) else None
        root = Import(step.value, steps[at - 2].value, binds_top=names is None)
        path: list[str] = []
        left = len(names or [step.value])
        for later in steps[at + 1 :]:
            if later.op == "IMPORT_FROM":
                path.append(later.value)
            elif later.op.startswith("STORE"):
                yield Use(root, tuple(path)), later
                path, left = [], left - 1
                if not left:
                    break


def _iterates_a_new_set(steps: Sequence[_Step]) -> bool:
    """Spots `for x in set(...)`, `for x in {...}` and `list(set(...))`, whose order follows the hash seed."""
    calls = {step.start for step in steps if step.op == "LOAD_GLOBAL" and step.value in ("set", "frozenset")}
    setting_up = ("LOAD_FAST_AND_CLEAR", "SWAP", "BUILD_LIST", "BUILD_MAP")  # A comprehension, on Python 3.15.
    for step, after in itertools.pairwise(step for step in steps if step.op not in setting_up):
        makes_set = step.op in ("BUILD_SET", "SET_UPDATE") or (step.op == "CALL" and step.start in calls)
        if makes_set and after.op == "GET_ITER":
            return True
        if step.op == after.op == "LOAD_GLOBAL" and step.value in _KEEPS_ORDER and after.start in calls:
            return True
    return False
