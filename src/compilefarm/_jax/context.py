"""JAX's ambient state: what a trace depends on besides the function and its signature."""

import contextlib
import functools
import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._reasons import Code, Reason
from .._unmocked import os
from . import capabilities, private

CallContext = frozenset[tuple[str, Any]]

SERVING = ("signature", "context", "load")  # The capabilities that it takes to serve a call.

# What these read starts a backend or labels a message, and is no input to a trace.
HOUSEKEEPING_MODULES = ("jax._src.xla_bridge", "jax._src.traceback_util", "jax._src.source_info_util")


# An option that is in none of these three lists is in the key, so one that a new JAX adds can only cause a miss.
# JAX's own cache stays off in workers: an executable that came from it does not serialize again.
_OWN_CACHE = frozenset(
    [
        "jax_compilation_cache_check_contents",
        "jax_compilation_cache_dir",
        "jax_compilation_cache_expect_pgle",
        "jax_compilation_cache_include_metadata_in_key",
        "jax_compilation_cache_max_size",
        "jax_enable_compilation_cache",
        "jax_persistent_cache_enable_xla_caches",
        "jax_persistent_cache_min_compile_time_secs",
        "jax_persistent_cache_min_entry_size_bytes",
        "jax_raise_persistent_cache_errors",
        "jax_test_with_persistent_compilation_cache",
    ]
)
# These options are read once, when a backend starts. What they decide is part of the target.
_STARTUP = frozenset(
    [
        "jax_backend_target",
        "jax_cpu_collectives_implementation",
        "jax_cpu_enable_async_dispatch",
        "jax_cpu_get_global_topology_timeout_minutes",
        "jax_cpu_get_local_topology_timeout_minutes",
        "jax_cross_host_transfer_socket_address",
        "jax_cross_host_transfer_timeout_seconds",
        "jax_cross_host_transfer_transfer_size",
        "jax_cross_host_transport_addresses",
        "jax_cuda_visible_devices",
        "jax_force_dcn_cross_host_transfers",
        "jax_mock_gpu_topology",
        "jax_mtls_ca_file",
        "jax_mtls_cert_file",
        "jax_mtls_key_file",
        "jax_mtls_peer_uri_prefix",
        "jax_num_cpu_devices",
        "jax_oneapi_visible_devices",
        "jax_pjrt_client_create_options",
        "jax_platform_name",
        "jax_platforms",
        "jax_rocm_visible_devices",
        "jax_xla_backend",
        "mock_num_gpu_processes",
    ]
)
# These change what JAX says, never what it computes.
_INERT = frozenset(
    [
        "jax_array_garbage_collection_guard",
        "jax_compiler_detailed_logging_min_ops",
        "jax_debug_log_modules",
        "jax_dump_ir_modes",
        "jax_dump_ir_to",
        "jax_explain_cache_misses",
        "jax_hlo_source_file_canonicalization_regex",
        "jax_include_debug_info_in_dumps",
        "jax_include_full_tracebacks_in_locations",
        "jax_log_checkpoint_residuals",
        "jax_log_compiles",
        "jax_logging_level",
        "jax_pallas_verbose_errors",
        "jax_pprint_use_color",
        "jax_send_traceback_to_runtime",
        "jax_source_url_schema",
        "jax_thread_guard",
        "jax_traceback_filtering",
        "jax_traceback_in_locations_limit",
        "jax_tracer_error_num_traceback_frames",
    ]
)
_WATCHING = frozenset(
    ["jax_dump_ir_to", "jax_explain_cache_misses", "jax_log_checkpoint_residuals", "jax_log_compiles", "jax_no_tracing"]
)
_ONLY_JIT = (
    "jax_disable_jit",
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_debug_key_reuse",
    "jax_enable_pgle",
    "jax_compilation_cache_expect_pgle",
)
_TRANSFERS = ("host_to_device", "device_to_host", "device_to_device")
# JAX's own trace context leaves these out.
_ALSO_AT_CALL_TIME = ("jax_default_prng_impl", "jax_optimization_level", "jax_memory_fitting_level")
# A scope that lives elsewhere is still in JAX's trace context, and counts as foreign.
_HOLD_SCOPES = ("jax._src.config", "jax._src.mesh", "jax._src.layout")
_EPOCH = "jax_pgle_profiling_runs"
_epochs = itertools.count(1 << 20)


@functools.cache
def _scopes() -> dict[str, Any]:
    """The thread-local settings that jax.config leaves out: meshes, XLA metadata and the like."""
    listed = set(map(id, private.options.values()))
    modules = [sys.modules[name] for name in _HOLD_SCOPES if name in sys.modules]
    found = [value for module in modules for value in vars(module).values()]
    return {s.name: s for s in found if isinstance(s, private.Config) and id(s) not in listed}


@functools.cache
def affects_results(option: str) -> bool:
    if option in private.trace_context_names():  # JAX knows best, but this one only shortens the paths in messages.
        return option not in (_EPOCH, "jax_hlo_source_file_canonicalization_regex")
    return option not in _STARTUP | _INERT | _OWN_CACHE


def startup_options() -> dict[str, Any]:
    return {name: holder.value for name, holder in private.options.items() if name in _STARTUP}


def prepare_worker(options: dict[str, Any]) -> None:
    """Make the backend that starts next a twin of the parent's."""
    jax.config.update("jax_enable_compilation_cache", False)
    for name, value in options.items():
        if name in private.options and private.options[name].value != value:
            jax.config.update(name, value)


@dataclass(frozen=True)
class Context:
    """One thread's view of JAX's settings."""

    options: dict[str, Any]
    scopes: dict[str, Any]
    legacy_mesh: Any
    # Values of contexts made by `jax.make_user_context`. We can read them, but not set them.
    foreign: tuple[Any, ...]

    @staticmethod
    def current() -> "Context":
        if capabilities.why_not("context"):  # Then every job is left to jit, which needs none.
            return Context({}, {}, None, ())
        global _last
        values = [*map(_value_of, private.options.values()), *map(_value_of, _scopes().values()), _legacy_mesh()]
        values += private.trace_context()
        before, context = _last
        if context is None or len(values) != len(before) or not all(map(operator.is_, values, before)):
            _last = values, (context := Context._read())
        return context

    @staticmethod
    def _read() -> "Context":
        known = {*private.options, *_scopes(), "axis_env_state"}
        everything = zip(private.trace_context_names(), private.trace_context(), strict=True)
        return Context(
            options={name: holder.value for name, holder in private.options.items() if name not in _OWN_CACHE},
            scopes={name: scope.value for name, scope in _scopes().items()},
            legacy_mesh=_legacy_mesh(),
            foreign=tuple(value for name, value in everything if name not in known and _is_set(value)),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give this thread the same view. Options that have no thread-local form are left alone."""
        holders = private.options | _scopes()
        wanted = [(holders.get(name), value) for name, value in (self.options | self.scopes).items()]
        undo = [(s, s.swap_local(v)) for s, v in wanted if s is not None and s.value != v and hasattr(s, "swap_local")]
        try:
            with under_legacy_mesh(self.legacy_mesh):
                yield
        finally:
            for holder, previous in undo:
                holder.set_local(previous)

    def devices(self) -> list[Any]:
        """The devices that the context names."""
        meshes = [
            mesh for mesh in (self.scopes["device_context"], self.legacy_mesh) if mesh is not None and not mesh.empty
        ]
        chosen = self.options["jax_default_device"]
        return [device for mesh in meshes for device in mesh.devices.flat] + [chosen] * isinstance(chosen, jax.Device)

    def install(self) -> None:
        """Set the options for the whole process, as only a worker may."""
        for name, value in self.options.items():
            holder = private.options.get(name)
            if holder is not None and holder.value != value and name not in _STARTUP:
                jax.config.update(name, value)


_last: tuple[list[Any], Context | None] = [], None
_value_of = operator.attrgetter("value")


@functools.cache
def _no_mesh() -> Any:
    return jax.sharding.Mesh(np.empty((), object), ())


def _legacy_mesh() -> Any:
    return _no_mesh() if capabilities.why_not("legacy_mesh") else private.thread_resources.env.physical_mesh


@contextlib.contextmanager
def under_legacy_mesh(mesh: Any) -> Iterator[None]:
    if mesh == _legacy_mesh():
        yield
        return
    resources = private.thread_resources
    resources.stack.append(resources.env.with_mesh(mesh))
    resources.env = resources.stack[-1]
    try:
        yield
    finally:
        resources.stack.pop()
        resources.env = resources.stack[-1]


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def call_context() -> CallContext:
    """The settings that pick an executable at call time, by name. Those that are off are left out."""
    everything = [*zip(private.trace_context_names(), private.trace_context(), strict=True)]
    everything += [(name, private.options[name].value) for name in _ALSO_AT_CALL_TIME if name in private.options]
    everything.append(("the mesh", _scopes()["device_context"].value or _no_mesh()))  # As stored pickles have it.
    return frozenset(pair for pair in everything if _is_set(pair[1]) and pair[0] != "axis_env_state")


def why_only_jit() -> Reason | None:
    """Why nothing but `jax.jit` itself can serve a call right now, if that is so."""
    if lacking := capabilities.lacking(*SERVING):
        return lacking
    if (lacking := capabilities.lacking("legacy_mesh")) and dict(call_context()).get("mesh_context_manager"):
        return lacking
    if not private.trace_state_clean():
        return Reason(Code.JIT_ONLY, "it was requested inside a JAX transformation")
    for option in _ONLY_JIT:
        if option in private.options and private.options[option].value:
            return Reason(Code.JIT_ONLY, f"{option} is on")
    return None


def is_outermost() -> bool:
    """Whether this thread is outside every trace and transformation."""
    return bool(private.trace_state_clean())


def wants_to_see_traces() -> bool:
    """Whether an option is on under which tracing or compiling says, writes or refuses something."""
    guards = (private.options[f"jax_transfer_guard_{way}"].value for way in _TRANSFERS)
    is_on = any(private.options[name].value for name in _WATCHING if name in private.options)
    return (
        is_on
        or any(guard not in (None, "allow") for guard in guards)
        or "--xla_dump_" in os.environ.get("XLA_FLAGS", "")
    )


def new_epoch() -> int:
    return next(_epochs)


def tracing_in(epoch: int) -> contextlib.AbstractContextManager[None]:
    """A context in which JAX reuses no trace from another epoch.

    The epoch rides on an option that is in every trace cache's key and means nothing while PGLE is off.
    `jax.make_user_context` would do as well, but creating one makes all of the user's jits compile again.
    """
    manager: contextlib.AbstractContextManager[None] = private.options[_EPOCH](epoch)
    return manager


def traced_functions() -> set[int]:
    """The ids of the functions of which JAX may hold a trace, in any epoch. Its caches key them by weak references.

    The garbage collector is asked for those, because the caches' own `cache_keys` can crash the process.
    """
    caches = [each() for each in private.caches.keyrefs()]  # Another thread may add one meanwhile.
    return {id(held()) for held in gc.get_referents(*caches) if type(held) is weakref.ref}
