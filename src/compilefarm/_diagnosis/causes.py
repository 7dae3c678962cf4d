"""Why a program is slow to compile, and the edit that mends it. Only a cause with a large share is named."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._files import working_folder
from .._fingerprint import packages
from .._interpreter.allowance import Cost
from .._jax.census import Frame, Kind, Place
from .._sizes import format_size
from .._steps.survey import Survey

SMALL = 100  # Operations. No edit makes such a program much faster to compile.
_LARGE_SHARE = 0.25
_MANY_STEPS, _MANY_LEAVES, _MANY_COPIES, _MANY_CONDS = 4, 8, 16, 4
_MANY_OPERATIONS = 1000


class Cause(NamedTuple):
    share: float  # Of the operations.
    text: str


def file_of(place: Place) -> str:
    file = place.file.removeprefix(os.path.join(working_folder(), ""))
    return file.rpartition("-packages" + os.sep)[2]


def where(place: Place | None) -> str:
    return f"{file_of(place)}:{place.line}" if place else "JAX's own code"


def usual_limit(operations: int) -> float:
    """The seconds past which XLA's time is not explained by a program's size."""
    return 2 + 10 * Cost(operations).to_compile


def advice(survey: Survey) -> list[str]:
    """The largest share comes first, to the nearest tenth."""
    census, total = survey.census, survey.census.kinds.total()
    causes = [cause for cause in _causes(survey) if cause.share >= _LARGE_SHARE] if total >= SMALL else []
    said = [f"{min(share, 1):.0%}: {text}" for share, text in sorted(causes, key=lambda cause: -round(cause.share, 1))]
    if survey.seconds.get("compile", 0) >= usual_limit(total):
        said.append(
            "XLA takes far longer than a trace of this size should. That is usually fusion: a value that is shifted or "
            "sliced several ways is computed again for each use, and this multiplies along a chain. Break the chain "
            "with jax.lax.scan over its steps."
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
    """Nested derivatives come last, since they only multiply what the others make."""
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
        causes += _generated(survey.census.frames, total, share(lambda kind: kind.is_tiny))
    text = (
        "Derivatives are nested, and each multiplies the operations. "
        "Shrink the function under them, or give its costly part a jax.custom_jvp. For high orders in one direction, "
        "use jax.experimental.jet."
    )
    causes.append(Cause(share(lambda kind: kind.derivatives > 1), text))
    return causes


def _outermost(frames: list[Frame], is_wanted: Callable[[Frame], bool]) -> Iterator[Frame]:
    for frame in frames:
        yield from [frame] if is_wanted(frame) else _outermost(frame.children, is_wanted)


def _repeats(frames: list[Frame], total: int) -> Iterator[Cause]:
    def is_repeat(frame: Frame) -> bool:
        if frame.place.kind == "leaves":
            return frame.steps >= _MANY_LEAVES
        return frame.steps >= _MANY_STEPS and frame.alike >= 0.5

    operations, steps = Counter[Place](), Counter[Place]()
    for frame in _outermost(frames, is_repeat):
        operations[frame.place] += frame.operations
        steps[frame.place] = max(steps[frame.place], frame.steps)
    for place, count in operations.items():
        if place.kind == "leaves":
            text = (
                f"jax.tree.map repeats its operations for each of {steps[place]:,} leaves. Keep the leaves stacked in "
                "a few arrays, padded if need be, and use jax.vmap. If all that you do to them is elementwise, join "
                "them with jax.flatten_util.ravel_pytree or optax.flatten."
            )
        else:
            text = (
                f"The loop at {where(place)} is unrolled: its {steps[place]:,} steps are each traced and compiled. "
                f"Use jax.lax.scan or jax.lax.fori_loop, or jax.vmap if the steps are independent.{_whose(place)}"
            )
        yield Cause(count / total, text)


def _generated(frames: list[Frame], total: int, tiny: float) -> Iterator[Cause]:
    remedy = (
        "Group the terms that have one form, keep their numbers and indices in arrays, and compute each group at "
        "once. If few share a form, no edit helps."
    )
    uneven = [
        each for each in _outermost(frames, lambda frame: frame.steps >= 8) if each.operations >= _LARGE_SHARE * total
    ]
    for frame in uneven:
        text = f"The loop at {where(frame.place)} generates {frame.steps:,} steps that differ, so no scan fits it."
        yield Cause(frame.operations / total, f"{text} {remedy}{_whose(frame.place)}")
    if not uneven and total >= _MANY_OPERATIONS and tiny >= 0.75 and _most_in_one_function(frames, total) >= total / 2:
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
    return f" The loop is in {file_of(place).partition(os.sep)[0]}, so look there for an option that avoids it."
