"""The one place where JAX takes a traced call on to its executable, and a say in whether it needs one."""

import collections
import contextlib
import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._unmocked import os
from . import compiling, context, jaxprs, objects, private, rules

__tracebackhide__ = True  # For pytest.
# Under these, JAX checks, reports or refuses something as it lowers a program or runs it.
_NEED_AN_EXECUTABLE = ("jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse", "jax_enable_pgle", "jax_no_execution")
_HOST_VALUES = (np.ndarray, np.generic, bool, int, float, complex)
# JAX asks Python again at the next call for as long as a profiler wants more runs. This poses as one.
_ASK_AGAIN = types.SimpleNamespace(is_enabled=lambda: True, is_fdo_consumed=lambda: False)


class Call:
    """A jit's call, once it has been traced."""

    OVERHEAD = 1e-4  # The seconds that it takes to bring one here and back, which JAX's C++ dispatcher would save.

    def __init__(self, arguments: Sequence[Any], parameters: dict[str, Any]) -> None:
        self.arguments, self._parameters = arguments, parameters
        self.jaxpr, self.name = parameters["jaxpr"], parameters["name"]
        self.donated = [place for place, is_donated in enumerate(parameters["donated_invars"]) if is_donated]

    @staticmethod
    def of(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any], arrays: Sequence[Any]) -> "tuple[Call, Any]":
        """From JAX's own trace, with the tree of its results."""
        traced = jitted.trace(*args, **kwargs)
        return Call([*traced._consts, *arrays], traced._params), traced.out_tree

    def placement(self) -> tuple[Any, bool] | None:
        """The device of its results, and whether they are committed to it. None unless it is plainly on one CPU."""
        given = self._parameters
        places = {*given["in_shardings"], *given["out_shardings"], *given["in_layouts"], *given["out_layouts"]}
        if not all(map(jaxprs.is_unspecified, places)) or not given["ctx_mesh"].empty:
            return None
        if given["compiler_options_kvs"] or is_watched() or not self._can_donate():
            return None
        committed: dict[int, Any] = {}
        for place, value in enumerate(self.arguments):
            if not isinstance(value, _HOST_VALUES):
                if not isinstance(getattr(value, "sharding", None), jax.sharding.Sharding) or value.is_deleted():
                    return None
                device: Any = next(iter(value.sharding.device_set))
                if device.platform != "cpu" or value.sharding != jaxprs.sharding_of(device):
                    return None
                if value.committed:
                    committed[place] = device
        used = self._used() if committed else ()
        devices = {device for place, device in committed.items() if used[place]}
        device = next(iter(devices)) if devices else private.default_device()
        return (device, bool(devices)) if len(devices) < 2 and device.platform == "cpu" else None

    def _used(self) -> Sequence[bool]:
        """JAX ignores where the other arguments are, and does not take them as donations."""
        return [True] * len(self.arguments) if self._parameters["keep_unused"] else jaxprs.used_arguments(self.jaxpr)

    def _can_donate(self) -> bool:
        """Whether JAX would take each donated array for a result, with no warning or error."""
        if not self.donated:
            return True
        passed, used = collections.Counter(map(id, self.arguments)), self._used()
        wanted = collections.Counter((aval.shape, aval.dtype) for aval in self.jaxpr.out_avals)
        wanted.subtract((self.jaxpr.in_avals[place].shape, self.jaxpr.in_avals[place].dtype) for place in self.donated)
        arrays = [self.arguments[place] for place in self.donated if objects.is_array(self.arguments[place])]
        return (
            min(wanted.values()) >= 0
            and all(used[place] for place in self.donated)
            and all(passed[id(a)] == 1 for a in arrays)
        )

    def is_ready(self) -> bool:
        """Whether its arguments have been computed."""
        arrays = (getattr(value, "_base_array", value) for value in self.arguments if objects.is_array(value))
        return all(array.is_ready() for array in arrays)

    def values(self) -> list[Any]:
        """Raises if a cast overflows, since JAX would warn of that."""
        with np.errstate(all="raise"):
            return list(map(jaxprs.to_numpy, self.arguments, self.jaxpr.in_avals))

    def answer(self, values: Sequence[Any], placement: tuple[Any, bool]) -> Any:
        """What JAX expects in return, for these results."""
        results = [jaxprs.from_numpy(*pair, *placement) for pair in zip(values, self.jaxpr.out_avals, strict=True)]
        for place in self.donated:
            if objects.is_array(self.arguments[place]):
                self.arguments[place].delete()
        return results, None, _ASK_AGAIN, []

    def program(self) -> compiling.Program:
        """Lower it, and neither compile nor run it."""
        metadata = list(map(private.describe_argument, self.arguments))
        more = {"lowering_platforms": None, "lowering_parameters": private.LoweringParameters(), "pgle_profiler": None}
        computation = private.resolve_and_lower(metadata, **self._parameters, **more)
        return compiling.program_of(lambda _: computation.compile())


def is_watched() -> bool:
    """Whether something is on that has to see each executable."""
    is_on = any(private.options[name].value for name in _NEED_AN_EXECUTABLE if name in private.options)
    profiling = vars(private.profiling)
    is_profiled = profiling["session" if "session" in profiling else "profile_session"] is not None
    return is_on or is_profiled or context.wants_to_see_traces() or rules.has_compiler_passes()


def has_usual_arithmetic() -> bool:
    """Any of XLA's flags but the number of devices may change what it computes."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return all(flag.startswith("--xla_force_host_platform_device_count") for flag in flags)


# Gives a call's answer, or else the provider of the executable that JAX is to run, or else None.
Handler = Callable[[Call], Any]
_thread = threading.local()
_default: Handler | None = None


def _execute(*arguments: Any, **parameters: Any) -> Any:
    handler, _thread.handler = getattr(_thread, "handler", None), None
    try:
        answer = (chosen := handler or _default) and chosen(Call(arguments, parameters))
        if type(answer) is tuple:
            return answer
        with compiling.providing(answer) if answer else contextlib.nullcontext():
            return private.execute(*arguments, **parameters)
    finally:
        _thread.handler = handler


@functools.cache
def _install() -> None:
    private.hide_from_tracebacks(__file__)
    private.hide_from_locations(__file__)
    private.replace("execute", _execute)


def handle_by_default(handler: Handler | None) -> None:
    global _default
    if handler:
        _install()
    _default = handler


def miss(jitted: Any, handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that has missed a C++ dispatcher, with this handler for it and for those that its trace makes."""
    _install()
    outer, _thread.handler = getattr(_thread, "handler", None), handler
    try:
        return jitted._cache_miss(*args, **kwargs)
    finally:
        _thread.handler = outer
