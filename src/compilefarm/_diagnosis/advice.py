"""What `explain` says."""

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._errors import summary
from .._fingerprint import packages
from .._jax import objects
from .._jax.census import Frame, Place
from .._jax.signature import Signature, parameter_names
from .._steps.survey import Survey
from .._steps.values import Request, Result
from . import causes
from .causes import where

_SMALLEST_SHARE, _MOST_ROWS = 0.05, 30
_MANY_VALUES = 4
_PHASES = {"trace": "tracing", "lower": "lowering", "compile": "XLA"}


def verdict(result: Result) -> str:
    name, route, reason, error = result[:4]
    if error:
        return f"{name}: would fail: {summary(error).replace(f'{name}: ', '', 1)}"
    if route == "cached":
        return f"{name}: would hit"
    return f"{name}: would {'go local' if route == 'local' else 'miss'}: {reason}"


def on_job(heading: str, survey: Survey | None) -> list[str]:
    if not survey:
        return [heading]
    return [heading, *(f"  {line}" for line in [*on_time(survey), *_tree(survey), *causes.advice(survey)])]


def on_time(survey: Survey) -> Iterator[str]:
    total, seconds = survey.census.kinds.total(), survey.seconds
    times = [
        f"{name} {'over ' * (phase == 'compile' and survey.is_cut_short)}{seconds[phase]:.2f} s"
        for phase, name in _PHASES.items()
        if phase in seconds
    ]
    yield f"{total:,} operation{'' if total == 1 else 's'}{': ' * bool(times)}{', '.join(times)}."
    if "compile" not in seconds or total < causes.SMALL:
        return
    longest = max(seconds, key=seconds.__getitem__)
    part = "Most" if seconds[longest] > sum(seconds.values()) / 2 else "The largest part"
    most = f"{part} of the time goes to {_PHASES[longest]}."
    if seconds.get("trace", 0) > sum(seconds.values()) / 2:
        yield f"{most} `--interpret all` still traces, so it would help little. `--retrace auto` skips that next time."
    elif survey.can_be_interpreted:
        yield f"{most} On a CPU, `--interpret all` would answer as soon as it is traced."
    else:
        yield f"{most} `--interpret all` would not help: it is too costly to interpret, or cannot be."


def label(place: Place) -> str:
    if place.kind == "leaves":
        return "jax.tree.map, for each leaf"
    return f"{where(place)}  {linecache.getline(place.file, place.line).strip()[:70] or place.function}"


def _tree(survey: Survey) -> Iterator[str]:
    total = survey.census.kinds.total()
    rows = list(_rows(survey.census.frames, _SMALLEST_SHARE * total, ()))
    kept = {id(frame) for frame, _ in sorted(rows, key=lambda row: -row[0].operations)[:_MOST_ROWS]}
    yield from ["share    times"] * bool(rows)
    for frame, depth in rows:
        if id(frame) in kept:
            yield f"{frame.operations / total:5.0%} {frame.times:8,}  {' ' * depth}{label(frame.place)}"


def _rows(frames: list[Frame], least: float, above: tuple[Place, ...]) -> Iterator[tuple[Frame, int]]:
    """It passes over a line shown above, a map over one leaf, and a library's frame that only calls its own."""
    for frame in frames:
        if frame.operations >= least:
            place, inner = frame.place, frame.children[0] if frame.children else None
            hands_on = inner and inner.operations == frame.operations and _library(place) == _library(inner.place) != ""
            is_new = place not in above and (place.kind != "line" or place[:2] not in [each[:2] for each in above])
            is_shown = (
                is_new and not (hands_on and place.kind == "line") and (place.kind != "leaves" or frame.steps > 1)
            )
            yield from [(frame, len(above))] * is_shown
            yield from _rows(frame.children, least, (*above, place) if is_shown else above)


def _library(place: Place) -> str:
    return "" if packages.is_users_file(place.file) else causes.file_of(place).partition("/")[0]


def on_static_values(jobs: Sequence[Request]) -> Iterator[str]:
    """Groups of jobs of one function that differ in one static value alone."""
    groups: defaultdict[tuple[int, int | str, Signature], list[Request]] = defaultdict(list)
    for job in jobs:
        for at, static in enumerate(signature.statics if (signature := job.signature) else ()):
            assert signature
            others = signature._replace(statics=signature.statics[:at] + signature.statics[at + 1 :])
            groups[id(objects.function_of(job.jitted)), static.where, others].append(job)
    said = set()
    for (function, which, _), group in groups.items():
        if len({job.signature for job in group}) >= _MANY_VALUES and (function, which) not in said:
            said.add((function, which))
            first, code = group[0], getattr(objects.function_of(group[0].jitted), "__code__", None)
            names = parameter_names(first.jitted)
            name = names[which] if isinstance(which, int) and which < len(names) else which
            place = f" ({where(Place(code.co_filename, code.co_firstlineno, code.co_name))})" if code else ""
            yield (
                f"{first.label}{place}: {len(group)} signatures differ only in the static argument `{name}`. "
                "Make it a traced argument if no shape depends on it, or round it to fewer values."
            )
