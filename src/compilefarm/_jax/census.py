"""Counts a trace's operations by the user's line that made them, and finds unrolled loops and large constants."""

import dis
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

Line = tuple[str, int]
_Stack = tuple[tuple[CodeType, int], ...]  # The user's frames, innermost first, with each one's bytecode offset.

_UNROLLED = 16  # Repeats.
_LARGE = 1_000_000  # Bytes.


class Loop(NamedTuple):
    header: Line
    body: Line
    repeats: int
    operations: int


class Constant(NamedTuple):
    line: Line | None
    kind: str
    size: int


@dataclass
class Census:
    operations: Counter[Line | None] = field(default_factory=Counter)
    loops: list[Loop] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)


def take(traced: Any, is_users_file: Callable[[str], bool]) -> Census:
    taker = _Taker(functools.cache(is_users_file))
    operations = taker.count(traced.jaxpr)
    return Census(operations, list(taker.loops.values()), list(taker.constants.values()))


class _Taker:
    def __init__(self, is_users_file: Callable[[str], bool]) -> None:
        self._is_users_file = is_users_file
        self._line = functools.cache(_line)
        self._counted: dict[int, Counter[Line | None]] = {}
        self.loops: dict[Line, Loop] = {}
        self.constants: dict[int, Constant] = {}

    def count(self, jaxpr: Any) -> Counter[Line | None]:
        """A jaxpr counts at each of its calls, since XLA inlines them, but is looked at only once."""
        if id(jaxpr) in self._counted:
            return self._counted[id(jaxpr)]
        operations = self._counted[id(jaxpr)] = Counter[Line | None]()
        repeats: Counter[tuple[_Stack, Any]] = Counter()
        weights: Counter[_Stack] = Counter()
        captured = dict(
            zip(map(id, getattr(jaxpr, "jaxpr", jaxpr).constvars), getattr(jaxpr, "consts", ()), strict=False)
        )
        for equation in jaxpr.eqns:
            stack = self._stack(equation)
            line = self._line(*stack[0]) if stack else None
            made: Counter[Line | None] = Counter()
            for inner in _inner_jaxprs(equation):
                counts = self.count(inner)
                # A library's trace is cached, so its lines are those of whoever called it first.
                made.update(counts if self._is_users(inner) else {line: counts.total()})
            made = made or Counter({line: 1})
            operations.update(made)
            repeats[stack, equation.primitive] += 1
            weights[stack] += made.total()
            for operand in equation.invars:
                self._weigh(getattr(operand, "val", captured.get(id(operand))), operand.aval, line)
        self._find_loops(repeats, weights)
        return operations

    def _stack(self, equation: Any) -> _Stack:
        traceback = equation.source_info.traceback
        frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
        return tuple(frame for frame in frames if self._is_users_file(frame[0].co_filename))

    def _is_users(self, jaxpr: Any) -> bool:
        debug = getattr(jaxpr, "jaxpr", jaxpr).debug_info
        return debug.traced_for != "jit" or self._is_users_file(debug.func_filename or "")

    def _weigh(self, value: Any, aval: Any, line: Line | None) -> None:
        if (
            value is not None
            and hasattr(aval, "shape")
            and (size := math.prod(aval.shape) * aval.dtype.itemsize) >= _LARGE
        ):
            self.constants.setdefault(id(value), Constant(line, f"{aval.dtype}{list(aval.shape)}", size))

    def _find_loops(self, repeats: Counter[tuple[_Stack, Any]], weights: Counter[_Stack]) -> None:
        """One place that makes the same operation many times, and lies in a Python loop, has been unrolled."""
        fewest: dict[_Stack, int] = {}
        for (stack, _), count in repeats.items():
            if count >= _UNROLLED:
                fewest[stack] = min(count, fewest.get(stack, count))
        by_header: dict[Line, list[_Stack]] = {}
        for stack in fewest:
            if header := next(filter(None, (_loop_around(*frame) for frame in stack)), None):
                by_header.setdefault(header, []).append(stack)
        for header, stacks in by_header.items():
            heaviest = max(stacks, key=weights.__getitem__)
            loop = Loop(
                header, _line(*heaviest[0]), min(fewest[stack] for stack in stacks), sum(weights[s] for s in stacks)
            )
            self.loops[header] = max(loop, self.loops.get(header, loop), key=lambda found: found.operations)


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (item for item in (value if isinstance(value, tuple | list) else [value]) if hasattr(item, "eqns"))


def _line(code: CodeType, offset: int) -> Line:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return code.co_filename, next(lines, code.co_firstlineno)


def _loop_around(code: CodeType, offset: int) -> Line | None:
    """The head of the innermost loop that holds an instruction."""
    heads = [
        jump.argval
        for jump in dis.get_instructions(code)
        if "JUMP_BACKWARD" in jump.opname and jump.argval <= offset <= jump.offset
    ]
    return _line(code, max(heads)) if heads else None
