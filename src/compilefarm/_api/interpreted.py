"""The calls of a `Function` under `interpret="all"` that have no executable yet."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

from .._driver.batch import Batch
from .._driver.interpreting import Interpreter
from .._driver.job import Job
from .._fingerprint.snapshot import Observer
from .._guards.check import Checker
from .._jax import executing
from .._jax.calling import JitsMiss
from .._reasons import Fallback
from .._steps.key import key
from .._steps.look_up import look_up
from .._steps.values import Found, Request
from .._storage.store import CacheOption, Store, resolve_folder
from .enable import Hook, hook


@functools.cache
def _server(folder: str | None) -> tuple[Store, Interpreter]:
    own = Hook(store := Store(folder), hook.tally)
    atexit.register(own.finish)
    return store, Interpreter(store, "all", own, None, own.provide)


def is_cached(request: Request) -> bool:
    store = _server(resolve_folder(request.policy.cache))[0]
    try:
        return isinstance(look_up(key(request, Observer(request.context)), store, Checker()), Found)
    except Fallback:
        return False


def as_plain_jit(jitted: Any, cache: CacheOption) -> JitsMiss:
    """JAX traces the call, and its program is interpreted until it is hot and compiled."""
    return JitsMiss(executing.miss, jitted, _server(resolve_folder(cache))[1])


def meanwhile(job: Job, batch: Batch, args: Any, kwargs: Any, arrays: list[Any]) -> Callable[..., Any] | None:
    """What gives the results of a call whose job is with a worker, or None if the call has to wait for that."""
    if not batch.may_trace_beside_its_worker(job):
        return None
    call, tree = executing.Call.of(job.request.jitted, args, kwargs, arrays)
    answer = _server(resolve_folder(job.request.policy.cache))[1].until(lambda: not job.is_with_a_worker, call)
    return answer and (lambda *_, **__: tree.unflatten(answer[0]))
