"""Calls at jit's own speed: JAX's C++ dispatcher, with our function to answer its misses."""

from collections.abc import Callable
from typing import Any

from . import private
from .executable import Executable

__tracebackhide__ = True  # For pytest.

# Gives the executable for a call and the call's arrays, or None to leave the call to `jax.jit`.
Chooser = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Executable, list[Any]] | None]


def dispatcher(jitted: Any, choose: Chooser) -> Callable[..., Any]:
    """A callable that asks `choose` only when JAX has not seen the signature and context before."""
    if private.missing():
        plain: Callable[..., Any] = jitted
        return plain
    fast = private.has_fast_calls()

    def miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        chosen = choose(args, kwargs)
        if chosen is None:
            # The last value asks the dispatcher to forget this call, or it would never be fast again.
            return jitted(*args, **kwargs), None, True
        executable, arrays = chosen
        results = executable.run(arrays)
        fastpath = executable.fastpath(arrays, results) if fast else None
        return executable.wiring.out_tree.unflatten(results), fastpath, False

    if not fast:
        return lambda *args, **kwargs: miss(*args, **kwargs)[0]
    info = jitted._jit_info
    call: Any = private.cpp_dispatcher(
        getattr(jitted, "__name__", "function"),
        jitted._fun,
        miss,
        info.static_argnums,
        info.static_argnames,
        private.CppCacheKeys(),
        private.dispatch_registry,
        private.shard_arg,
    )
    call._fun = jitted._fun  # debug_nans reruns it to find the operation at fault.
    fast_call: Callable[..., Any] = call
    return fast_call
