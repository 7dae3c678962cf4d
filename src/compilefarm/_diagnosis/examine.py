"""Finds the route that each job would take, and takes a census of its trace. Nothing is lowered, compiled or stored."""

import dataclasses
import functools
import queue
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .._cache import functions, programs
from .._cache.entry import Entry
from .._cache.store import Store
from .._coordinator import history
from .._coordinator.batch import Options
from .._coordinator.coordinator import Coordinator, Next
from .._coordinator.job import Job
from .._coordinator.scheduler import Needs
from .._errors import Detour, summary
from .._jax import capabilities, census, context, program
from .._jax.census import Census
from .._jax.context import Context
from .._keys import key, packages
from .._keys.dependencies import Checker
from .._keys.key import Observer
from .._workers import resources
from .._workers.machines import Seat
from .._workers.messages import Counted, Died, Raised, Refused, Task, TimedOut
from .._workers.outfit import Outfitter


@dataclasses.dataclass(eq=False)
class Finding:
    job: Job
    missed: str | None = None  # None for a hit.
    local: str | None = None
    error: str | None = None
    census: Census | None = None


@dataclasses.dataclass(eq=False)
class _Errand:
    finding: Finding
    task: Task
    needs: Needs
    answers: "queue.SimpleQueue[tuple[Finding, Any]]"

    def attempt(self, seat: Seat) -> Next:
        self.answers.put((self.finding, seat.run(self.task, lambda stage: None)))
        return Next.DONE

    def abandon(self) -> None:
        pass


def examine(jobs: Sequence[Job], store: Store, coordinator: Coordinator, options: Options) -> list[Finding]:
    findings = [Finding(job, local=None if job.signature else job.reason) for job in jobs]
    if not any(job.signature for job in jobs):
        return findings
    observer, checker, surroundings = Observer(Context.current()), Checker(), key.surroundings(options.salt)
    by_function = defaultdict(list)
    for finding in findings:
        try:
            if options.retrace == "always":
                raise Detour('retrace is "always"')
            if finding.job.signature:
                finding.job.snapshot = observer.snapshot(finding.job.jitted, finding.job.signature)
                finding.missed = _why_missed(finding.job, store, checker, surroundings)
                by_function[id(finding.job.jitted)].append(finding)
        except Detour as detour:
            finding.local = str(detour)
    answers: queue.SimpleQueue[tuple[Finding, Any]] = queue.SimpleQueue()
    outfitter, errands = functools.cache(lambda: Outfitter(observer, None, False, False)), []
    for group in by_function.values():
        try:
            if reason := coordinator.why_no_workers or capabilities.lacking("jit_hook"):
                raise Detour(reason)
            for finding, (task, gpus) in zip(
                group, outfitter().tasks([f.job for f in group], options.timeout), strict=True
            ):
                needs = Needs(memory=resources.WORKER_MEMORY, gpus=gpus)
                errands.append(_Errand(finding, dataclasses.replace(task, only_count=True), needs, answers))
        except Detour as detour:
            for finding in group:
                finding.local = None if finding.missed is None else str(detour)
    coordinator.submit(errands)
    for _ in errands:
        _note(*answers.get())
    for finding in findings:
        if finding.census is None and finding.error is None:
            _count_here(finding)
        finding.job.snapshot = None
    return findings


def _why_missed(job: Job, store: Store, checker: Checker, surroundings: dict[str, str]) -> str | None:
    assert job.snapshot
    objects, function_key = job.snapshot.fingerprint.objects, key.function_key(job.snapshot, surroundings)
    entry = functions.find(store, function_key, lambda dependencies: checker.broken(dependencies, objects))
    if isinstance(entry, Entry):
        if reason := entry.header.get("local"):
            raise Detour(reason)
        return None if programs.find(store, entry.header["program"]) else "its executable is no longer in the cache"
    if entry:
        return f"{entry} changed"
    return history.explain(history.recall(store, job), history.labelled_parts(job, surroundings))


def _note(finding: Finding, outcome: Any) -> None:
    assert finding.job.snapshot
    match outcome:
        case Counted(found, unrepeatable):
            finding.census, finding.missed = (
                found,
                f"{unrepeatable}, so it always does" if unrepeatable else finding.missed,
            )
        case Refused():
            finding.local = outcome.explained(finding.job.snapshot.parts)
        case Raised(final=False):
            finding.local = f"it raised in a worker ({outcome.summary})"
        case Raised():
            finding.error = outcome.summary
        case Died(how, _, _):
            finding.error = f"its worker {how} while tracing it"
        case TimedOut():
            finding.error = "tracing it did not end within the timeout"


def _count_here(finding: Finding) -> None:
    job = finding.job
    try:
        with context.tracing_in(context.new_epoch()):
            try:
                if job.signature is None:
                    raise Detour(job.reason)
                traced = program.trace(job.jitted, job.signature)
            except Detour:
                traced = job.jitted.trace(*job.example.args, **job.example.kwargs)
        finding.census = census.take(traced, packages.is_users_file)
    except Exception as error:
        finding.error = summary(error)
