"""Tracing and lowering, and compiling with a say in where the executable comes from."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._digest import Hasher, digest
from .._errors import Detour
from . import private
from .executable import Wiring, deserialize, essence
from .signature import Signature


@dataclass(frozen=True)
class Program:
    """What JAX is about to hand to XLA."""

    backend: Any
    module: Any
    options: Any
    callbacks: Sequence[Any]
    devices: Any

    def parts(self) -> dict[str, str]:
        """What decides the executable, the target aside. Names, source locations and device numbers do not."""
        with self.module.context:
            bare = self.module.operation.clone(ip=False).operation
            bare.attributes["sym_name"] = private.ir.StringAttr.get("program")
            private.PassManager.parse("builtin.module(strip-debuginfo)").run(bare)
            bytecode = io.BytesIO()
            bare.write_bytecode(file=bytecode)
        return {
            "module": digest(bytecode.getbuffer()),
            "options": digest_options(self.options),
            "devices": ", ".join([self.backend.platform, *(device.device_kind for device in self.devices)]),
        }

    def custom_calls(self) -> list[str]:
        targets = set()

        def visit(operation: Any) -> Any:
            if operation.name == "stablehlo.custom_call":
                targets.add(operation.attributes["call_target_name"].value)
            return private.ir.WalkResult.ADVANCE

        self.module.operation.walk(visit)
        return sorted(targets)

    def compile(self) -> Any:
        return private.backend_compile(self.backend, self.module, self.devices, self.options, self.callbacks)

    def serialize(self, loaded: Any) -> bytes:
        data: bytes = self.backend.serialize_executable(loaded)
        return data

    def load(self, data: bytes) -> Any:
        return deserialize(data, self.devices, self.options, self.callbacks)


def digest_options(options: Any) -> str:
    hasher = Hasher()
    private.hash_options(hasher, options, strip_device_assignment=True)
    return hasher.hexdigest()


Provider = Callable[[Program], Any]
_thread = threading.local()


def _intercept(backend: Any, module: Any, grid: Any, options: Any, callbacks: Any, devices: Any, *rest: Any) -> Any:
    provider = getattr(_thread, "provider", None)
    if provider is None:
        return _stock_compile(backend, module, grid, options, callbacks, devices, *rest)
    return provider(Program(backend, module, options, callbacks, devices))


_stock_compile: Any = None
_installing = threading.Lock()


@contextlib.contextmanager
def _providing(provider: Provider) -> Iterator[None]:
    global _stock_compile
    with _installing:
        if _stock_compile is None:
            _stock_compile = private.compiler.compile_or_get_cached
            private.compiler.compile_or_get_cached = _intercept
    _thread.provider = provider
    try:
        yield
    finally:
        _thread.provider = None


class _Seen(Exception):
    """Carries a program out of a compile that was only started to see it."""


def trace(jitted: Any, signature: Signature) -> Any:
    args, kwargs = signature.abstract_arguments(jitted)
    traced = jitted.trace(*args, **kwargs)
    if traced._consts or any(aval.is_high for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
        raise Detour("it closes over a tracer, or takes or returns a value that is not an array")
    return traced


class Lowered:
    """A job after lowering. Unlike `jax.stages.Lowered`, it never puts placeholders in the user's pytrees."""

    def __init__(self, traced: Any) -> None:
        low = traced.lojax
        try:
            self._computation = private.resolve_and_lower(
                low._meta_tys_flat,
                **low._params,
                lowering_platforms=None,
                lowering_parameters=private.LoweringParameters(),
                pgle_profiler=None,
            )
        except private.DeviceMismatch:
            traced.lower()  # This raises the error that users know.
            raise
        self._out_tree = low.out_tree
        self._arguments = list(zip(low.jaxpr.in_avals, low._params["donated_invars"], strict=True))
        # JAX hoists large constants as views of the user's arrays, which the user is free to change afterwards.
        self.constants = [c if isinstance(c, jax.Array) else np.array(c) for c in self._computation.const_args]

    def compile(self, provider: Provider) -> tuple[Any, Wiring]:
        """Have the provider supply the XLA executable, and JAX work out the rest."""
        seen = []

        def provide(program: Program) -> Any:
            seen.append(program)
            return provider(program)

        with _providing(provide):
            # Passing options, even none, keeps JAX from answering with what it compiled for this lowering before.
            unloaded = self._computation.compile({})._unloaded_executable
            if not seen:
                private.forget_compilations()
                unloaded = self._computation.compile({})._unloaded_executable
        wiring = Wiring.of(unloaded, seen[0].options, self._arguments, self._out_tree, self.constants)
        return unloaded.xla_executable, wiring

    def essence(self) -> Any:
        return essence(self._computation.compile_args["kept_var_idx"], self.constants)

    def program(self) -> Program:
        """The program, without compiling it."""

        def stop(program: Program) -> None:
            raise _Seen(program)

        try:
            self.compile(stop)
        except _Seen as seen:
            program: Program = seen.args[0]
        return program
