"""One call of `compile_all`, from its arguments to its functions."""

from collections.abc import Mapping
from typing import Any

import jax

from .. import _process
from .._driver import progress as progress_bar
from .._driver.batch import Batch, Purpose
from .._errors import CompileError
from .._executors.pool import WorkerPool
from .._fingerprint import wrappers
from .._jax import objects
from .._signals import letting_signals_through
from .._steps.values import Policy, check_choice
from . import spec, surprises
from .function import Function, settled_context


@letting_signals_through
def compile_all(
    functions: Any,
    specs: Any,
    pool: WorkerPool,
    cache: str | None,
    wait: bool = True,
    timeout: float | None = None,
    progress: bool | None = None,
    errors: str = "raise",
    retrace: str = "auto",
    salt: str | None = None,
    interpret: str | None = None,
) -> Any:
    _process.refuse_if_forked("compile_all")
    check_choice("errors", errors, ("raise", "defer"))
    policy = Policy(cache or False, retrace, salt, timeout, pool.workers, interpret)
    requests, shape = spec.read(functions, specs)
    context = settled_context(policy)
    with _process.collector_paused():
        # Requests for one function share a jit object, and with it one trip to each worker.
        jits = {id(request.function): request.function for request in requests}
        jits = {identity: jit_of(function) for identity, function in jits.items()}
        made = [
            Function._of(
                jits[id(r.function)],
                r.key,
                _name(functions, r),
                policy_of(r.function, policy),
                is_precompiled=True,
                pool=pool,
            )
            for r in requests
        ]
        jobs = [
            job
            for function, request in zip(made, requests, strict=True)
            for job in function._expect(request.specs, context)
        ]
    batch = Batch(jobs, pool, Purpose(background=not wait, forbid=surprises.prohibition()))
    for function in made:
        function._await_from(batch)
    shown = progress if progress is not None else wait and progress_bar.is_watched()
    bar = None
    if shown and jobs:
        bar = progress_bar.Bar(lambda: [(j.stage, j.result) for j in jobs], len(jobs), at_once=progress is not None)
    try:
        batch.start()
        if not wait:
            return shape(made)
        batch.wait(jobs)
    except BaseException:
        batch.cancel()
        wait = True
        raise
    finally:
        if bar and wait:
            bar.close()
    failures = {key: error for function in made for key, error in function._failures().items()}
    if failures and errors == "raise":
        raise CompileError(failures)
    return shape(made)


def policy_of(function: Any, asked: Policy) -> Policy:
    """A `Function` keeps its own `salt` and `retrace`."""
    return asked.covering(function._policy) if isinstance(function, Function) else asked


def jit_of(function: Any) -> Any:
    original = function._original if isinstance(function, Function) else function
    return original if objects.is_jit(wrappers.jit_inside(original)) else jax.jit(original)


def _name(functions: Any, request: spec.Wanted) -> str:
    if isinstance(functions, Mapping) or callable(functions):
        return str(request.key)
    return f"{spec.name_of(request.function)} (function {request.key})"
