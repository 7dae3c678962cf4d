"""Finds the route that each job would take, surveys its trace and times its compile. Nothing is stored."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from .._driver import effects
from .._driver.batch import Batch, Purpose
from .._driver.driver import Course, Elsewhere, Here
from .._driver.job import Job
from .._driver.pipeline import Plan, Progress
from .._executors import resources, startups, tasks
from .._executors.machines import WorkerSlot
from .._executors.messages import Offer, TimedOut
from .._executors.pool import WorkerPool
from .._executors.scheduler import Needs
from .._guards.guard import Evidence
from .._jax import context
from .._reasons import Fallback
from .._steps import survey
from .._steps.survey import Survey
from .._steps.trace import trace_request
from .._steps.values import Request, Result
from . import causes

_LONGEST_COMPILE = 30  # Seconds.


class Finding(NamedTuple):
    request: Request
    result: Result  # Its route is `cached`, `worker` for any miss, or `local`.
    survey: Survey | None


def examine(jobs: Sequence[Job], pool: WorkerPool) -> list[Finding]:
    counted: dict[Job, Survey] = {}

    def course(batch: Batch, job: Job, plan: Plan) -> Course:
        route: Any = "cached" if plan.found else "worker" if plan.order else "local"
        result = Result(plan.request.label, route, None if plan.found else plan.reason)
        try:
            if plan.order:
                progress = yield from batch.in_worker(job, plan, Progress(result))
                if progress.found:
                    counted[job] = yield from _timed(progress.survey, plan, pool)
                    judged: Result = yield Here(functools.partial(_judge, batch, plan, progress.found.evidence, result))
                    return judged
                if progress.result.error:
                    return progress.result
                result = progress.result._replace(route="local")
            counted[job] = yield from _timed((yield Here(functools.partial(_survey_here, plan))), plan, pool)
        except Exception as error:
            return result._replace(error=error)
        return result

    Batch(jobs, pool, Purpose(only_counts=True), course).run()
    return [Finding(job.request, job.result, counted.get(job)) for job in jobs]


def _judge(batch: Batch, plan: Plan, evidence: Evidence, result: Result) -> Result:
    assert plan.keyed
    try:
        effects.require_alike(evidence, plan.keyed.snapshot.fingerprint, batch.checker, batch.page_reader(plan.request))
    except Fallback as fallback:
        return result._replace(route="local", reason=fallback.reason)
    return result


def _survey_here(plan: Plan) -> Survey:
    request, traced = plan.request, None
    with contextlib.suppress(Fallback):
        traced = request.signature and trace_request(request, context.new_epoch(), plan.watch, lower=False)
    traced = traced or request.jitted.trace(*request.example.args, **request.example.kwargs)
    return survey.of_trace(traced, plan.watch)


def _timed(found: Survey, plan: Plan, pool: WorkerPool) -> Generator[Elsewhere, Any, Survey]:
    """A compile may never end, so only a worker is given it."""
    is_small = found.census.kinds.total() < causes.SMALL
    if found.program and not (is_small or pool.why_none_here or startups.why_compile_here(False)):
        found = yield Elsewhere(pool.submit(_Compile(plan.request.label, found)), "compile")
    return found._replace(program=None)


class _Compile:
    """A worker compiles a program, until the time says that XLA is unusually slow."""

    def __init__(self, name: str, found: Survey) -> None:
        assert found.program
        self._found, self._limit = found, min(causes.usual_limit(found.census.kinds.total()), _LONGEST_COMPILE)
        self._task = dataclasses.replace(tasks.of_program(name, found.program), timeout=self._limit)
        self.needs = Needs(self._limit, resources.WORKER_MEMORY)

    def attempt(self, slot: WorkerSlot) -> Survey:
        outcome = slot.run(self._task, lambda stage: None)
        if isinstance(outcome, TimedOut):
            return self._found._replace(seconds=self._found.seconds | {"compile": self._limit}, is_cut_short=True)
        if isinstance(outcome, Offer) and outcome.program:
            return self._found._replace(seconds=self._found.seconds | {"compile": outcome.program.header["seconds"]})
        return self._found
