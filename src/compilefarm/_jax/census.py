"""Counts a trace's operations by the calls and the Python loops that made them.

An inner jaxpr counts at each of its calls, since XLA inlines them, but is looked at only once.
"""

import dis
import functools
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

import jax

from . import jaxprs

_JAX = os.path.dirname(jax.__file__) + os.sep
_OVER_LEAVES = os.path.join(_JAX, "_src", "tree_util.py")
_SMALLEST_SHARE, _DEEPEST = 0.005, 120  # Of a frame in the tree.
_LARGE = 1_000_000  # Bytes.
_FEW_ITEMS = 128
_RECURSES = 4  # A function that is this deep within itself is recursive. Nested modules of one class seldom are.

# What makes a frame's operations again and again. "calls" are made by native code, such as `functools.reduce`, and
# "items" are those of a list that native code or JAX goes through.
Repeater = Literal["loop", "leaves", "unroll", "switch", "recursion", "calls", "items"]


class Place(NamedTuple):
    file: str
    line: int
    function: str
    kind: Literal["line", "loop", "leaves"] = "line"  # The last is the loop in `jax.tree.map`.


class Frame(NamedTuple):
    place: Place
    operations: int
    times: int  # How often the program holds it. A loop counts each step.
    repeater: Repeater
    steps: int  # The repeats in one run of it.
    alike: float  # The share of a loop's steps that make the same operations on the same shapes.
    children: "list[Frame]"


class Kind(NamedTuple):
    """What encloses an operation, and whether its result is tiny."""

    conds: int
    derivatives: int
    is_tiny: bool


class Inlined(NamedTuple):
    name: str
    copies: int
    operations: int  # Of all copies, less those of the jits that it calls.


class Constant(NamedTuple):
    place: Place | None
    kind: str
    size: int


class Census(NamedTuple):
    kinds: Counter[Kind]
    frames: list[Frame]
    inlined: list[Inlined]
    constants: list[Constant]
    most_calls: int  # That are written out in one function.
    derivatives: int  # The commonest depth of nesting. Under a custom rule, JAX counts some levels twice.


def take(jaxpr: Any, is_plumbing: Callable[[str], bool]) -> Census:
    """The tree leaves out JAX's own frames, and those whose file `is_plumbing`."""
    taker = _Taker(functools.cache(lambda file: file.startswith(_JAX) or is_plumbing(file)))
    top = taker.body(jaxpr)
    frames = _frames({top.root: (1, 1)}, _SMALLEST_SHARE * top.kinds.total(), _DEEPEST)
    inlined, most_calls = _inlined(list(taker.bodies.values())), max(map(len, taker.calls.values()), default=0)
    depth = next((depth for depth, _ in taker.depths.most_common() if depth > 1), 2)
    return Census(top.kinds, frames, inlined, list(taker.constants.values()), most_calls, depth)


class _Node:
    """A call or a loop in one jaxpr. Its times are positions among that jaxpr's equations."""

    def __init__(self, place: Place | None, is_loop: bool = False) -> None:
        self.place, self.is_loop = place, is_loop  # One with no place is not shown.
        self.children: dict[tuple[int, int, bool], _Node] = {}
        self.copies, self.calls = Counter[_Node](), Counter[_Node]()  # By the root of each inner jaxpr.
        self.operations = self.visits = 0
        self.visit_began = self.step_began = -1
        self.steps: list[int] = []  # A hash of what each made.
        self.repeater: tuple[Repeater, int] | None = None  # With its steps, if an equation shows them.
        self.stacks = Counter[Any]()  # The calls into JAX that its own line makes, by traceback.


def _innermost_shown(path: list[_Node]) -> _Node:
    return next((node for node in reversed(path) if node.place), path[0])


class _Body:
    """What is known of one jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self.root, self.debug = _Node(None), jaxpr.debug_info
        self.kinds, self.inner, self.own = Counter[Kind](), Counter[_Body](), 0
        self._path: list[_Node] = []
        self._last_seen: dict[Any, int] = {}
        self._now = 0

    @property
    def is_jit(self) -> bool:
        return self.debug.traced_for == "jit" and not (self.debug.func_filename or _JAX).startswith(_JAX)

    def follow(self, path: list[_Node], traceback: Any, made: Any) -> None:
        """Python's next call into JAX. A loop has begun a new step when something in it is reached again."""
        now = self._now = self._now + 1
        shared = next(
            (at for at, pair in enumerate(zip(path, self._path, strict=False)) if pair[0] is not pair[1]), None
        )
        shared = min(len(path), len(self._path)) if shared is None else shared
        if loops := [at for at in range(shared) if path[at].is_loop]:
            began, seen = path[loops[-1]].step_began, self._last_seen.get(traceback, -1)
            # A `map` in JAX also repeats a stack, but only twice in a row.
            if seen == began or began < seen < now - 1:
                shared = loops[-1] + 1
        for at, node in enumerate(path):
            inside = path[at + 1].visit_began if at + 1 < len(path) else now
            if node.is_loop and (at >= shared or (at + 1 == shared and inside >= node.step_began)):
                node.step_began = now
                node.steps.append(0)
            if node.is_loop:
                node.steps[-1] = hash((node.steps[-1], id(path[-1]), made))
            if at >= shared:
                node.visit_began, node.visits = now, node.visits + 1
        _innermost_shown(path).stacks[traceback] += 1
        self._path, self._last_seen[traceback] = path, now


class _Taker:
    def __init__(self, is_hidden: Callable[[str], bool]) -> None:
        self._is_hidden = is_hidden
        self._loops: dict[int, list[tuple[int, int]]] = {}
        self.bodies: dict[int, _Body] = {}  # Each comes after those that it calls.
        self.constants: dict[int, Constant] = {}
        self.calls = defaultdict[int, set[int]](set)  # Their offsets, by the id of their code.
        self.depths = Counter[int]()  # The equations, by the derivatives around them in their own jaxpr.

    def body(self, closed: Any) -> _Body:
        if id(closed) in self.bodies:
            return self.bodies[id(closed)]
        jaxpr, constants = jaxprs.opened(closed)
        body, captured = _Body(jaxpr), dict(zip(map(id, jaxpr.constvars), constants, strict=False))
        recursive = self._recursive({equation.source_info.traceback for equation in jaxpr.eqns})
        path_of, followed = functools.cache(functools.partial(self._path, body.root, recursive)), set[int]()
        for equation in jaxpr.eqns:
            traceback, transforms = equation.source_info.traceback, str(equation.source_info.name_stack)
            path, shapes = path_of(traceback), [getattr(each.aval, "shape", ()) for each in equation.outvars]
            # One call makes several equations under a derivative. They share its traceback, or are transposes.
            is_call = id(traceback) not in followed and "transpose(" not in transforms
            if is_call:
                followed.add(id(traceback))
                body.follow(path, traceback, tuple(shapes[:1]))
            operations = self._count(body, equation, path, is_call, transforms.count("jvp("), shapes)
            for node in path:
                node.operations += operations
            for operand in equation.invars:
                self._weigh(getattr(operand, "val", captured.get(id(operand))), operand.aval, path)
        self.bodies[id(closed)] = body
        return body

    def _count(
        self, body: _Body, equation: Any, path: list[_Node], is_call: bool, derivatives: int, shapes: Any
    ) -> int:
        operations, conds, copies = 0, equation.primitive.name == "cond", _unrolled(equation)
        line = _innermost_shown(path)
        self.depths[derivatives] += 1
        if copies > 1:
            line.repeater = "unroll", copies
        elif conds and len(equation.params["branches"]) > 2:
            line.repeater = "switch", len(equation.params["branches"])
        for inner in map(self.body, _inner_jaxprs(equation)):
            for kind, count in inner.kinds.items():
                body.kinds[Kind(kind.conds + conds, kind.derivatives + derivatives, kind.is_tiny)] += count * copies
            operations += inner.kinds.total() * copies
            body.own += 0 if inner.is_jit else inner.own * copies
            body.inner[inner] += copies
            path[-1].copies[inner.root] += copies
            path[-1].calls[inner.root] += is_call * copies
        if not operations:
            body.kinds[Kind(0, derivatives, all(math.prod(shape) <= _FEW_ITEMS for shape in shapes))] += 1
            body.own += 1
        return operations or 1

    def _recursive(self, tracebacks: Iterable[Any]) -> set[int]:
        """The ids of the functions that call themselves, if need be through JAX or a comprehension."""
        found = set()
        for codes in (traceback.raw_frames()[0] for traceback in tracebacks if traceback):
            shown = [id(code) for code in codes if code.co_name[0] != "<" and not self._is_hidden(code.co_filename)]
            found |= {code for code, run in itertools.groupby(shown) if len(list(run)) >= _RECURSES}
        return found

    def _path(self, root: _Node, recursive: set[int], traceback: Any) -> list[_Node]:
        """All calls of a recursive function count as made by the line that made the first."""
        path, entered = [root], dict[int, int]()

        def enter(code: CodeType, offset: int, kind: Any, is_shown: bool) -> None:
            children, key = path[-1].children, (id(code), offset, kind != "line")
            if key not in children:
                place = Place(code.co_filename, _line(code, offset), code.co_qualname, kind)
                children[key] = _Node(place if is_shown else None, kind != "line")
            path.append(children[key])

        for code, offset in reversed(list(zip(*traceback.raw_frames(), strict=True))) if traceback else ():
            is_shown, is_map = not self._is_hidden(code.co_filename), code.co_filename == _OVER_LEAVES
            if id(code) in recursive:
                del path[entered.setdefault(id(code), len(path)) :]
                _innermost_shown(path).repeater = "recursion", 0
            if id(code) not in self._loops:
                self._loops[id(code)] = _loops(code)
            for head in [head for head, end in self._loops[id(code)] if head <= offset < end]:
                enter(code, head, "leaves" if is_map else "loop", is_shown or is_map)
            if is_shown:
                enter(code, offset, "line", True)
                self.calls[id(code)].add(offset)
        return path

    def _weigh(self, value: Any, aval: Any, path: list[_Node]) -> None:
        if value is not None and hasattr(aval, "shape") and (size := aval.size * aval.dtype.itemsize) >= _LARGE:
            place = _innermost_shown(path).place
            self.constants.setdefault(id(value), Constant(place, f"{aval.dtype}{list(aval.shape)}", size))


# For each node: how many copies of its jaxpr the program holds, and how many of those are calls that Python made.
_Weights = dict[_Node, tuple[int, int]]


def _frames(parents: _Weights, least: float, depth: int) -> list[Frame]:
    """What lies below these nodes, with all that share a place merged into one frame."""
    groups, times = defaultdict[Place, _Weights](dict), Counter[Place]()
    pending = list(parents.items()) if depth else []
    for parent, (copies, calls) in pending:
        pending += [(root, (copies * count, calls * parent.calls[root])) for root, count in parent.copies.items()]
        most = Counter[Place]()
        for child in parent.children.values():
            if child.place is None:
                pending.append((child, (copies, calls)))
                continue
            before = groups[child.place].get(child, (0, 0))
            groups[child.place][child] = before[0] + copies, before[1] + calls
            most[child.place] = max(most[child.place], calls * (len(child.steps) if child.is_loop else child.visits))
        times += most
    frames = []
    for place, group in groups.items():
        if (operations := sum(node.operations * copies for node, (copies, _) in group.items())) >= least:
            frame = Frame(place, operations, times[place] or 1, "calls", 1, 1, _frames(group, least, depth - 1))
            frames.append(_with_repeats(frame, list(group)))
    return sorted(frames, key=lambda frame: -frame.operations)


def _with_repeats(frame: Frame, nodes: list[_Node]) -> Frame:
    if frame.place.kind != "line":
        longest = max(nodes, key=lambda node: len(node.steps))
        steps = round(len(longest.steps) / max(longest.visits, 1))
        alike = max(Counter(longest.steps).values(), default=0) / max(len(longest.steps), 1)
        return frame._replace(repeater=frame.place.kind, steps=steps, alike=alike)
    if shown := [node.repeater for node in nodes if node.repeater]:
        repeater, steps = max(shown, key=lambda each: each[1])
        large = [child for child in frame.children if child.operations >= frame.operations / 10]
        steps = steps or min((child.times for child in large), default=0) // frame.times
        return frame._replace(repeater=repeater, steps=steps)
    if 2 * sum(child.operations for child in frame.children) < frame.operations:
        items = max(max(node.stacks.values(), default=0) // max(node.visits, 1) for node in nodes)
        return frame._replace(repeater="items", steps=items)
    largest = frame.children[0]
    return frame._replace(
        steps=largest.times // (max(largest.steps, 1) if largest.place.kind != "line" else 1) // frame.times
    )


def _inlined(bodies: list[_Body]) -> list[Inlined]:
    copies, found = Counter(bodies[-1:]), dict[str, Inlined]()
    for body in reversed(bodies):
        for inner, count in body.inner.items():
            copies[inner] += copies[body] * count
        if body.is_jit and body is not bodies[-1]:
            name, count, operations = found.get(body.debug.func_src_info, (body.debug.func_name, 0, 0))
            found[body.debug.func_src_info] = Inlined(name, count + copies[body], operations + copies[body] * body.own)
    return list(found.values())


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from filter(jaxprs.is_jaxpr, value if isinstance(value, tuple | list) else [value])


def _unrolled(equation: Any) -> int:
    """How often XLA is given a scan's body. The steps that are left over get copies of their own."""
    if equation.primitive.name != "scan" or not isinstance(length := equation.params["length"], int):
        return 1
    unroll = min(equation.params["unroll"] or length, length) or 1
    return unroll + length % unroll


def _loops(code: CodeType) -> list[tuple[int, int]]:
    """The offsets at which each begins and ends, outermost first."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    ends = {each.offset: each.argval for each in instructions if each.opname == "FOR_ITER"}
    for at, jump in enumerate(instructions):
        if "JUMP_BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            head = next(each for each in instructions if each.offset >= jump.argval)
            # An exception handler lies at the function's end, so it too returns by jumping back.
            leaves_a_handler = any(each.opname == "POP_EXCEPT" for each in instructions[max(at - 4, 0) : at])
            if head.opname != "FOR_ITER" and not leaves_a_handler:
                ends[head.offset] = jump.offset
    return sorted(ends.items())


def _line(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)
