"""`compilefarm.jit`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax

from .._fingerprint import wrappers
from .._settings import settings
from .._steps.values import Policy
from .._storage.store import CacheOption, resolve_folder
from .farm import Interpret, Retrace
from .function import Function
from .request import policy_of
from .spec import name_of

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NOT_GIVEN: Any = object()


class _Decorator(Protocol):
    def __call__(self, fun: Callable[_P, _R], /) -> Function[_P, _R]: ...


@overload
def jit(
    fun: Callable[_P, _R],
    /,
    *,
    cache: CacheOption = None,
    retrace: Retrace = "auto",
    salt: str | None = None,
    interpret: Interpret | None = None,
    **options: Any,
) -> Function[_P, _R]: ...
@overload
def jit(
    *,
    cache: CacheOption = None,
    retrace: Retrace = "auto",
    salt: str | None = None,
    interpret: Interpret | None = None,
    **options: Any,
) -> _Decorator: ...
def jit(
    fun: Any = _NOT_GIVEN,
    /,
    *,
    cache: CacheOption = None,
    retrace: Retrace = "auto",
    salt: str | None = None,
    interpret: Interpret | None = None,
    **options: Any,
) -> Any:
    """Like `jax.jit`, whose options it takes, but each signature is compiled in a worker and kept in the cache.

    `cache`, `retrace` and `salt` are as in `compile_all`. With `interpret="all"` a signature that is not in the cache
    is interpreted, which rounds differently, and is compiled meanwhile if it turns out to be hot.
    """
    if fun is _NOT_GIVEN:
        return functools.partial(jit, cache=cache, retrace=retrace, salt=salt, interpret=interpret, **options)
    settings()  # A bad variable is reported, and a relative path resolved, now.
    # The default folder is looked up at each compile, since a decorator runs before a program can set it.
    policy = Policy(None if cache is None else resolve_folder(cache) or False, retrace, salt, interpret=interpret)
    policy = policy_of(fun, policy)
    # With no options to add, a library's own jit is kept as it is.
    original = fun._original if isinstance(fun, Function) else fun
    is_a_wrapper = wrappers.jit_inside(original) is not original
    return Function._of(
        original if is_a_wrapper and not options else jax.jit(original, **options),
        name_of(fun),
        name_of(fun),
        policy,
        is_precompiled=False,
    )
