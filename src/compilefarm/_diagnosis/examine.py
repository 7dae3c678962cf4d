"""Finds the route that each job would take, and takes a census of its trace. Nothing is lowered, compiled or stored."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._driver import effects
from .._driver.batch import Batch, Purpose
from .._driver.driver import Course, Here
from .._driver.job import Job
from .._driver.pipeline import Plan, Progress
from .._executors.pool import WorkerPool
from .._fingerprint import packages
from .._guards.guard import Evidence
from .._jax import census, context
from .._jax.census import Census
from .._reasons import Fallback
from .._steps.trace import trace_request
from .._steps.values import Request, Result


class Finding(NamedTuple):
    request: Request
    result: Result  # Its route is `cached`, `worker` for any miss, or `local`.
    census: Census | None


def examine(jobs: Sequence[Job], pool: WorkerPool) -> list[Finding]:
    counted: dict[Job, Census] = {}

    def course(batch: Batch, job: Job, plan: Plan) -> Course:
        route: Any = "cached" if plan.found else "worker" if plan.order else "local"
        result = Result(plan.request.label, route, None if plan.found else plan.reason)
        try:
            if plan.order:
                progress = yield from batch.in_worker(job, plan, Progress(result))
                if progress.found:
                    counted[job] = progress.census
                    judged: Result = yield Here(functools.partial(_judge, batch, plan, progress.found.evidence, result))
                    return judged
                if progress.result.error:
                    return progress.result
                result = progress.result._replace(route="local")
            counted[job] = yield Here(functools.partial(_count_here, plan))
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


def _count_here(plan: Plan) -> Census:
    request, traced = plan.request, None
    with contextlib.suppress(Fallback):
        traced = request.signature and trace_request(request, context.new_epoch(), plan.watch, lower=False)
    traced = traced or request.jitted.trace(*request.example.args, **request.example.kwargs)
    return census.take(traced, packages.is_users_file)
