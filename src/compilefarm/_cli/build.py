"""`compilefarm build`."""

import argparse
import contextlib
import json
import sys
import time
import traceback
import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any

from .._diagnosis import page
from .._driver import progress
from .._errors import CompileError, printable, summary
from .._steps.values import Result
from .._storage.store import CacheWarning
from . import targets

if TYPE_CHECKING:
    from .._api.function import Function

_SLOWEST = 5
_WORTH_EXPLAINING = 30  # Seconds.


class NotCached(Exception):
    pass


def run(options: argparse.Namespace) -> int:
    for flag, path in ("--output", options.output), ("--report", options.report):
        targets.require_writable(flag, path)
    functions: dict[str, Function[..., Any]] | None = {} if options.output else None
    with targets.stdout_to_stderr():
        jobs, seconds, problems = _build(options, functions)
        if functions is not None and not any(job.error for job in jobs):
            problems += _save(functions, options.output)
    is_written = not options.report or targets.write_report(options.report, page.render(jobs, _headline(jobs, seconds)))
    print(
        json.dumps({"jobs": list(map(_as_json, jobs))})
        if options.json
        else "\n".join(map(printable, _summary(jobs, seconds)))
    )
    for problem in problems:
        print(f"compilefarm: {printable(problem)}", file=sys.stderr)
    return 1 if problems or not is_written or any(job.error for job in jobs) else 0


def _build(options: argparse.Namespace, functions: Any) -> tuple[list[Result], float, list[str]]:
    results: list[Result] = []
    with targets.pool(options) as pool, contextlib.ExitStack() as stack:
        wanted = targets.read(options)
        from .._driver.batch import Batch, Purpose

        under_way: list[Batch] = []

        def finish_first() -> None:
            under_way[0].wait(under_way[0].jobs)
            results.extend(_without_frames(job.result) for job in under_way.pop(0).jobs)

        def states() -> list[tuple[str, Result]]:
            jobs = [job for batch in list(under_way) for job in batch.jobs]
            return [*(("done", result) for result in results), *((job.stage, job.result) for job in jobs)]

        started = time.perf_counter()
        if progress.is_watched():
            total = sum(len(one.specs) for one in wanted)
            stack.enter_context(contextlib.closing(progress.Bar(states, total, at_once=False)))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        purpose = Purpose(loads=functions is not None, forbid=NotCached if options.check else None)
        for group in targets.groups(wanted, options, functions):
            under_way.append(Batch(group, pool, purpose))
            under_way[-1].start()
            # The next group is queued before this one ends, so that no worker waits for a group's last job.
            while sum(len(batch.jobs) for batch in under_way[1:]) > 2 * pool.slots_in_use:
                finish_first()
        while under_way:
            finish_first()
    # A build exists to fill the cache, so a cache that took nothing is a failure, unless a bundle is the aim.
    is_fatal = {str(each.message): each.category is CacheWarning and functions is None for each in caught}
    for message in [message for message in is_fatal if not is_fatal[message]]:
        print(f"warning: {printable(message)}", file=sys.stderr)
    return results, time.perf_counter() - started, [message for message in is_fatal if is_fatal[message]]


def _without_frames(result: Result) -> Result:
    """An error's frames hold its whole group of jobs. Their lines stay, if the user's code may be among them."""
    if isinstance(result.error, NotCached):
        result.error.__traceback__ = None
    elif result.error:
        traceback.clear_frames(result.error.__traceback__)
    return result


def _save(functions: "dict[str, Function[..., Any]]", path: str) -> list[str]:
    from .._api.bundle import save

    try:
        save(functions, path)
    except CompileError as error:
        return [f"--output: {name} cannot be saved: {summary(cause)}" for name, cause in error.failures.items()]
    except (OSError, RuntimeError) as error:
        return [f"--output: {error}"]
    return []


def _as_json(job: Result) -> dict[str, Any]:
    route, error = (None, summary(job.error)) if job.error else (job.route, None)
    return {
        "name": job.label,
        "route": route,
        "code": job.code,
        "reason": job.prose,
        "seconds": job.seconds,
        "error": error,
    }


def _headline(jobs: list[Result], seconds: float) -> str:
    counts = Counter(job.outcome for job in jobs)
    spent, saved = sum(sum(job.seconds.values()) for job in jobs), sum(job.seconds_saved for job in jobs)
    return (
        f"{len(jobs)} job{'' if len(jobs) == 1 else 's'} in {seconds:.1f} s: "
        f"{', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}. "
        f"They took {spent:.1f} s in all, and the cache saved {saved:.1f} s."
    )


def _summary(jobs: list[Result], seconds: float) -> list[str]:
    lines = [_headline(jobs, seconds)]
    built = [(sum(job.seconds.values()), job) for job in jobs if job.outcome not in ("cached", "failed")]
    slowest = sorted(built, key=lambda pair: -pair[0])[:_SLOWEST]
    if slowest:
        lines += [
            "",
            "Slowest:",
            *(f"  {spent:6.2f} s  {job.label} ({job.route}: {job.prose})" for spent, job in slowest),
        ]
        lines += ["  `compilefarm explain` says what makes a job slow."] * (slowest[0][0] > _WORTH_EXPLAINING)
    if here := [job for job in jobs if job.outcome == "local"]:
        lines += [
            "",
            f"{len(here)} went local, to be traced in every run. The first: {here[0].label}: {here[0].prose}",
        ]
    failures = [(job, job.error) for job in jobs if job.error]
    lines += ["", "Failed:"] * bool(failures)
    for job, error in failures:
        lines += [f"  {job.label}: {summary(error).replace(f'{job.label}: ', '', 1)}", *_users_frames(error)]
    return lines


def _users_frames(error: BaseException) -> list[str]:
    from .._fingerprint import packages

    frames = traceback.walk_tb(error.__traceback__)
    found = [(frame.f_code, line) for frame, line in frames if packages.is_users_file(frame.f_code.co_filename)]
    return [f"    at {code.co_filename}:{line}, in {code.co_name}" for code, line in found[-3:]]
