"""The `local` route: trace in the caller's thread, and compile on others."""

import contextlib
from typing import TYPE_CHECKING, Any

from .._cache.programs import Supplier
from .._errors import Detour, summary
from .._jax import context, program
from .._jax.executable import Executable, Wiring
from .._keys import dependencies, target
from .._keys.fingerprint import fingerprint
from .._keys.graph import Graph
from .._keys.key import Observer
from .._keys.parts import differences
from .job import Job
from .threads import compilers

if TYPE_CHECKING:
    from .batch import Batch


def build(batch: "Batch", job: Job) -> None:
    job.stage = "trace here"
    try:
        try:
            if job.signature is None:
                raise Detour(job.reason)
            job.lowered = job.lowered or _lower(batch, job)
        except Detour as detour:
            job.reason = f"{detour}, so calls go to jax.jit"
            _leave_to_jit(batch, job)
            return batch.finish(job)
    except Exception as error:
        return batch.finish(job, error)
    if batch.options.timeout is not None:
        batch.warn(f"{job.label}: its timeout cannot be enforced, since it compiles in this process: {job.reason}.")
    batch.advance(job, "compile here")
    compilers.run(lambda: _compile(batch, job))


def _lower(batch: "Batch", job: Job) -> program.Lowered:
    assert job.signature
    with batch.context.applied(), context.tracing_in(context.new_epoch()):
        with job.timing("trace"):
            traced = program.trace(job.jitted, job.signature)
        with job.timing("lower"):
            return program.Lowered(traced)


def _leave_to_jit(batch: "Batch", job: Job) -> None:
    """Compile through JAX's public interface alone, which leaves jit's own caches warm."""
    if batch.options.forbid:
        raise batch.options.forbid(job)
    if job.example is not None:
        with job.timing("trace"):
            traced = job.jitted.trace(*job.example.args, **job.example.kwargs)
        # This puts placeholders in pytrees that may not take them. A true error shows again at the first call.
        with job.timing("compile"), contextlib.suppress(Exception):
            job.compiled = traced.lower().compile()


def _compile(batch: "Batch", job: Job) -> None:
    def before_compiling() -> None:
        if batch.options.forbid:
            raise batch.options.forbid(job)

    lowered, signature = job.lowered, job.signature
    if batch.is_cancelled or lowered is None or signature is None:
        return
    supplier = Supplier(batch.store, job.label, before_compiling)
    try:
        with job.timing("compile"), batch.context.applied():
            loaded, wiring = lowered.compile(supplier)
            if batch.options.loads:
                job.executable, job.program = Executable(loaded, wiring, signature.tree), supplier.entry
    except (AttributeError, TypeError) as error:  # XLA's errors are of another type: these mean that JAX has changed.
        job.reason = f"JAX's private interface failed ({summary(error)}), so calls go to jax.jit"
        return batch.finish(job)
    except Exception as error:
        return batch.finish(job, error)
    job.program_key, job.size = supplier.key, len(supplier.entry.packed) if supplier.entry else 0
    if supplier.entry and not supplier.compiled and not job.was_compiled:
        job.saved, job.spans[-1] = supplier.entry.header["seconds"], job.spans[-1]._replace(phase="load")
        job.route, job.seconds["load"] = "retraced", job.seconds.pop("compile")
    batch.finish(job)


def fail_if_changed(batch: "Batch", due: dict[Job, BaseException | None]) -> None:
    """Jobs that come back late can be traced here only if all is still as it was when they were requested."""
    with batch.context.applied():
        observer = Observer(batch.context, batch.absent)
        for job, raised in due.items():
            if job.lowered is None and (change := _change(batch, observer, job)):
                message = (
                    f"{job.label}: it has to be traced in this process ({job.reason}), but since it was requested "
                    f"{change}. Request it again, or with wait=True."
                )
                batch.finish(job, raised or RuntimeError(message))


def _change(batch: "Batch", observer: Observer, job: Job) -> str | None:
    if job.snapshot is None or job.signature is None:
        return None
    try:
        now = observer.snapshot(job.jitted, job.signature)
    except Detour as detour:
        return str(detour)
    if now.digest != job.snapshot.digest:
        return differences(job.snapshot.parts, now.parts)
    if moved := dependencies.Checker().broken(job.dependencies, []):
        return f"{moved} changed"
    if "random`" in job.reason and dependencies.random_states() != batch.random_states:
        return "random numbers have been drawn"
    return None


def trace_for_verifying(batch: "Batch") -> None:
    for job in batch.jobs:
        if job.signature is not None:
            try:
                job.lowered = _lower(batch, job)
            except Detour:
                continue
            except Exception as error:
                batch.finish(job, error)


def is_same_program(lowered: program.Lowered, program_key: str, wiring: Wiring) -> bool:
    same_constants = _essence(lowered.essence()) == _essence(wiring.essence())
    return same_constants and target.program_key(lowered.program().parts()) == program_key


def verify(batch: "Batch", job: Job, program_key: str, wiring: Wiring) -> Exception | None:
    """The error, if the job was also traced here and what was loaded is something else."""
    if job.lowered is None:
        return None
    with batch.context.applied():
        if is_same_program(job.lowered, program_key, wiring):
            return None
    return RuntimeError(
        f"{job.label}: tracing it here gives another program than the one its executable came from, so it reads "
        'something that the key cannot see. Use retrace="always", or change salt when that input changes.'
    )


def _essence(values: Any) -> str:
    return fingerprint(Graph(), {"its constants": values}).digest
