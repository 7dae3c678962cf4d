"""Every private JAX name that we use, each with its reason. Names resolve on first use."""

import functools
import importlib
import re
import sys
import warnings
from typing import Any

OLDEST, NEWEST = (0, 10, 2), (0, 12, 1)

_NEEDED = {
    # Taking a jit object apart and making it again: its pickle loses both halves.
    "make_jit": "jax._src.pjit:_cpp_pjit",
    "PjitFunction": "jaxlib._jax:PjitFunction",
    "fun_sourceinfo": "jax._src.api_util:fun_sourceinfo",
    "fun_signature": "jax._src.api_util:fun_signature",
    # A call's signature, exactly as jit sees it.
    "abstractify": "jax._src.core:shaped_abstractify",
    "ShapedArray": "jax._src.core:ShapedArray",
    "ArrayImpl": "jax._src.array:ArrayImpl",
    "KeyArray": "jax._src.random.prng:PRNGKeyArray",
    "is_default_layout": "jax._src.interpreters.pxla:is_default_layout",
    "trace_state_clean": "jax._src.core:trace_state_clean",
    # Captured arrays must arrive with their weak type, and primitives keep their rules in JAX's tables.
    "convert_element_type": "jax._src.lax.lax:_convert_element_type",
    "Primitive": "jax._src.core:Primitive",
    # Pytree registrations travel with their classes.
    "tree_util": "jax._src.tree_util",
    "registrations": "jax._src.tree_util:_registry",
    "registries": "jax._src.tree_util:_all_registries",
    "tracing_registry": "jax._src.tree_util:tracing_registry",
    # The parts of the caller's context that jax.config does not list.
    "config": "jax._src.config",
    "options": "jax._src.config:config._value_holders",
    "config_ext": "jax._src.config:config_ext",
    "trace_context_names": "jax._src.config:config_ext.trace_context_names",
    "trace_epoch": "jax._src.config:pgle_profiling_runs",
    "mesh": "jax._src.mesh",
    "concrete_mesh": "jax._src.mesh:get_concrete_mesh",
    "thread_resources": "jax._src.mesh:thread_resources",
    "layout": "jax._src.layout",
    # Lowering without rebuilding the arguments, and deciding where the executable comes from.
    "resolve_and_lower": "jax._src.pjit:_resolve_and_lower",
    "LoweringParameters": "jax._src.interpreters.mlir:LoweringParameters",
    "DeviceMismatch": "jax._src.stages:DeviceAssignmentMismatchError",
    "compiler": "jax._src.compiler",
    "compile_or_get_cached": "jax._src.compiler:compile_or_get_cached",
    "CompileOnlyClient": "jaxlib._jax:CompileOnlyPyClient",
    "backend_compile": "jax._src.compiler:backend_compile_and_load",
    "forget_compilations": "jax._src.interpreters.pxla:_cached_compilation.cache_clear",
    # Program keys and the target.
    "ir": "jax._src.lib.mlir:ir",
    "PassManager": "jax._src.lib.mlir:passmanager.PassManager",
    "hash_options": "jax._src.cache_key:_hash_serialized_compile_options",
    "xla": "jax._src.lib:xla_client",
    # Loading: the stock deserializer takes no callbacks and initialises no native library.
    "Unloaded": "jax._src.interpreters.pxla:UnloadedMeshExecutable",
    "ArgInfo": "jax._src.stages:ArgInfo",
    "lapack": "jaxlib.cpu:_lapack",
    "gpu_solver": "jax._src.lib:gpu_solver",
    # Whether forking is still safe.
    "backends": "jax._src.xla_bridge:_backends",
}
# Without these, calls are dispatched in Python: slower, and as right.
_FOR_FAST_CALLS = {
    "cpp_dispatcher": "jaxlib._jax:pjit",
    "fastpath_data": "jax._src.pjit:_get_fastpath_data",
    "CppCacheKeys": "jax._src.interpreters.pxla:JitGlobalCppCacheKeys",
    "dispatch_registry": "jax._src.tree_util:dispatch_registry",
    "shard_arg": "jax._src.interpreters.pxla:cc_shard_arg",
}


def _resolve(address: str) -> Any:
    module, _, path = address.partition(":")
    return functools.reduce(getattr, path.split(".") if path else (), importlib.import_module(module))


def __getattr__(name: str) -> Any:
    address = _NEEDED.get(name) or _FOR_FAST_CALLS.get(name)
    if address is None:
        raise AttributeError(name)
    value = globals()[name] = _resolve(address)
    return value


def _first_missing(table: dict[str, str]) -> str | None:
    for address in table.values():
        try:
            _resolve(address)
        except (ImportError, AttributeError):
            return address.replace(":", ".")
    return None


@functools.cache
def missing() -> str | None:
    """A private name that this JAX lacks, if there is one. The first call warns of an untested version."""
    import jax

    if not OLDEST <= tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) <= NEWEST:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
        warnings.warn(
            f"compilefarm is tested with jax {oldest} to {newest}, not {jax.__version__}. Jobs that need something "
            f"it lacks compile in this process. If that happens, upgrade compilefarm or install jax=={newest}.",
            stacklevel=2,
        )
    return _first_missing(_NEEDED)


def has_fast_calls() -> bool:
    return _first_missing(_FOR_FAST_CALLS) is None


def backend_started() -> bool:
    """Whether a backend runs here. Takes no lock, so a fresh fork may ask."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
