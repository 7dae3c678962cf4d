"""The HTML report of a build: one file, with nothing to fetch."""

import html
import string
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from .._errors import summary
from .._sizes import format_size
from .._steps.values import Result, Span


def render(jobs: Sequence[Result], headline: str) -> str:
    template = string.Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        headline=html.escape(headline), timeline=_timeline(jobs), rows="\n".join(map(_row, jobs))
    )


def _timeline(jobs: Sequence[Result]) -> str:
    spans = sorted(((span, job) for job in jobs for span in job.spans), key=lambda pair: pair[0].start)
    if not spans:
        return "<p>Nothing ran.</p>"
    start = spans[0][0].start
    length = max(span.start + span.seconds for span, _ in spans) - start or 1

    def bar(span: Span, job: Result) -> str:
        place = f"left:{100 * (span.start - start) / length:.3f}%;width:{100 * span.seconds / length:.3f}%"
        title = html.escape(f"{job.label}: {span.phase}, {span.seconds:.2f} s")
        return f'<i class="{span.phase}" style="{place}" title="{title}"></i>'

    lanes = defaultdict(list)
    for span, job in spans:
        lanes[span.in_worker, span.thread].append(bar(span, job))
    lines = []
    for in_worker, kind in (False, "parent thread"), (True, "worker"):
        for number, bars in enumerate((bars for lane, bars in lanes.items() if lane[0] == in_worker), 1):
            lines.append(f'<span>{kind} {number}</span><div class="lane">{"".join(bars)}</div>')
    ticks = "".join(f"<span>{length * step / 4:.3g} s</span>" for step in range(5))
    return "\n".join([*lines, f'<span></span><div class="ticks">{ticks}</div>'])


def _row(job: Result) -> str:
    seconds = sum(job.seconds.values())
    texts = job.label, job.outcome, summary(job.error) if job.error else job.prose
    sizes = [(size, format_size(size) if size else "") for size in (job.peak_memory, job.size)]
    cells = [f"<td>{html.escape(text)}</td>" for text in texts]
    cells += [f'<td data-number="{number}">{text}</td>' for number, text in [(seconds, f"{seconds:.2f}"), *sizes]]
    return f'<tr class="is-{job.outcome}">{"".join(cells)}</tr>'
