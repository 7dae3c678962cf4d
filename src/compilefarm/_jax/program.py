"""Tracing and lowering a job."""

from typing import Any

import jax
import numpy as np

from .._reasons import Code, Fallback
from . import private
from .compiling import Program, Provider, digest_module, program_of, providing
from .executable import FROM_THE_TRACE, CallingConvention
from .signature import Signature


def trace(jitted: Any, signature: Signature) -> Any:
    args, kwargs = signature.abstract_arguments(jitted)
    traced = jitted.trace(*args, **kwargs)
    if traced._consts or any(aval.is_high for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
        raise Fallback(Code.JIT_ONLY, "it closes over a tracer, or takes or returns a value that is not an array")
    return traced


class Lowering:
    """A job after lowering. Unlike `jax.stages.Lowered`, it never puts placeholders in the user's pytrees."""

    def __init__(self, traced: Any, platform: str | None = None) -> None:
        """`platform` is one to lower for whose devices this process does not have."""
        traced._in_tree = jax.tree.structure(([0] * traced.in_tree.num_leaves, {}))
        lowered = traced.lower(lowering_platforms=platform and (platform,))
        self._computation, self._out_tree = lowered._lowering, lowered.out_tree
        self._arguments = [(argument._aval, argument.donated) for argument in lowered.args_info[0]]
        # JAX hoists large constants as views of the user's arrays, which the user is free to change afterwards.
        self.constants = [c if isinstance(c, jax.Array) else np.array(c) for c in self._computation.const_args]

    def compile(self, provider: Provider) -> tuple[Any, CallingConvention]:
        """Have the provider supply the XLA executable, and JAX work out the rest."""
        seen = []

        def provide(program: Program) -> Any:
            seen.append(program)
            return provider(program)

        with providing(provide):
            # Passing options, even none, keeps JAX from answering with what it compiled for this lowering before.
            unloaded = self._computation.compile({})._unloaded_executable
            if not seen:
                private.forget_compiles()
                unloaded = self._computation.compile({})._unloaded_executable
        convention = CallingConvention.of(unloaded, seen[0].options, self._arguments, self._out_tree, self.constants)
        return unloaded.xla_executable, convention

    def module_digest(self) -> str:
        return digest_module(self._computation.stablehlo())

    def traced_half(self) -> CallingConvention:
        """The part of the calling convention that may hold the user's objects, and needs no executable."""
        fields = {name: self._computation.compile_args[name] for name in (*FROM_THE_TRACE, "kept_var_idx")}
        return CallingConvention(fields, (), b"", self._arguments, self._out_tree, self.constants)

    def program(self) -> Program:
        """The program, without compiling it."""
        return program_of(self.compile)
