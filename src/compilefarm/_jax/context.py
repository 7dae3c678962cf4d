"""JAX's ambient state: what a trace depends on besides the function and its signature."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from . import private

CallContext = frozenset[tuple[str, Any]]

# What these read starts a backend or labels a message, and is no input to a trace.
HOUSEKEEPING_MODULES = ("jax._src.xla_bridge", "jax._src.traceback_util", "jax._src.source_info_util")

# JAX's own cache stays off in workers: an executable that came from it does not serialize again.
_OWN_CACHE = re.compile("compilation_cache|persistent_cache")
# These options are read once, when a backend starts. What they decide is part of the target.
_STARTUP = re.compile(
    "^jax_platform|visible_devices|num_cpu_devices|xla_backend|backend_target|pjrt_client|^jax_cpu_|mock_|_mtls_|cross_host"
)
# These change what JAX says or refuses, never what it computes.
_INERT = re.compile(
    "_log_|logging|dump|traceback|explain_cache|pprint|_guard|captured_constants|source_file|source_url|verbose"
)
# JAX's own trace context leaves these out.
_ALSO_AT_CALL_TIME = ("jax_default_prng_impl", "jax_optimization_level", "jax_memory_fitting_level")
_EPOCH = "jax_pgle_profiling_runs"
_epochs = itertools.count(1 << 20)


@functools.cache
def _scopes() -> dict[str, Any]:
    """The thread-local settings that jax.config leaves out: meshes, XLA metadata and the like."""
    listed = set(map(id, private.options.values()))
    found = [value for module in (private.config, private.mesh, private.layout) for value in vars(module).values()]
    return {s.name: s for s in found if isinstance(s, private.config_ext.Config) and id(s) not in listed}


@functools.cache
def _travels(option: str) -> bool:
    return not _OWN_CACHE.search(option)


@functools.cache
def affects_results(option: str) -> bool:
    return not (option == _EPOCH or _STARTUP.search(option) or _INERT.search(option) or _OWN_CACHE.search(option))


def startup_options() -> dict[str, Any]:
    return {name: holder.value for name, holder in private.options.items() if _STARTUP.search(name)}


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
        known = {*private.options, *_scopes(), "axis_env_state"}
        everything = zip(private.trace_context_names(), private.config.trace_context(), strict=True)
        return Context(
            options={name: holder.value for name, holder in private.options.items() if _travels(name)},
            scopes={name: scope.value for name, scope in _scopes().items()},
            legacy_mesh=private.thread_resources.env.physical_mesh,
            foreign=tuple(value for name, value in everything if name not in known and _is_set(value)),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give this thread the same view. Options that have no thread-local form are left alone."""
        settings = private.options | _scopes()
        wanted = [(settings.get(name), value) for name, value in (self.options | self.scopes).items()]
        undo = [(s, s.swap_local(v)) for s, v in wanted if s is not None and s.value != v and hasattr(s, "swap_local")]
        resources = private.thread_resources
        resources.stack.append(resources.env.with_mesh(self.legacy_mesh))
        resources.env = resources.stack[-1]
        try:
            yield
        finally:
            resources.stack.pop()
            resources.env = resources.stack[-1]
            for setting, previous in undo:
                setting.set_local(previous)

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
            if holder is not None and holder.value != value and not _STARTUP.search(name):
                jax.config.update(name, value)


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def call_context() -> CallContext:
    """The settings that pick an executable at call time, by name. Those that are off are left out."""
    everything = [*zip(private.trace_context_names(), private.config.trace_context(), strict=True)]
    everything += [(name, private.options[name].value) for name in _ALSO_AT_CALL_TIME]
    everything.append(("the mesh", private.concrete_mesh()))
    return frozenset(pair for pair in everything if _is_set(pair[1]) and pair[0] != "axis_env_state")


def why_only_jit() -> str | None:
    """Why nothing but `jax.jit` itself can serve a call right now, if that is so."""
    if name := private.missing():
        return f"jax {jax.__version__} lacks {name}"
    if not private.trace_state_clean():
        return "it was requested inside a JAX transformation"
    for option in "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse", "jax_enable_pgle":
        if private.options[option].value:
            return f"{option} is on"
    return None


def new_epoch() -> int:
    return next(_epochs)


def tracing_in(epoch: int) -> contextlib.AbstractContextManager[None]:
    """A context in which JAX reuses no trace from another epoch.

    The epoch rides on an option that is in every trace cache's key and means nothing while PGLE is off.
    `jax.make_user_context` would do as well, but creating one makes all of the user's jits compile again.
    """
    manager: contextlib.AbstractContextManager[None] = private.trace_epoch(epoch)
    return manager
