"""A say in the calls that reach Python from any jit's C++ dispatcher: the user's, libraries' and JAX's own."""

import contextlib
import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .._unmocked import time
from . import calling, objects, private
from .executable import Executable

__tracebackhide__ = True  # For pytest.


class Watcher(contextlib.AbstractContextManager[None]):
    """Is entered around a call that JAX serves."""

    could_be_interpreted = False  # It gets an executable only because it is hot, or its arguments are late.

    def wants_an_executable(self) -> bool:
        """Whether the call, which has just been traced, is better compiled than interpreted."""
        return False

    def will_compile(self) -> None:
        """The call has been lowered, and is about to get an executable."""

    def supplied(self, program: Any, artifact: Any, loaded: Any, asked: float) -> None:
        """The program cache has given the call an executable, which it asked for at this time."""

    def saw(self, unloaded: Any, out_tree: Any, constants: list[Any]) -> None:
        """The call has run this executable."""


class Interceptor(Protocol):
    def choose(
        self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Executable, list[Any]] | Watcher | None:
        """An executable with the call's arrays. Otherwise JAX serves the call."""

    def lowered(self, jitted: Any, seconds: float) -> None:
        """Its `lower` method has been called."""

    def forget(self, function: Any) -> None:
        """A jit of this function has had its cache cleared."""


_interceptor: Interceptor | None = None
_thread = threading.local()


def intercept(interceptor: Interceptor | None) -> None:
    global _interceptor
    _install()
    _interceptor = interceptor


@functools.cache
def _install() -> None:
    private.hide_from_tracebacks(__file__)
    private.hide_from_locations(__file__)
    private.replace("make_jit", lambda fun, jit_info: adopt(private.make_jit(fun, jit_info)))
    private.replace("fastpath_data", _fastpath_data)
    kind = type(objects.default_jit())
    for jitted in [found for found in gc.get_objects() if type(found) is kind]:
        if hasattr(jitted, "_jit_info"):
            adopt(jitted)


def adopt(jitted: Any, interceptor: Interceptor | None = None) -> Any:
    """A jit holds its miss function inside a wrapper that filters tracebacks. Ours goes between the two."""
    for wrapper in gc.get_referents(jitted):
        if type(wrapper) is types.FunctionType and wrapper.__name__ == "cache_miss" and wrapper is not jitted._fun:
            cell = (wrapper.__closure__ or ())[wrapper.__code__.co_freevars.index("fun")]
            cell.cell_contents = functools.partial(_miss, interceptor, weakref.ref(jitted), cell.cell_contents)
    for name, ours in ("clear_cache", _clear_cache), ("lower", _lower):  # JAX sets them again for each new jit.
        if (stock := getattr(type(jitted), name)) is not ours:
            _stock[name] = stock
            setattr(type(jitted), name, ours)
    return jitted


_stock: dict[str, Callable[..., Any]] = {}


def _lower(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
    started = time.perf_counter()
    lowered = _stock["lower"](jitted, *args, **kwargs)
    if _interceptor:
        _interceptor.lowered(jitted, time.perf_counter() - started)
    return lowered


def _clear_cache(jitted: Any) -> None:
    _stock["clear_cache"](jitted)
    if _interceptor:
        _interceptor.forget(jitted._fun)


def _miss(own: Interceptor | None, jitted: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    interceptor = own or _interceptor
    chosen = interceptor.choose(jitted(), args, kwargs) if interceptor else None
    if chosen is None:
        return stock(*args, **kwargs)
    if isinstance(chosen, tuple):
        return calling.answer(*chosen)
    outer, _thread.watcher = watcher(), chosen
    try:
        with chosen:
            return stock(*args, **kwargs)
    finally:
        _thread.watcher = outer


def watcher() -> Watcher | None:
    """That of this thread's innermost call."""
    return getattr(_thread, "watcher", None)


def _fastpath_data(executable: Any, *args: Any) -> Any:
    if executable is not None and (watching := watcher()):
        given = dict(zip(private.parameters("fastpath_data")[1:], args, strict=False))
        watching.saw(executable._unloaded_executable, given["out_tree"], given["const_args"])
    return private.fastpath_data(executable, *args)


def options_of(jitted: Any) -> tuple[Any, ...]:
    """Equal for two jits of one function if JAX would share their traces and executables."""
    return tuple(jitted._jit_info[2:])


def is_an_operation(jitted: Any) -> bool:
    """Whether this is one of the jits behind JAX's eager operations."""
    function = jitted._fun
    if type(function) is not types.FunctionType or not str(function.__globals__.get("__name__")).startswith(
        "jax._src."
    ):
        return False
    return not function.__closure__ or hasattr(function, "_apply_primitive")


def primitives_parameters(jitted: Any) -> list[Any]:
    """If it is the jit behind one eager primitive."""
    cells = jitted._fun.__closure__ if getattr(jitted._fun, "_apply_primitive", False) else ()
    return [value for cell in cells if type(found := cell.cell_contents) is dict for value in found.values()]


def wraps_a_trace(jitted: Any) -> bool:
    """Whether this is an eager `scan`, `cond` or the like, whose body JAX has traced already."""
    held = primitives_parameters(jitted)
    return any("Jaxpr" in type(value[0] if type(value) is tuple and value else value).__name__ for value in held)
