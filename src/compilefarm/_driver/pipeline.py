"""A job's course through the steps. Its route is read off from where they ran.

key → look up ─ hit ──────────────────────────────→ load
         └ miss → in a worker: trace → compile → publish ↗
                     └ Fallback → here: trace → on a thread: compile
"""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import is_out_of_memory, summary
from .._executors.threads import compilers, loaders
from .._jax.executable import Executable
from .._jax.program import Lowering
from .._keys import dependencies
from .._keys.parts import differences
from .._keys.snapshot import Observer
from .._reasons import Code, Fallback, Reason
from .._shipping.unpickling import NeedsAClass
from .._steps.compile import compile
from .._steps.load import load
from .._steps.publish import publish_refusal
from .._steps.trace import gives, trace_afresh
from .._steps.values import Artifact, Found, Keyed, Request, Result, Route, Stopwatch
from .driver import Course, Elsewhere, Here

if TYPE_CHECKING:
    from .batch import Batch
    from .dispatch import Trip
    from .job import Job
    from .orders import Order

_Part = Generator[Here | Elsewhere, Any, Any]


class Plan(NamedTuple):
    """What the first two steps found. With neither a hit nor an order for a worker, the job is traced here."""

    request: Request
    watch: Stopwatch
    keyed: Keyed | None = None
    found: Found | None = None
    order: "Order | None" = None
    reason: Reason | None = None


def course(batch: "Batch", job: "Job", plan: Plan) -> Course:
    request, watch, keyed, found, order, reason = plan
    result = Result(request.label, reason=reason, function_key=keyed.key if keyed else "")
    lowering = trip = None
    try:
        if request.policy.retrace == "verify" and request.signature:
            with contextlib.suppress(Fallback):
                lowering = trace_afresh(request, watch)
        if reason and reason.code is Code.NOT_CACHED:
            _permit(batch, result)()
        if order:
            trip = yield from batch.in_worker(job, plan)
            watch.spans += trip.spans
            found, result = trip.found, trip.result._replace(function_key=result.function_key)
        if found and keyed:
            try:
                result = yield from _serve(batch, plan, found, result, lowering)
            except Fallback as fallback:
                found, result = None, result._replace(reason=fallback.reason)
        if not found and not result.error:
            result = result._replace(route="local")
            if batch.purpose.urgency:
                return result._replace(error=Fallback(*result.reason) if result.reason else None)
            if batch.purpose.background and (order or plan.found) and not lowering:
                yield Here(functools.partial(_require_unchanged, batch, plan, result, trip))
            result = yield from _build_here(batch, plan, result, lowering, bool(trip and trip.compiled))
    except Exception as error:
        result = result._replace(error=error)
    return result._replace(spans=tuple(watch.spans))


def route(traced_in: str | None, compiled: bool) -> Route:
    """Where the trace that was used ran, and whether XLA compiled anything for the job."""
    if traced_in is None:
        return "cached"
    return "retraced" if not compiled else "worker" if traced_in == "worker" else "local"


def _serve(batch: "Batch", plan: Plan, found: Found, result: Result, lowering: Lowering | None) -> _Part:
    artifact, program = found.artifact, found.artifact.program
    saved = program.header["seconds"] + found.evidence.seconds * (result.route is None)
    result = result._replace(size=len(program.packed), seconds_saved=saved * (result.route != "worker"))
    if batch.purpose.loads:
        work = functools.partial(_load, batch, plan, found, lowering)
        try:
            executable = yield Elsewhere(loaders.submit(work, False), "load", result.reason)
        except NeedsAClass:
            executable = yield Here(functools.partial(work, True))
        result = result._replace(executable=executable, artifact=artifact._replace(convention=b""))
    return result._replace(route=result.route or route(None, compiled=False))


def _load(batch: "Batch", plan: Plan, found: Found, lowering: Lowering | None, may_make_classes: bool) -> Executable:
    request, keyed = plan.request, plan.keyed
    assert keyed and request.signature
    try:
        with plan.watch.phase("load"):
            executable = load(found.artifact, request.signature, keyed.objects, may_make_classes)
    except NeedsAClass:
        raise
    except Exception as error:
        reason = Reason(Code.DOES_NOT_LOAD, summary(error))
        if not is_out_of_memory(error):
            publish_refusal(keyed.key, request.label, reason, found.evidence, batch.store(request))
        raise Fallback(*reason) from error
    if lowering:
        with request.context.applied():
            if not gives(lowering, found.artifact.program_key, executable.convention):
                raise RuntimeError(
                    f"{request.label}: tracing it here gives another program than the one its executable came from, "
                    'so it reads something that the key cannot see. Use retrace="always", or change salt when that '
                    "input changes."
                )
    return executable


def _build_here(batch: "Batch", plan: Plan, result: Result, lowering: Lowering | None, was_compiled: bool) -> _Part:
    request = plan.request
    try:
        if request.jit_only:
            raise Fallback(*request.jit_only)
        lowering = lowering or (yield Here(functools.partial(trace_afresh, request, plan.watch)))
    except Fallback as fallback:
        result = result._replace(reason=fallback.reason)
        return result._replace(compiled_by_jit=(yield Here(functools.partial(_leave_to_jit, batch, plan, result))))
    if request.policy.timeout is not None:
        batch.warn(
            f"{request.label}: its timeout cannot be enforced, since it compiles in this process: {result.reason}."
        )
    future = compilers.submit(_compile, batch, plan, result, lowering)
    executable, artifact, was_cached = yield Elsewhere(future, "compile here", result.reason)
    reused = artifact is not None and was_cached and not was_compiled
    if reused:
        plan.watch.rename_last("load")
    return result._replace(
        route=route("caller", compiled=not reused),
        executable=executable,
        artifact=artifact if executable else None,
        size=len(artifact.program.packed) if artifact else 0,
        seconds_saved=artifact.program.header["seconds"] if reused else 0,
    )


def _compile(
    batch: "Batch", plan: Plan, result: Result, lowering: Lowering
) -> tuple[Executable | None, Artifact | None, bool]:
    request, store = plan.request, batch.store(plan.request)
    assert request.signature
    with plan.watch.phase("compile"), request.context.applied():
        loaded, convention, artifact, was_cached = compile(lowering, store, request.label, _permit(batch, result))
        executable = Executable(loaded, convention, request.signature.tree) if batch.purpose.loads else None
    store.trim(batch.purpose.writes_per_trim)
    return executable, artifact, was_cached


def _permit(batch: "Batch", result: Result) -> Callable[[], None]:
    def permit() -> None:
        if batch.purpose.forbid:
            raise batch.purpose.forbid(result.prose)

    return permit


def _leave_to_jit(batch: "Batch", plan: Plan, result: Result) -> Any:
    """Compile through JAX's public interface alone, which leaves jit's own caches warm."""
    _permit(batch, result)()
    if (example := plan.request.example) is not None:
        with plan.watch.phase("trace"):
            traced = plan.request.jitted.trace(*example.args, **example.kwargs)
        # This puts placeholders in pytrees that may not take them. A true error shows again at the first call.
        with plan.watch.phase("compile"), contextlib.suppress(Exception):
            return traced.lower().compile()


def _require_unchanged(batch: "Batch", plan: Plan, result: Result, trip: "Trip | None") -> None:
    """A job that comes back late can be traced here only if all is still as it was when it was requested."""
    request, keyed = plan.request, plan.keyed
    assert keyed and request.signature and result.reason
    try:
        with request.context.applied():
            now = Observer(request.context, batch.absent).snapshot(request.jitted, request.signature)
        change = now.digest != keyed.snapshot.digest and differences(keyed.snapshot.parts, now.parts)
    except Fallback as fallback:
        change = str(fallback)
    if not change and trip and (moved := dependencies.Checker().broken(trip.dependencies, [])):
        change = f"{moved} changed"
    if not change and result.reason.code is Code.RANDOM_STATE and dependencies.random_states() != batch.random_states:
        change = "random numbers have been drawn"
    if change:
        raise (trip and trip.raised) or RuntimeError(
            f"{request.label}: it has to be traced in this process ({result.reason}), but since it was requested "
            f"{change}. Request it again, or with wait=True."
        )
