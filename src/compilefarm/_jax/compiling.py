"""The one place where JAX hands a program to XLA, and a say in where the executable comes from."""

import contextlib
import dataclasses
import functools
import io
import marshal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager

from .._digest import Hasher, digest
from .._unmocked import os
from . import cpu, devices, private, rules
from .executable import deserialize, is_bound_to_process

_WITHOUT_ADDRESSES = "jax_remove_custom_partitioning_ptr_from_cache_key"
_FAST_PRESET = "xla_cpu_opt_preset", "CPU_OPT_PRESET_FAST_COMPILE"


@dataclasses.dataclass(frozen=True)
class Program:
    """What JAX is about to hand to XLA."""

    backend: Any
    module: Any
    options: Any
    callbacks: Sequence[Any]
    devices: Any

    @property
    def name(self) -> str:
        return str(self.module.operation.attributes["sym_name"].value).removeprefix("jit_")

    @functools.cached_property
    def module_digest(self) -> str:
        return digest_module(self.module)

    def parts(self, with_names: bool = False) -> dict[str, str]:
        """What decides the executable, the target aside. Names, source locations and device numbers do not."""
        return {
            "module": digest_module(self.module, with_names) if with_names else self.module_digest,
            "options": digest_options(self.options),
            "devices": ", ".join([self.backend.platform, *(device.device_kind for device in self.devices)]),
        }

    def custom_calls(self) -> list[str]:
        targets = set()

        def visit(operation: Any) -> Any:
            if operation.name == "stablehlo.custom_call":
                targets.add(operation.attributes["call_target_name"].value)
            return ir.WalkResult.ADVANCE

        self.module.operation.walk(visit)
        return sorted(targets)

    def compile(self) -> Any:
        if self.backend.platform == "cpu" and cpu.baseline():
            others = private.DeviceList(tuple(cpu.baseline_devices()[device.id] for device in self.devices))
            data = private.backend_compile(others[0].client, self.module, others, self.options, ()).serialize()
            serialize_as(loaded := self.load(data), lambda: data)
            return loaded
        loaded = private.backend_compile(self.backend, self.module, self.devices, self.options, self.callbacks)
        _originals.pop(id(loaded), None)
        return loaded

    def serialize(self, loaded: Any) -> bytes:
        data: bytes = self.backend.serialize_executable(loaded)
        return data

    def load(self, data: bytes) -> Any:
        return deserialize(data, self.devices, self.options, self.callbacks)

    def pack(self) -> bytes:
        """For a process with the same target."""
        bytecode = io.BytesIO()
        self.module.operation.write_bytecode(file=bytecode)
        addresses = list(map(devices.address, self.devices))
        return marshal.dumps((bytecode.getvalue(), self.options.SerializeAsString(), addresses))

    @staticmethod
    def unpack(data: bytes) -> "Program":
        bytecode, options, addresses = marshal.loads(data)
        used = private.DeviceList(tuple(devices.at(*address) for address in addresses))
        module = ir.Module.parse(bytecode, mlir.make_ir_context())
        return Program(used[0].client, module, private.CompileOptions.ParseFromString(options), (), used)

    def with_fast_preset(self) -> "Program":
        """XLA fuses less under it, so a compile that blows up in fusion does not. Older versions refuse it."""
        options = private.CompileOptions.ParseFromString(self.options.SerializeAsString())
        options.env_option_overrides = [*options.env_option_overrides, _FAST_PRESET]
        return dataclasses.replace(self, options=options)

    def is_uncacheable(self) -> bool:
        """No key sees what a compiler pass does. Hosts with GPUs autotune together, so none may drop out and load."""
        is_joint = self.backend.platform == "gpu" or getattr(jax.config, "jax_share_binary_between_hosts", False)
        return (is_joint and jax.process_count() > 1) or rules.has_compiler_passes()

    def needs_jax(self) -> bool:
        """Whether compiling it does more than make an executable for this process, so that no cache may stand in."""
        options = "jax_dump_ir_to", "jax_enable_pgle", "jax_compilation_cache_expect_pgle"
        return (
            any(map(jax.config.values.get, options))
            or "--xla_dump_" in os.environ.get("XLA_FLAGS", "")
            or any(name.startswith("xla_dump_") for name, _ in self.options.env_option_overrides)
            or self.backend.runtime_type == "compile_only_runtime"
            or self.is_uncacheable()
            # JAX's own cache keeps such a program, since the user has said that the addresses in it do not matter.
            or (jax.config.values.get(_WITHOUT_ADDRESSES, False) and is_bound_to_process(self.custom_calls()))
        )


def digest_module(module: Any, with_names: bool = False) -> str:
    bare, bytecode = module.operation, io.BytesIO()
    with module.context:
        if not with_names:
            bare = bare.clone(ip=False).operation
            bare.attributes["sym_name"] = ir.StringAttr.get("program")
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(bare)
        bare.write_bytecode(file=bytecode)
    return digest(bytecode.getbuffer())


def digest_options(options: Any) -> str:
    return _digest_options(options.SerializeAsString())


@functools.lru_cache(maxsize=256)
def _digest_options(serialized: bytes) -> str:
    hasher = Hasher()
    private.hash_options(hasher, private.CompileOptions.ParseFromString(serialized), strip_device_assignment=True)
    return hasher.hexdigest()


def wants_names_in_keys() -> bool:
    return bool(getattr(jax.config, "jax_compilation_cache_include_metadata_in_key", False))


# Gives a program's executable, or None to leave it to JAX.
Provider = Callable[[Program], Any]

_thread = threading.local()
_default: Provider | None = None


def _intercept(*args: Any, **kwargs: Any) -> Any:
    loaded = None
    if provider := getattr(_thread, "provider", None) or _default:
        given = dict(zip(private.parameters("compile_or_get_cached"), args, strict=False)) | kwargs
        names = "backend", "computation", "compile_options", "host_callbacks", "executable_devices"
        loaded = provider(Program(*(given[name] for name in names)))
    return private.compile_or_get_cached(*args, **kwargs) if loaded is None else loaded


@functools.cache
def _install() -> None:
    private.replace("compile_or_get_cached", _intercept)


@contextlib.contextmanager
def providing(provider: Provider) -> Iterator[None]:
    """For this thread's compiles."""
    _install()
    outer, _thread.provider = getattr(_thread, "provider", None), provider
    try:
        yield
    finally:
        _thread.provider = outer


class _Stopped(BaseException):
    """Carries a program out of a compile that was only started to see it."""


def program_of(compile: Callable[[Provider], object]) -> Program:
    """What this would hand to XLA. It is stopped there, by the provider that it is given."""

    def stop(program: Program) -> None:
        raise _Stopped(program)

    try:
        with providing(stop):
            compile(stop)
    except _Stopped as stopped:
        program: Program = stopped.args[0]
        return program
    raise LookupError("JAX already has its executable")


def provide_by_default(provider: Provider) -> None:
    """For every other compile in this process."""
    global _default
    _install()
    _default = provider


# By id, since executables take no weak references. The fingerprint tells when an id has been used again.
_originals: dict[int, tuple[bytes, Callable[[], bytes]]] = {}


def serialize_as(loaded: Any, original: Callable[[], bytes]) -> None:
    """XLA serializes a loaded executable without its machine code, and says nothing. Give the first bytes instead."""
    _patch_serializing()
    _originals[id(loaded)] = loaded.fingerprint, original


@functools.cache
def _patch_serializing() -> None:
    client_class: Any = type(jax.local_devices()[0].client)
    stock = client_class.serialize_executable

    def serialize_executable(client: Any, loaded: Any) -> Any:
        known = _originals.get(id(loaded))
        return known[1]() if known and known[0] == loaded.fingerprint else stock(client, loaded)

    client_class.serialize_executable = serialize_executable
