"""`compilefarm explain`."""

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from .._errors import UsageError, printable
from . import run as running
from . import targets

if TYPE_CHECKING:
    from .._steps.survey import Survey

_REPORT = "_COMPILEFARM_REPORT"


def run(options: argparse.Namespace) -> int:
    targets.require_writable("--report", options.report)
    if bool(options.targets) == options.run:
        raise UsageError("explain: give either targets, or --run and then a script with its arguments.")
    if options.run:
        report = os.path.abspath(options.report) if options.report else ""
        return running.become(options.program, running.EXPLAIN, "never", {_REPORT: report})
    with targets.stdout_to_stderr(), targets.pool(options) as pool:
        wanted = targets.read(options)
        from .._diagnosis import advice, examine

        findings = [finding for jobs in targets.groups(wanted, options) for finding in examine.examine(jobs, pool)]
    sections = [(advice.verdict(finding.result), finding.survey) for finding in findings]
    sections += [(line, None) for line in advice.on_static_values([finding.request for finding in findings])]
    is_written = _show(sections, sys.stdout, options.report)
    return 1 if not is_written or any(finding.result.error for finding in findings) else 0


def _show(sections: "Sequence[tuple[str, Survey | None]]", stream: TextIO, report: str | None) -> bool:
    from .._diagnosis import advice, flames

    text = "\n\n".join("\n".join(map(printable, advice.on_job(*section))) for section in sections)
    print(text, file=stream, flush=True)
    return not report or targets.write_report(report, flames.render(sections))


def attach() -> None:
    """In the program's process, before the program. What it prints goes to stderr."""
    from .._api.import_hook import after_import

    report, owner = os.environ.pop(_REPORT), os.getpid()
    stream = open(os.dup(1), "w", errors="backslashreplace")  # noqa: SIM115  (It is needed until exit.)
    os.dup2(2, 1)
    watchers = []

    def watch() -> None:
        from .._diagnosis.watching import Watcher

        watchers.append(Watcher(lambda *section: _show([section, ("", None)], stream, report)))

    def finish() -> None:
        if os.getpid() != owner:
            return
        if not watchers or not watchers[0].compiles:
            return print("The program left no compile to JAX.", file=stream, flush=True)
        count, seconds = watchers[0].compiles, watchers[0].seconds
        headline = f"{count} program{'s' * (count > 1)} took {seconds:.1f} s to trace, lower and compile."
        findings = watchers[0].findings()
        headline += " The slowest:" if findings else " None stands out. `compilefarm run` saves most of that time."
        _show([(headline, None), *findings], stream, report)

    after_import("jax", watch)
    atexit.register(finish)
