"""One call of `compile_all`, from its arguments to its functions."""

import numbers
from collections.abc import Mapping
from typing import Any

from .. import _process
from .._cache.store import Store
from .._coordinator import progress as progress_bar
from .._coordinator.batch import Batch
from .._coordinator.coordinator import Coordinator
from .._errors import CompileError
from . import spec
from .function import Function, Origin, check_choice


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
    origin = Origin(cache or False, retrace, salt, _checked_timeout(timeout), coordinator)
    requests, shape = spec.read(functions, specs)
    store = Store(cache)
    jits: dict[int, Any] = {}
    made = [
        Function._for(request.function, request.key, _name(functions, request), origin, jits) for request in requests
    ]
    jobs = [job for function, request in zip(made, requests, strict=True) for job in function._expect(request.specs)]
    batch = Batch(jobs, store, coordinator, origin.options(background=not wait))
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


def _name(functions: Any, request: spec.Request) -> str:
    if isinstance(functions, Mapping) or callable(functions):
        return str(request.key)
    return f"{spec.name_of(request.function)} (function {request.key})"


def _checked_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout: {timeout!r} is not a number. Give seconds, or None for no limit.")
    if not float(timeout) > 0:
        raise ValueError(f"timeout: {timeout!r} is not positive. Give seconds, or None for no limit.")
    return float(timeout)
