"""Why a program is slow to compile, and the edit that mends it. Only a cause with a large share is named."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._files import working_folder
from .._fingerprint import packages
from .._interpreter.allowance import Cost
from .._jax.census import Census, Frame, Kind, Place, Repeater
from .._sizes import format_size
from .._steps.survey import Survey

SMALL = 100  # Operations. No edit makes such a program much faster to compile.
_LARGE_SHARE = 0.25
_MANY_COPIES, _MANY_CONDS, _MANY_CALLS = 16, 4, 200
_ROLL = "Use jax.lax.scan or jax.lax.fori_loop, or jax.vmap if the steps are independent."
# For each way of repeating operations, the fewest steps that are worth an edit, and the advice.
_REPEATS: dict[Repeater, tuple[int, str]] = {
    "loop": (4, "The loop at {place} is unrolled: its {steps:,} steps are each traced and compiled. " + _ROLL),
    "calls": (
        8,
        "{place} is an unrolled loop: the {steps:,} calls that it makes are each traced and compiled. " + _ROLL,
    ),
    "unroll": (4, "`unroll` at {place} has XLA compile the loop's body {steps:,} times. Set it to 1."),
    "leaves": (
        8,
        "jax.tree.map repeats its operations for each of {steps:,} leaves. Keep the leaves stacked in a few arrays, "
        "padded if need be, and use jax.vmap. If all that you do to them is elementwise, keep them as one array from "
        "call to call, made outside the jit with jax.flatten_util.ravel_pytree.",
    ),
    "items": (
        32,
        "{place} goes through {steps:,} separate values, with operations for each. Keep them in one array, made "
        "outside the jit if they are arguments, and compute on that.",
    ),
    "switch": (
        8,
        "The switch at {place} has {steps:,} branches, and each is compiled. Merge those that differ only in their "
        "numbers, and take the numbers from an array by the index.",
    ),
    "recursion": (
        16,
        "{place} starts a recursion, which is unrolled: some of its lines are traced and compiled {steps:,} times. "
        "Compute each value once, level by level, with each level in one array or one step of jax.lax.scan.",
    ),
}


class Cause(NamedTuple):
    share: float  # Of the operations.
    text: str
    factor: float = 1  # By which it multiplies those operations, if that is known.


def file_of(place: Place) -> str:
    file = place.file.removeprefix(os.path.join(working_folder(), ""))
    return file.rpartition("-packages" + os.sep)[2]


def where(place: Place | None) -> str:
    return f"{file_of(place)}:{place.line}" if place else "JAX's own code"


def usual_limit(operations: int) -> float:
    """The seconds past which XLA's time is not explained by a program's size."""
    return 2 + 10 * Cost(operations).to_compile


def advice(survey: Survey) -> list[str]:
    """The largest share comes first, to the nearest tenth, and among equal shares the largest factor."""
    census, total = survey.census, survey.census.kinds.total()
    causes = [cause for cause in _causes(survey) if cause.share >= _LARGE_SHARE] if total >= SMALL else []
    causes.sort(key=lambda cause: (-round(cause.share, 1), -cause.factor))
    said = [f"{min(cause.share, 1):.0%}: {cause.text}" for cause in causes]
    if census.frames and survey.seconds.get("compile", 0) >= usual_limit(total):  # JAX's own code has no frames.
        said.append(
            "XLA takes far longer than a trace of this size should. That is usually fusion: a value that is shifted or "
            "sliced several ways is computed again for each use, and this multiplies along a chain. If the chain "
            "has steps, break it with jax.lax.scan over them."
        )
    said += [
        f"{where(constant.place)} captures a constant of {format_size(constant.size)} ({constant.kind}). "
        "Pass it as an argument, so that it is not hashed, compiled or stored with the function."
        for constant in sorted(census.constants, key=lambda constant: -constant.size)[:5]
    ]
    if said or total < SMALL:
        return said
    return ["No known cause holds a quarter of the operations, so no one edit is likely to make it much faster."]


def _causes(survey: Survey) -> list[Cause]:
    kinds, total = survey.census.kinds, survey.census.kinds.total()

    def share(is_wanted: Callable[[Kind], bool]) -> float:
        return sum(count for kind, count in kinds.items() if is_wanted(kind)) / total

    causes = list(_repeats(survey.census.frames, total))
    most = max((cause.share for cause in causes), default=0)
    causes += [  # A loop that calls a jit is the cause of its copies.
        Cause(
            operations / total,
            f"XLA inlines the jit `{name}` {copies:,} times, once for each path of calls to it. Compute each value "
            "once and pass it on, or make the calls in one jax.lax.scan or jax.vmap.",
        )
        for name, copies, operations in survey.census.inlined
        if copies >= _MANY_COPIES and operations / total > most
    ]
    text = (
        f"Conds are nested {max(kind.conds for kind in kinds)} deep, and under a derivative each passes on what all "
        "below it keep. Put them in a row, as one jax.lax.scan that carries a flag for being done."
    )
    causes.append(Cause(share(lambda kind: kind.conds >= _MANY_CONDS), text))
    if all(cause.share < _LARGE_SHARE for cause in causes):
        causes += _generated(survey.census, total, share(lambda kind: kind.is_tiny))
    depth = survey.census.derivatives
    text = (
        f"Derivatives are nested {depth} deep, and each multiplies the operations. "
        "Shrink the function under them, or give its costly part a jax.custom_jvp. For high orders in one direction, "
        "use jax.experimental.jet."
    )
    causes.append(Cause(share(lambda kind: kind.derivatives > 1), text, 2 ** (depth - 1)))
    return causes


def _outermost(frames: list[Frame], is_wanted: Callable[[Frame], bool]) -> Iterator[Frame]:
    for frame in frames:
        yield from [frame] if is_wanted(frame) else _outermost(frame.children, is_wanted)


def _repeats(frames: list[Frame], total: int) -> Iterator[Cause]:
    """Lines that go through equally many items are taken to go through one list, and are one cause."""

    def is_repeat(frame: Frame) -> bool:
        return frame.steps >= _REPEATS[frame.repeater][0] and (frame.repeater != "loop" or frame.alike >= 0.5)

    groups = defaultdict[Place | int, list[Frame]](list)
    for frame in _outermost(frames, is_repeat):
        groups[frame.steps if frame.repeater == "items" else frame.place].append(frame)
    for group in groups.values():
        first = max(group, key=lambda frame: frame.steps)
        text = _REPEATS[first.repeater][1].format(place=where(first.place), steps=first.steps)
        whose = "" if first.repeater == "leaves" else _whose(first.place)
        yield Cause(sum(frame.operations for frame in group) / total, text + whose, first.steps)


def _generated(census: Census, total: int, tiny: float) -> Iterator[Cause]:
    remedy = (
        "Group the terms that have one form, keep their numbers and indices in arrays, and compute each group at "
        "once. If few share a form, no edit helps."
    )
    operations, steps = Counter[Place](), Counter[Place]()
    for frame in _outermost(census.frames, lambda frame: frame.repeater == "loop" and frame.steps >= 8):
        operations[frame.place] += frame.operations
        steps[frame.place] = max(steps[frame.place], frame.steps)
    uneven = [place for place, count in operations.items() if count >= _LARGE_SHARE * total]
    for place in uneven:
        text = f"The loop at {where(place)} generates {steps[place]:,} steps that differ, so no scan fits it."
        yield Cause(operations[place] / total, f"{text} {remedy}{_whose(place)}")
    is_long = census.most_calls >= _MANY_CALLS and _most_in_one_function(census.frames, total) >= total / 2
    if not uneven and is_long and tiny >= 0.75:
        yield Cause(tiny, f"It is long code on scalars and tiny arrays, such as a generator writes. {remedy}")


def _most_in_one_function(frames: list[Frame], total: int) -> int:
    """Operations that are too thinly spread for a frame of their own count for the function above."""
    own = Counter({("", ""): total - sum(frame.operations for frame in frames)})
    for frame in (pending := list(frames)):
        own[frame.place.file, frame.place.function] += frame.operations - sum(
            each.operations for each in frame.children
        )
        pending += frame.children
    return max(own.values())


def _whose(place: Place) -> str:
    if packages.is_users_file(place.file):
        return ""
    return f" That is in {file_of(place).partition(os.sep)[0]}, so look there for an option that avoids it."
