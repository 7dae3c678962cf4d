"""`compilefarm explain`."""

import argparse

from .._errors import printable
from . import targets


def run(options: argparse.Namespace) -> int:
    with targets.stdout_to_stderr(), targets.pool(options) as pool:
        wanted = targets.read(options)
        from .._diagnosis import advice, examine

        findings = [finding for jobs in targets.groups(wanted, options) for finding in examine.examine(jobs, pool)]
    sections = [*map(advice.on_job, findings), *advice.on_static_values([finding.request for finding in findings])]
    print("\n\n".join("\n".join(map(printable, lines)) for lines in sections))
    return 1 if any(finding.result.error for finding in findings) else 0
