"""One call of `compile_all`, from its arguments to its functions."""

from collections.abc import Mapping
from typing import Any

import jax

from .. import _process
from .._cache.store import Store
from .._coordinator import progress as progress_bar
from .._coordinator.batch import Batch, collector_paused
from .._coordinator.coordinator import Coordinator
from .._errors import CompileError
from .._jax import objects
from . import filters, spec, surprises
from .function import Function
from .origin import Origin, check_choice


def compile_all(
    functions: Any,
    specs: Any,
    coordinator: Coordinator,
    cache: str | None,
    wait: bool = True,
    timeout: float | None = None,
    progress: bool | None = None,
    errors: str = "raise",
    retrace: str = "auto",
    salt: str | None = None,
) -> Any:
    _process.refuse_if_forked("compile_all")
    check_choice("errors", errors, ("raise", "defer"))
    origin = Origin(cache or False, retrace, salt, timeout, coordinator.workers, coordinator)
    requests, shape = spec.read(functions, specs)
    store = Store(cache)
    with collector_paused():
        # Requests for one function share a jit object, and with it one trip to each worker.
        jits = {id(request.function): request.function for request in requests}
        jits = {identity: jit_of(function) for identity, function in jits.items()}
        made = [
            Function._of(jits[id(r.function)], r.key, _name(functions, r), origin, is_precompiled=True)
            for r in requests
        ]
        jobs = [
            job for function, request in zip(made, requests, strict=True) for job in function._expect(request.specs)
        ]
    forbid = surprises.prohibition(lambda job: job.reason)
    batch = Batch(jobs, store, coordinator, origin.options(background=not wait, forbid=forbid))
    for function in made:
        function._await_from(batch)
    shown = progress if progress is not None else wait and progress_bar.is_watched()
    bar = progress_bar.Progress(jobs, at_once=progress is not None) if shown and jobs else None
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


def jit_of(function: Any) -> Any:
    plain = function._plain if isinstance(function, Function) else function
    return plain if objects.is_jit(filters.jit_inside(plain)) else jax.jit(plain)


def _name(functions: Any, request: spec.Request) -> str:
    if isinstance(functions, Mapping) or callable(functions):
        return str(request.key)
    return f"{spec.name_of(request.function)} (function {request.key})"
