"""`compilefarm explain`."""

import argparse
import dataclasses

from .._errors import printable
from . import targets
from .cache import open_store


def run(options: argparse.Namespace) -> int:
    with targets.stdout_to_stderr(), targets.coordinator(options) as coordinator:
        requests = targets.read(options)
        from .._diagnosis import advice, examine

        findings = []
        for jobs, origin in targets.groups(requests):
            store, settings = open_store(options.cache or origin.cache), origin.options()
            findings += examine.examine(
                jobs, store, coordinator, dataclasses.replace(settings, timeout=options.timeout)
            )
    sections = [*map(advice.on_job, findings), *advice.on_static_values([finding.job for finding in findings])]
    print("\n\n".join("\n".join(map(printable, lines)) for lines in sections))
    return 1 if any(finding.error for finding in findings) else 0
