"""A job's course through the steps. Its route is read off from where they ran. See internals/architecture.md."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import ignoring_errors
from .._executors.pool import PoolClosed
from .._executors.threads import compilers, loaders
from .._fingerprint import packages
from .._fingerprint.parts import differences
from .._fingerprint.snapshot import Observer
from .._guards import copies, outside
from .._guards.check import Checker
from .._guards.guard import Evidence
from .._guards.writes import Write
from .._jax.executable import Executable
from .._jax.program import Lowering
from .._reasons import Code, Fallback, Reason
from .._shipping.unpickling import NeedsAClass
from .._steps.accept import accept
from .._steps.certify import CompiledHere, certified
from .._steps.compile import compile
from .._steps.load import Loaded, load
from .._steps.trace import gives
from .._steps.values import Artifact, Certificate, Found, Keyed, Request, Result, Route, Stopwatch
from .._storage import programs
from . import effects, history
from .driver import Course, Elsewhere, Here

if TYPE_CHECKING:
    from .batch import Batch
    from .job import Job
    from .orders import Order

_Part = Generator[Here | Elsewhere, Any, Any]


class Plan(NamedTuple):
    """What the first two steps found. With neither a hit nor an order for a worker, the job is traced here."""

    request: Request
    watch: Stopwatch
    changes: int  # How often the batch had changed the caller's objects by then.
    keyed: Keyed | None = None
    found: Found | None = None
    order: "Order | None" = None
    reason: Reason | None = None
    fetch: "Future[bool] | None" = None  # Of its entries, from the remote.


class Progress(NamedTuple):
    """How far a job has come."""

    result: Result
    found: Found | None = None
    is_traced: bool = False  # By a worker, for this request.
    is_compiled: bool = False  # Likewise, whether or not the executable can be used.
    is_from_a_new_worker: bool = False
    raised: BaseException | None = None  # In the worker, where the fault may have been the copy's.
    # If the job is handed back, what that rests on. None if that is not known, and so it is not to be remembered.
    evidence: Evidence | None = Evidence()
    survey: Any = None
    certificate: Certificate | None = None


class _Stale(Exception):
    """An earlier job has written to something that this one reads."""


def route(traced_in: str | None, is_compiled: bool) -> Route:
    """From where the trace that was used ran, and whether XLA compiled anything for the job."""
    if traced_in is None:
        return "cached"
    return "retraced" if not is_compiled else "worker" if traced_in == "worker" else "local"


def course(batch: "Batch", job: "Job", plan: Plan) -> Course:
    request, lowering = plan.request, None
    progress = Progress(Result(request.label, reason=plan.reason), plan.found)
    try:
        if request.policy.retrace == "verify" and request.signature:
            if plan.keyed and batch.has_overtaken(plan, plan.found):
                plan = batch.plan_again(job, plan)
                progress = Progress(Result(request.label, reason=plan.reason), plan.found)
            with contextlib.suppress(Fallback):
                lowering, _ = batch.trace_here(plan, plan.reason)
        plan, progress = yield from _serve(batch, job, plan, progress, lowering)
        if not progress.found and not progress.result.error:
            _permit(batch, progress.result, only_if=Code.NOT_CACHED)
            progress = progress._replace(result=progress.result._replace(route="local"))
            progress = progress._replace(result=(yield from _build_here(batch, plan, progress, lowering)))
        result: Result = progress.result
    except Exception as error:
        result = progress.result._replace(error=error)
    return result._replace(function_key=plan.keyed.key if plan.keyed else "", spans=tuple(plan.watch.spans))


def _serve(batch: "Batch", job: "Job", plan: Plan, progress: Progress, lowering: Lowering | None) -> _Part:
    """From the cache or a worker. With nothing found and no error, the job is handed back to be traced here."""
    is_first_try = True
    while plan.found or (plan.order and not plan.order.only_lowers):
        if plan.order:
            progress = yield from batch.in_worker(job, plan, progress, may_block=is_first_try)
            if (reason := progress.result.reason) and reason.code is Code.EXCLUSIVE_DEVICE:
                plan = plan._replace(order=plan.order.without_devices())
        if not (found := progress.found):
            break
        is_first_try = False
        try:
            result = yield from _use(batch, plan, progress, found, lowering)
        except _Stale:
            plan = yield Here(functools.partial(batch.plan_again, job, plan))
            reason = progress.result.reason if plan.found else plan.reason
            progress = progress._replace(found=plan.found, result=progress.result._replace(reason=reason))
            continue
        except Fallback as fallback:
            if plan.order and (subject := _read_by_an_earlier_job(fallback, plan, progress)):
                task = dataclasses.replace(plan.order.task, avoided=plan.order.task.avoided | {subject})
                plan = plan._replace(order=plan.order._replace(task=task))
                continue
            result = progress.result._replace(reason=fallback.reason)
            return plan, progress._replace(
                found=None, result=result, evidence=effects.refused(found.evidence, fallback)
            )
        except Exception as error:
            result = progress.result._replace(error=error)
        traced_in = "worker" if progress.is_traced else None
        return plan, progress._replace(result=result._replace(route=route(traced_in, progress.is_compiled)))
    return plan, progress


def _read_by_an_earlier_job(fallback: Fallback, plan: Plan, progress: Progress) -> str | None:
    """A worker's evidence includes the state that its earlier jobs read, which this one may have nothing to do with."""
    assert plan.keyed and plan.order
    if not isinstance(fallback, effects.Differs) or fallback.reason.code is not Code.STATE_DIFFERS:
        return None
    guard, reached = fallback.guard, packages.with_requirements(plan.keyed.snapshot.fingerprint.modules)
    is_its_own = progress.is_from_a_new_worker or guard.subject in plan.order.task.avoided
    return None if is_its_own or guard.module.partition(".")[0] in reached else guard.subject


def _use(batch: "Batch", plan: Plan, progress: Progress, found: Found, lowering: Lowering | None) -> _Part:
    (artifact, evidence), purpose = found, batch.purpose
    saved = artifact.program.header["seconds"] * (not progress.is_compiled) + evidence.seconds * (
        not progress.is_traced
    )
    result = progress.result._replace(size=len(artifact.program.packed), seconds_saved=saved)
    has_effects, loaded = bool(evidence.written or evidence.warnings), None
    if purpose.loads:
        # In the background nobody may be waiting, so the check is made against the state as it was frozen.
        work = functools.partial(_load, batch, plan, found, lowering, purpose.background and bool(plan.order))
        stage = "write" if evidence.written or artifact.imports else "load"  # An import can change its own key.
        try:
            loaded = yield Elsewhere(loaders.submit(work, False), stage, result.reason)
        except NeedsAClass:
            loaded = yield Here(functools.partial(work, True))
        result = result._replace(executable=loaded.executable, artifact=loaded.artifact)
    if not purpose.urgency and (has_effects or (not purpose.background and (plan.order or batch.may_change_objects))):
        yield Here(functools.partial(_settle, batch, plan, found, loaded, lowering), bool(evidence.written))
    return result


def _load(
    batch: "Batch", plan: Plan, found: Found, lowering: Lowering | None, checks: bool, makes_classes: bool
) -> Loaded:
    request, keyed = plan.request, plan.keyed
    assert keyed and request.signature
    if plan.order:
        effects.require_alike(found.evidence, keyed.snapshot.fingerprint, batch.checker, None, effects.BEFORE_LOADING)
    if checks:
        effects.require_alike(found.evidence, keyed.snapshot.fingerprint, batch.checker, batch.page_reader(request))
    with plan.watch.phase("load"):
        loaded = load(found.artifact, request.signature, keyed.objects, makes_classes)
    if lowering and (checks or not plan.order):
        _verify(request, lowering, found, loaded)
    return loaded


def _verify(request: Request, lowering: Lowering, found: Found, loaded: Loaded) -> None:
    with request.context.applied():
        if not gives(lowering, found.artifact.program_key, loaded.executable.convention):
            raise RuntimeError(
                f"{request.label}: tracing it here gives another program than the one its executable came from, so it "
                'reads something that the key cannot see. Use retrace="always", or change salt when that input changes.'
            )


def _settle(batch: "Batch", plan: Plan, found: Found, loaded: Loaded | None, lowering: Lowering | None) -> None:
    """The last of a job's work, on the caller's thread and after the jobs before it."""
    assert plan.keyed
    fingerprint = plan.keyed.snapshot.fingerprint
    if batch.is_traced_by_jax(plan.request):
        return
    if not lowering and batch.has_overtaken(plan, found):
        raise _Stale
    if plan.order and not batch.purpose.background:
        effects.require_alike(found.evidence, fingerprint, batch.checker, batch.page_reader(plan.request))
        if lowering and loaded:
            _verify(plan.request, lowering, found, loaded)
    if not lowering:  # A trace that was made here, to verify the job, has had its effects already.
        made = loaded.writes if loaded else []
        effects.import_again(found.evidence, made, fingerprint, batch.page_reader(plan.request))
        effects.warn_again(found.evidence, fingerprint.objects)
        batch.replay(made)


def _build_here(batch: "Batch", plan: Plan, progress: Progress, lowering: Lowering | None) -> _Part:
    request, result = plan.request, progress.result
    if batch.purpose.urgency:
        assert result.reason
        raise Fallback(*result.reason)
    if batch.purpose.background and (plan.order or plan.found) and not lowering:
        yield Here(functools.partial(_require_unchanged, batch, plan, progress))
    lowered = None
    if plan.order and plan.order.only_lowers:
        lowered = yield Here(functools.partial(batch.dispatch, None, plan, progress))
    try:
        if request.jit_only:
            raise Fallback(*request.jit_only)
        trace_here = functools.partial(batch.trace_here, plan, result.reason)
        lowering, made = (lowering, []) if lowering else (yield Here(trace_here))
    except Fallback as fallback:
        progress = progress._replace(result=(result := result._replace(reason=fallback.reason)))
        return result._replace(compiled_by_jit=(yield Here(functools.partial(_leave_to_jit, batch, plan, progress))))
    if request.policy.timeout is not None:
        batch.warn(
            f"{request.label}: its timeout cannot be enforced, since it compiles in this process: {result.reason}."
        )
    future = compilers.submit(_compile, batch, plan, progress, lowering, made)
    executable, here, artifact, was_cached = yield Elsewhere(future, "compile here", result.reason)
    if lowered and here:
        with contextlib.suppress(PoolClosed):
            answer = yield Elsewhere(lowered, "certify", result.reason)
            doubt = yield Here(functools.partial(certify, batch, plan, answer, here), may_write=False)
            result = result._replace(reason=doubt or result.reason)
    is_reused = artifact is not None and was_cached and not progress.is_compiled
    if is_reused:
        plan.watch.rename_last("load")
    return result._replace(
        route=route("caller", not is_reused),
        executable=executable,
        artifact=artifact if executable else None,
        size=len(artifact.program.packed) if artifact else 0,
        seconds_saved=artifact.program.header["seconds"] if is_reused else 0,
    )


def _compile(
    batch: "Batch", plan: Plan, progress: Progress, lowering: Lowering, made: list[Write]
) -> tuple[Executable | None, CompiledHere | None, Artifact | None, bool]:
    request, store = plan.request, batch.store(plan.request)
    assert request.signature
    permit = functools.partial(_permit, batch, progress.result)
    with plan.watch.phase("compile"), request.context.applied():
        loaded, convention, artifact, was_cached = compile(lowering, store, request.label, permit)
        executable = Executable(loaded, convention, request.signature.tree) if batch.purpose.loads else None
    if artifact and not was_cached:
        store.share(programs.KIND, artifact.program_key)
    remember(batch, plan, progress)
    store.trim(batch.purpose.writes_per_trim)
    here = None
    with contextlib.suppress(Fallback):  # A worker cannot describe what this trace gave either.
        if artifact and plan.keyed and plan.order and plan.order.only_lowers:
            outline = copies.outline(convention, made, plan.keyed.objects)
            here = CompiledHere(artifact, lowering.module_digest(), convention.compiled_half(), outline)
    return executable, here, artifact and artifact.to_keep(), was_cached


def certify(batch: "Batch", plan: Plan, answer: Progress, here: CompiledHere) -> Reason | None:
    """Store what was compiled here under its function key, if a worker's trace agrees. Otherwise say why not."""
    assert plan.keyed and plan.order
    request, keyed, certificate = plan.request, plan.keyed, answer.certificate
    if certificate is None:
        if answer.result.error:
            answer = Progress(answer.result._replace(reason=Reason(Code.WORKER_DIED)))
        remember(batch, plan, answer)
        return answer.result.reason
    evidence, artifact = certificate.evidence, None
    try:
        artifact = certified(certificate, here)
        if not batch.purpose.is_for_plain_jit:  # That program has run on since, so its next run does the checking.
            effects.require_alike(evidence, keyed.snapshot.fingerprint, Checker(), batch.page_reader(request))
    except Fallback as fallback:
        evidence = effects.refused(evidence, fallback)
    accept(evidence, keyed.key, request.label, batch.store(request), artifact, batch.pages)
    if plan.order.parts:
        seconds = here.artifact.program.header["seconds"] + evidence.seconds
        build = history.Build(plan.order.parts, seconds, 0)
        history.remember(batch.store(request), plan.order.history_index, request.label, build)
    return evidence.refusal


def remember(batch: "Batch", plan: Plan, progress: Progress) -> None:
    """Why a job went local. Only once it has succeeded here, since a function that simply raises is soon mended."""
    if plan.keyed and progress.result.reason and progress.evidence is not None:
        evidence = progress.evidence.refused(progress.result.reason)
        accept(evidence, plan.keyed.key, plan.request.label, batch.store(plan.request))


def _permit(batch: "Batch", result: Result, only_if: Code | None = None) -> None:
    if batch.purpose.forbid and (only_if is None or (result.reason and result.reason.code is only_if)):
        raise batch.purpose.forbid(result.prose)


def _leave_to_jit(batch: "Batch", plan: Plan, progress: Progress) -> Any:
    """Compile through JAX's public interface alone, which leaves jit's own caches warm."""
    _permit(batch, progress.result)
    remember(batch, plan, progress)
    if (example := plan.request.example) is not None:
        with plan.watch.phase("trace"):
            traced = plan.request.jitted.trace(*example.args, **example.kwargs)
        # This puts placeholders in pytrees that may not take them. A true error shows again at the first call.
        with plan.watch.phase("compile"), ignoring_errors("compiling ahead of jit"):
            return traced.lower().compile()


def _require_unchanged(batch: "Batch", plan: Plan, progress: Progress) -> None:
    """A job that comes back late can be traced here only if all is still as it was when it was requested."""
    request, keyed, reason = plan.request, plan.keyed, progress.result.reason
    assert keyed and request.signature and reason
    if batch.is_traced_by_jax(request):
        return
    try:
        with request.context.applied():
            now = Observer(request.context, batch.absent).snapshot(request.jitted, request.signature)
        change = now.digest != keyed.snapshot.digest and differences(keyed.snapshot.parts, now.parts)
    except Fallback as fallback:
        change = str(fallback)
    if not change and (moved := Checker().check(progress.evidence or Evidence(), keyed.snapshot.fingerprint)):
        change = f"{moved} changed"
    if not change and reason.code is Code.RANDOM_STATE and outside.random_states() != batch.random_states:
        change = "random numbers have been drawn"
    if change:
        raise progress.raised or RuntimeError(
            f"{request.label}: it has to be traced in this process ({reason}), but since it was requested "
            f"{change}. Request it again, or with wait=True."
        )
