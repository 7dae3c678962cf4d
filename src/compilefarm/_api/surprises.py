"""Calls that a function was not built for: saying how they differ, and `no_compile`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._errors import CompileError
from .._jax import capabilities, compiling
from .._jax.signature import Signature

_forbidden = contextvars.ContextVar("no_compile", default=False)


@contextlib.contextmanager
def no_compile() -> Iterator[None]:
    """In this context, a `Function` that would have to compile raises `CompileError`. Loading is allowed."""
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def prohibition(why: Callable[[str], str] = str) -> Callable[[str], Exception] | None:
    """Under `no_compile`, what gives the error for a job that would have to compile."""
    if not _forbidden.get():
        return None
    return lambda reason: RuntimeError(f"no_compile() forbids compiling it: {why(reason)}. Add this call to its specs.")


def guarded(name: Any, jitted: Callable[..., Any]) -> Callable[..., Any]:
    """For a call under `grad` or `vmap`. JAX compiles that itself, unless an outer jit is tracing it."""
    if not _forbidden.get() or capabilities.why_not("program_cache"):
        return jitted

    def refuse(program: Any) -> None:
        remedy = "Put the transformation inside, as in jit(grad(f))"
        raise CompileError({name: RuntimeError(f"no_compile() forbids compiling it under a transformation. {remedy}.")})

    def call(*args: Any, **kwargs: Any) -> Any:
        with compiling.providing(refuse):
            return jitted(*args, **kwargs)

    return call


def difference(jitted: Any, signature: Signature, call_context: Any, known: Iterable[tuple[Signature, Any]]) -> str:
    """How a call differs from the most similar of those that are known."""
    words = signature.describe(jitted)
    candidates = [
        _arguments(words, other.describe(jitted), signature.unequal_arguments(other, jitted))
        + _contexts(dict(call_context), dict(other_context))
        for other, other_context in known
    ]
    found = min(candidates, key=len, default=[f"argument `{name}` is {text}" for name, text in words.items()])
    return "; ".join(found[:4]) + (f"; and {len(found) - 4} more" if len(found) > 4 else "") or "it has no arguments"


def _arguments(new: dict[str, str], old: dict[str, str], unequal: list[str]) -> list[str]:
    found = [
        f"argument `{name}` is {new.get(name, 'missing')}, and was {old.get(name, 'not given')}"
        for name in new | old
        if new.get(name) != old.get(name)
    ]
    return found or [f"argument `{name}` has other static data, or is passed another way" for name in unequal]


def _contexts(new: dict[str, Any], old: dict[str, Any]) -> list[str]:
    changed = sorted(name for name in new | old if new.get(name) != old.get(name))
    return [f"{name} is {new.get(name, 'off')}, and was {old.get(name, 'off')}" for name in changed]
