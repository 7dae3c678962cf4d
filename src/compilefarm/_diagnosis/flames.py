"""The HTML report of `explain`: a flame graph for each job, in one file with nothing to fetch."""

import html
import string
from collections.abc import Sequence
from importlib import resources

from .._fingerprint import packages
from .._jax.census import Frame
from .._steps.survey import Survey
from . import advice, causes


def render(findings: Sequence[tuple[str, Survey | None]]) -> str:
    template = string.Template(resources.files(__package__).joinpath("flames.html").read_text(encoding="utf-8"))
    return template.substitute(sections="\n".join(_section(*finding) for finding in findings))


def _section(heading: str, survey: Survey | None) -> str:
    parts = [f"<h2>{html.escape(heading)}</h2>"]
    if survey:
        total = survey.census.kinds.total()
        parts += [f"<p>{html.escape(line)}</p>" for line in [*advice.on_time(survey), *causes.advice(survey)]]
        parts.append(_row(survey.census.frames, total, total))
    return "\n".join(parts)


def _row(frames: list[Frame], width: int, total: int) -> str:
    boxes = []
    for frame in frames:
        place, label = frame.place, html.escape(advice.label(frame.place))
        style = "loop" if place.kind != "line" else "yours" if packages.is_users_file(place.file) else "library"
        title = f"{label}&#10;{frame.operations / total:.0%} of the operations, {frame.times:,} times"
        boxes.append(
            f'<div style="width:{100 * frame.operations / width:.2f}%"><span class="{style}" title="{title}">{label}'
            f"</span>{_row(frame.children, frame.operations, total)}</div>"
        )
    return f'<div class="row">{"".join(boxes)}</div>' if boxes else ""
