"""Calls at jit's own speed: JAX's C++ dispatcher, with our function to answer its misses."""

import functools
from collections.abc import Callable
from typing import Any

from .._errors import ignoring_errors
from . import capabilities, private
from .executable import Executable

__tracebackhide__ = True  # For pytest.


class JitsMiss(functools.partial[Any]):
    """Answers as a jit's own miss function does, so that the dispatcher learns that jit's executable."""


# The executable for a call with the call's arrays, or else what to leave the call to.
Choice = tuple[Executable, list[Any]] | Callable[..., Any]
Chooser = Callable[[tuple[Any, ...], dict[str, Any]], Choice]


def dispatcher(jitted: Any, choose: Chooser) -> Callable[..., Any]:
    """A callable that asks `choose` only when JAX has not seen the signature and context before."""
    if not capabilities.why_not("fast_call"):
        # The probe, which may not have run yet, will fail too and say why.
        with ignoring_errors("making a C++ dispatcher"):
            return cpp_dispatcher(jitted, choose)
    return lambda *args, **kwargs: _miss(choose, *args, **kwargs)[0]


def clear_with_jax(cache: Any) -> None:
    """Have `jax.clear_caches()` call its `cache_clear`. JAX holds it weakly."""
    if not private.fault("register_cache"):
        private.register_cache(cache, "compilefarm")


def cpp_dispatcher(jitted: Any, choose: Chooser) -> Callable[..., Any]:
    info = jitted._jit_info
    call: Any = private.cpp_dispatcher(
        getattr(jitted, "__name__", "function"),
        jitted._fun,
        functools.partial(_miss, choose),
        info.static_argnums,
        info.static_argnames,
        private.CppCacheKeys(),
        private.dispatch_registry,
        private.shard_arg,
    )
    call._fun = jitted._fun  # debug_nans reruns it to find the operation at fault.
    fast_call: Callable[..., Any] = call
    return fast_call


def _miss(choose: Chooser, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
    chosen = choose(args, kwargs)
    if type(chosen) is JitsMiss:
        return chosen(*args, **kwargs)  # type: ignore[no-any-return]
    if not isinstance(chosen, tuple):
        # The last value asks the dispatcher to forget this call, or it would never be fast again.
        return chosen(*args, **kwargs), None, True
    return answer(*chosen)


def answer(executable: Executable, arrays: list[Any]) -> tuple[Any, Any, bool]:
    """Run a call, and return what the dispatcher expects of its miss function."""
    results = executable.run(arrays)
    fastpath = None if capabilities.why_not("fast_call") else executable.fastpath(arrays, results)
    return executable.convention.out_tree.unflatten(results), fastpath, False
