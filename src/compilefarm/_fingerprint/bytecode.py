"""What a code object says: its digest, and the names through which it can reach a value."""

import dis
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, cast

from .._digest import digest

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL")
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_NAME")
_OPENS_NAMESPACE = {"globals", "eval", "exec", "f_globals", "__globals__"}
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_SIMPLE_LOADS = (*_CONSTANT, "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_COMMON_CONSTANT")
_IDLE = ("FLAGS", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL")
_CLASS_NOTES = ("__firstlineno__", "__static_attributes__")
_SEES_VARIABLES = frozenset(["locals", "vars", "super", "eval", "exec", "breakpoint"])
_INTERNALS = frozenset(
    ["f_locals", "__self__", "__closure__", "__defaults__", "__wrapped__", "getclosurevars", "keywords"]
)
_HAS_DOCSTRING = 0x4000000
_OPS = dis.opname
_OF_A_CONSTANT, _OF_A_VARIABLE = frozenset(dis.hasconst), frozenset(dis.haslocal + dis.hasfree)
_FUSED = {
    opcode: (op.partition("_")[0] + "_FAST", "STORE_FAST" if op.endswith("STORE_FAST") else "LOAD_FAST")
    for op, opcode in dis.opmap.items()
    if op.count("FAST") == 2
}
# Some instructions keep flags in the low bits of a name's number.
_SHIFTS = {"LOAD_GLOBAL": 1, "LOAD_SUPER_ATTR": 2, "LOAD_ATTR": int(sys.version_info >= (3, 12))}
_SHIFTS["IMPORT_NAME"] = 2 * (sys.version_info >= (3, 15))
_NAME_SHIFTS = {opcode: _SHIFTS.get(_OPS[opcode], 0) for opcode in dis.hasname}
_SUBSCRIPT = 26 if sys.version_info >= (3, 14) else None  # The argument of BINARY_OP that stands for it.

# One step in reaching into an object: how, and the attribute or the key. A chain of them starts at a variable.
ITEM, STORE = "[]", ".="
Chain = tuple[tuple[str, Any], ...]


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
    chain: Chain = ()  # It begins with the attributes, and may go on through keys.


class Reach(NamedTuple):
    uses: tuple[Use, ...]
    whole_namespace: bool


class _Step(NamedTuple):
    op: str
    value: Any


def by_identity(analyse: Any) -> Any:
    """Cache on the very object: code objects that hold `1` and `1.0` in a nested set compare equal."""
    cached = functools.lru_cache(maxsize=8192)(lambda code, _: analyse(code))
    return functools.wraps(analyse)(lambda code: cached(code, id(code)))


_numbered_step = functools.cache(_Step)


def _decode(code: CodeType, units: bytes | None = None) -> list[_Step]:
    """All of it, or these instructions. Many times quicker than `dis`, which would be most of the cost of a key."""
    steps, extension, units = [], 0, code.co_code if units is None else units
    for opcode, low in zip(units[::2], units[1::2], strict=True):
        if not opcode:  # An inline cache.
            continue
        op, argument, extension = _OPS[opcode], extension | low, 0
        if opcode in _NAME_SHIFTS:
            steps.append(_Step(op, code.co_names[argument >> _NAME_SHIFTS[opcode]]))
            if _NAME_SHIFTS[opcode] > 1:
                steps.append(_numbered_step("FLAGS", argument & 3))
        elif opcode in _OF_A_CONSTANT:
            steps.append(_Step(op, code.co_consts[argument]))
        elif opcode in _FUSED:  # Python 3.13 fuses pairs of loads and stores.
            names = map(cast(Any, code)._varname_from_oparg, (argument >> 4, argument & 15))
            steps += map(_Step, _FUSED[opcode], names)
        elif opcode in _OF_A_VARIABLE:
            steps.append(_Step(op, cast(Any, code)._varname_from_oparg(argument)))
        elif op == "EXTENDED_ARG":
            extension = argument << 8
        elif op == "BINARY_OP" and argument == _SUBSCRIPT:
            steps.append(_Step("BINARY_SUBSCR", 0))
        else:
            steps.append(_numbered_step(op, argument))
    return steps


_decoded = by_identity(_decode)


def _one_of(*ops: str) -> bytes:
    return b"[%s]" % re.escape(bytes(dis.opmap[op] for op in ops if dis.opmap.get(op, 256) < 256))


# Among opcodes: from a global, through its attributes, to the first instruction that is neither.
_FROM_A_GLOBAL = re.compile(
    b"%s%s*." % (_one_of("EXTENDED_ARG", *_GLOBAL), _one_of("EXTENDED_ARG", "CACHE", *_GLOBAL, *_ATTRIBUTE, *_IDLE)),
    re.DOTALL,
)


def reach_of_body(code: CodeType) -> list[Use]:
    """The globals and imports that a code object names, without looking into the code nested in it.

    A worker asks this of all the code that it runs, so only the instructions that can matter are decoded.
    """
    units = code.co_code
    if dis.opmap["IMPORT_NAME"] not in (opcodes := units[::2]):
        units = b"".join([units[2 * run.start() : 2 * run.end()] for run in _FROM_A_GLOBAL.finditer(opcodes)])
    steps = [step for step in _decode(code, units) if step.op not in _IDLE]
    named = {(name, _chain(steps, at + 1)[0]): None for at, (op, name) in enumerate(steps) if op in _GLOBAL}
    return [*itertools.starmap(Use, named), *(use for use, _ in _imports(steps))]


def _steps(code: CodeType, every: bool = False) -> list[_Step]:
    steps: list[_Step] = _decoded(code)
    return steps if every else [step for step in steps if step.op not in _IDLE]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@by_identity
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
        if after.op != "STORE_NAME" or after.value not in _CLASS_NOTES:
            yield step.op, _spell(step.value, after.op == "GET_ITER")


def _iterated_sets(code: CodeType) -> set[int]:
    steps = _steps(code)
    pairs = itertools.pairwise(steps)
    return {id(step.value) for step, after in pairs if isinstance(step.value, frozenset) and after.op == "GET_ITER"}


def _spell(constant: Any, in_order: bool, of_code: Any = code_digest) -> str:
    if isinstance(constant, CodeType):
        return str(of_code(constant))
    if isinstance(constant, tuple | frozenset):
        items = [_spell(item, in_order, of_code) for item in constant]
        return f"tuple{items}" if isinstance(constant, tuple) else f"set{items if in_order else sorted(items)}"
    return hex(constant) if type(constant) is int else repr(constant)


@by_identity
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
        for at, (op, name) in enumerate(steps):
            is_global, is_local = op in _GLOBAL, op.startswith(_LOCAL)
            if not (is_global or (is_local and (name in aliases or name in code.co_freevars))):
                continue
            if name == "__name__" and steps[at + 1].value == "__module__":  # How every class body starts.
                continue
            attributes, membership = _chain(steps, at + 1) if op.startswith("LOAD") else ((), False)
            if is_global or name in code.co_freevars:
                chain = _fields(steps, at + 1) if op.startswith("LOAD") else ()
                uses.append(Use(name, attributes, not is_global, membership, chain=chain))
            for alias in aliases.get(name, ()) if is_local else ():
                chain = (*((".", name) for name in alias.attributes), *_fields(steps, at + 1))
                uses.append(
                    alias._replace(attributes=alias.attributes + attributes, only_membership=membership, chain=chain)
                )
    opened = any(isinstance(use.root, str) and use.root in _OPENS_NAMESPACE for use in uses)
    opened |= any(name in body.co_names for body in nested(code) for name in ("f_globals", "__globals__"))
    return Reach(tuple(dict.fromkeys(uses)), opened)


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


def _fields(steps: Sequence[_Step], at: int) -> Chain:
    """The attributes and constant keys that are taken, one from the other, of what the last instruction loaded."""
    chain: list[tuple[str, Any]] = []
    while True:
        first, second, third, fourth = [*steps[at : at + 4], *[_Step("", None)] * 3][:4]
        is_key = first.op in _CONSTANT and type(first.value) in (str, int)
        if first.op in ("LOAD_ATTR", "LOAD_METHOD"):
            calls = (third, 1) if third.op == "CALL" else (fourth, 2) if third.op.startswith(_SIMPLE_LOADS) else None
            if first.value == "get" and second.op in _CONSTANT and calls and calls[0] == ("CALL", calls[1]):
                return (*chain, (ITEM, second.value))
            chain.append((".", first.value))
        elif is_key and second.op == "BINARY_SUBSCR":
            chain.append((ITEM, first.value))
            at += 1
        elif is_key and (second.op == "STORE_SUBSCR" or (second == third == ("COPY", 2))):
            return (*chain, (ITEM, first.value))
        elif first.op in ("STORE_ATTR", "DELETE_ATTR"):
            return (*chain, (STORE, first.value))
        elif first == ("COPY", 1) and second.op == "LOAD_ATTR":  # As in `self.count += 1`.
            return (*chain, (STORE, second.value))
        else:
            return tuple(chain)
        at += 1


@by_identity
def _chains_by_variable(code: CodeType) -> dict[str, set[Chain]]:
    found: defaultdict[str, set[Chain]] = defaultdict(set)
    for body in nested(code):
        steps = _steps(body)
        for at, (op, name) in enumerate(steps):
            # Loading a cell itself only makes a closure, whose code is looked at in its turn.
            is_a_cell = op.startswith("LOAD_FAST") and (name in body.co_cellvars or name in body.co_freevars)
            if op.startswith(_LOCAL) and not is_a_cell:
                found[name].add(_fields(steps, at + 1))
    return found


def chains_of(code: CodeType, variable: str) -> frozenset[Chain]:
    """All that this code, and any nested in it, does with a parameter or a free variable."""
    if any(not _SEES_VARIABLES.isdisjoint(body.co_names) for body in nested(code)):
        return frozenset([()])
    return frozenset(_chains_by_variable(code).get(variable, ()))


def inspects_internals(code: CodeType) -> bool:
    return any(not _INTERNALS.isdisjoint((*body.co_names, *_strings(body))) for body in nested(code))


def _strings(code: CodeType) -> list[str]:
    return [constant for constant in code.co_consts if type(constant) is str]


@by_identity
def bare_digest(code: CodeType) -> str:
    """As `code_digest`, and without docstrings. It goes by instructions, since a docstring moves other constants."""
    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & ~_HAS_DOCSTRING
    names = code.co_qualname, code.co_varnames, code.co_freevars, code.co_cellvars
    steps, spelled = _steps(code, every=True), []
    for (op, value), after in itertools.pairwise([*steps, _Step("", None)]):
        if after.op != "STORE_NAME" or after.value not in (*_CLASS_NOTES, "__doc__") or op not in _CONSTANT:
            spelled.append((op, _spell(value, False, bare_digest)))
    return digest(repr((shape, names, code.co_exceptiontable, spelled)))
