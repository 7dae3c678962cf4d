"""Every private JAX name that we use, under the capability that is lost without it. Names resolve on first use.

A function is listed with its parameters, since JAX changes those without renaming it. `?` marks one that only some
versions have.
"""

import functools
import importlib
import inspect
import re
import sys
from typing import Any

NAMES = {
    # A call's signature, exactly as jit sees it.
    "signature": {
        "tracing_registry": "jax._src.tree_util:tracing_registry",
        "is_default_layout": "jax._src.interpreters.pxla:is_default_layout(curr_layout sharding aval)",
        "types_of_values": "jax._src.core:pytype_aval_mappings",
        "trace_state_clean": "jax._src.core:trace_state_clean()",
    },
    # The parts of the caller's context that jax.config does not list, and a way to set them for one thread.
    "context": {
        "options": "jax._src.config:config._value_holders",
        "Config": "jax._src.config:config_ext.Config",
        "register_cache": "jax._src.util:register_cache(cache for_what)",  # Its public name takes 40 ms to import.
        "caches": "jax._src.util:_caches",
        "trace_context": "jax._src.config:trace_context",
        "trace_context_names": "jax._src.config:config_ext.trace_context_names",
    },
    # Where `with mesh:`, which JAX has deprecated, keeps its mesh.
    "legacy_mesh": {"thread_resources": "jax._src.mesh:thread_resources"},
    # Deciding where an executable comes from, and keying it as JAX's own cache does.
    "program_cache": {
        "compile_or_get_cached": "jax._src.compiler:compile_or_get_cached"
        "(backend computation devices? compile_options host_callbacks executable_devices)",
        "backend_compile": "jax._src.compiler:backend_compile_and_load"
        "(backend module executable_devices options host_callbacks)",
        "hash_options": "jax._src.cache_key:_hash_serialized_compile_options"
        "(hash_obj compile_options_obj strip_device_assignment)",
        "CompileOptions": "jaxlib._jax:CompileOptions",
    },
    # Compiling a lowering again. Importing the public name defines options, after which JAX drops all its traces.
    "lower": {"forget_compiles": "jax._src.interpreters.pxla:clear_in_memory_compilation_cache()"},
    # The stock deserializer takes no callbacks and initialises no native library.
    "load": {
        "Unloaded": "jax._src.interpreters.pxla:UnloadedMeshExecutable",
        "DeviceAssignment": "jaxlib._jax:DeviceAssignment",
        "DeviceList": "jaxlib._jax:DeviceList",
        "initialize_lapack": "jaxlib.cpu._lapack:initialize",
        "initialize_hybrid_kernels": "jax._src.lib:gpu_solver.initialize_hybrid_kernels",
    },
    # JAX's C++ dispatcher, with our function to answer its misses.
    "fast_call": {
        "cpp_dispatcher": "jaxlib._jax:pjit",
        "fastpath_data": "jax._src.pjit:_get_fastpath_data"
        "(executable out_tree args_flat out_flat effects consts_for_constvars? pgle_profiler const_args)",
        "CppCacheKeys": "jax._src.interpreters.pxla:JitGlobalCppCacheKeys",
        "dispatch_registry": "jax._src.tree_util:dispatch_registry",
        "shard_arg": "jax._src.interpreters.pxla:cc_shard_arg(x sharding layout)",
    },
    # A class can be registered only once, so a library's hooks must not register a half-made copy.
    "user_pytrees": {"registries": "jax._src.tree_util:_all_registries"},
    # Making a jit object from its parts: its pickle loses them.
    "jit_hook": {"make_jit": "jax._src.pjit:_cpp_pjit(fun jit_info)"},
    # Answering the misses of every jit, without our frames showing in its errors or its programs.
    "interception": {
        "hide_from_tracebacks": "jax._src.traceback_util:register_exclusion(path)",
        "hide_from_locations": "jax._src.source_info_util:register_exclusion(path)",
    },
    # Answering a traced call with no executable, with results that are as an executable's would be.
    "interpreter": {
        "execute": "jax._src.pjit:_pjit_call_impl_python(args jaxpr in_shardings out_shardings in_layouts out_layouts "
        "donated_invars ctx_mesh name keep_unused inline compiler_options_kvs)",
        "resolve_and_lower": "jax._src.pjit:_resolve_and_lower",
        "describe_argument": "jax._src.pjit:convert_to_metaty(arg)",
        "LoweringParameters": "jax._src.interpreters.mlir:LoweringParameters",
        "lowerings": "jax._src.interpreters.mlir:_lowerings",
        "platform_lowerings": "jax._src.interpreters.mlir:_platform_specific_lowerings",
        "remove_dead_code": "jax._src.interpreters.partial_eval:dce_jaxpr",
        "default_device": "jax._src.interpreters.pxla:get_default_device()",
        "put": "jaxlib._jax:batched_device_put",
        "KeyArray": "jax._src.random.prng:PRNGKeyArray",
        "profiling": "jax._src.profiler:_profile_state",
    },
    # Whether a backend has started, after which a fork would deadlock.
    "fork": {"backends": "jax._src.xla_bridge:_backends"},
}


def _parts(name: str) -> tuple[str, str, str | None]:
    address = next(table[name] for table in NAMES.values() if name in table)
    module, path, parameters = re.findall(r"(.*):([\w.]*)(\(.*\))?", address)[0]
    return module, path, parameters[1:-1] if parameters else None


def __getattr__(name: str) -> Any:
    if not any(name in table for table in NAMES.values()):
        raise AttributeError(name)
    module, path, _ = _parts(name)
    value = globals()[name] = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    return value


def fault(name: str) -> str | None:
    """How this JAX differs from what the table says of a name, if it does."""
    module, path, listed = _parts(name)
    try:
        value = getattr(sys.modules[__name__], name)
        found = {} if listed is None else inspect.signature(value).parameters
    except (ImportError, AttributeError, TypeError, ValueError):
        return f"it has no {module}.{path}"
    known = (listed or "").split()
    gone = [word for word in known if not word.endswith("?") and word not in found]
    new = [word for word, p in found.items() if p.default is p.empty and not {word, f"{word}?"} & {*known}]
    return f"{module}.{path} takes ({', '.join(found)})" if gone or new else None


@functools.cache
def parameters(name: str) -> tuple[str, ...]:
    return tuple(inspect.signature(getattr(sys.modules[__name__], name)).parameters)


def replace(name: str, replacement: Any) -> None:
    """Have JAX itself use this in place of a name. The name here goes on meaning the original."""
    module, path, _ = _parts(name)
    getattr(sys.modules[__name__], name)
    setattr(sys.modules[module], path, replacement)


def backend_started() -> bool | None:
    """Whether a backend runs here, or None if this JAX does not say. Takes no lock, so a fresh fork may ask."""
    module, path, _ = _parts("backends")
    backends = getattr(sys.modules.get(module), path, None)
    return None if backends is None else bool(backends)
