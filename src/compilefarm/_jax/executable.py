"""An executable in two halves: the XLA program, which jobs may share, and one job's calling convention around it."""

import dataclasses
import functools
import importlib
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._digest import digest
from . import private
from .objects import is_keys
from .signature import Signature

_BOUND_TO_A_PROCESS = ("xla_executable", "backend", "device_list")
FROM_THE_TRACE = ("host_callbacks", "keepalive")
_HOLD_ADDRESSES = {"CustomSPMDPartitioning": "custom_partitioning", "InspectSharding": "inspect_array_sharding"}
_initialising = threading.Lock()
_LARGE_CONSTANT = 1 << 18  # Bytes.
_large_constants: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


class CallingConvention(NamedTuple):
    """All that an executable needs besides XLA's bytes. Equal programs may have different ones."""

    fields: dict[str, Any]
    devices: tuple[Any, ...]
    options: bytes
    arguments: list[tuple[Any, bool]]
    out_tree: Any
    constants: list[Any]

    @staticmethod
    def of(
        unloaded: Any, options: Any, arguments: list[Any], out_tree: Any, constants: list[Any]
    ) -> "CallingConvention":
        names = [field.name for field in dataclasses.fields(unloaded) if field.name not in _BOUND_TO_A_PROCESS]
        fields = {name: getattr(unloaded, name) for name in names}
        return CallingConvention(
            fields, tuple(unloaded.device_list), options.SerializeAsString(), arguments, out_tree, constants
        )

    def compiled_half(self) -> "CallingConvention":
        fields = {name: value for name, value in self.fields.items() if name not in FROM_THE_TRACE}
        return CallingConvention(fields, self.devices, self.options, [], None, [])

    def joined(self, compiled: "CallingConvention") -> "CallingConvention":
        return self._replace(fields=compiled.fields | self.fields, devices=compiled.devices, options=compiled.options)

    def results_depend_on(self) -> Any:
        """What decides the results besides the program: the arguments used, and the hoisted constants."""
        return sorted(self.fields["kept_var_idx"]), [c if is_keys(c) else np.array(c) for c in self.constants]

    def load(self, data: bytes) -> Any:
        return load(data, self.devices, self.options, self.fields["host_callbacks"])


def load(data: bytes, devices: tuple[Any, ...], packed_options: bytes, callbacks: Sequence[Any]) -> Any:
    options = private.CompileOptions.ParseFromString(packed_options)
    options.device_assignment = private.DeviceAssignment.create(np.array([[device.id for device in devices]]))
    return deserialize(data, private.DeviceList(devices), options, callbacks)


def deserialize(data: bytes, devices: Any, options: Any, callbacks: Sequence[Any]) -> Any:
    return devices[0].client.deserialize_executable(data, devices, options, list(callbacks))


def initialise(custom_calls: Iterable[str]) -> None:
    """Do for these custom calls what lowering them would have done. Without it, some crash when they run."""
    for target in custom_calls:
        with _initialising:
            if target.startswith("lapack_"):
                private.initialize_lapack()
            elif "hybrid_" in target:
                private.initialize_lapack()
                private.initialize_hybrid_kernels()
        if target.startswith(("cpu_csr_", "cusparse_", "hipsparse_")):
            importlib.import_module("jax.experimental.sparse")


def has_foreign_calls(custom_calls: Iterable[str]) -> bool:
    """Whether loading may need a module that registers a target when it is imported."""
    return any(not target.startswith(("lapack_", "xla_", "Sharding", "mhlo.", "stablehlo.")) for target in custom_calls)


def is_bound_to_process(custom_calls: Iterable[str]) -> bool:
    """Whether a program with these custom calls holds the address of a Python object."""
    return any(target in _HOLD_ADDRESSES for target in custom_calls)


def why_not_stored(custom_calls: Iterable[str]) -> str:
    used = [f"it uses `{_HOLD_ADDRESSES[target]}`" for target in custom_calls if target in _HOLD_ADDRESSES]
    return f"{used[0]}, which puts an address in its program" if used else "XLA cannot serialize its executable"


def _name_if_large(constant: Any) -> Any:
    if not isinstance(constant, np.ndarray) or constant.nbytes < _LARGE_CONSTANT:
        return None
    return constant.shape, constant.dtype, digest(np.ascontiguousarray(constant).reshape(-1).view(np.uint8).data)


def _shared(name: Any, constant: Any) -> Any:
    """Functions that capture one array hold one copy of it, and one on each device."""
    return _large_constants.setdefault(name, constant) if name else constant


class Executable:
    """A loaded executable. It checks nothing: the caller has matched the signature."""

    def __init__(self, loaded: Any, convention: CallingConvention, in_tree: Any) -> None:
        self._names = list(map(_name_if_large, convention.constants))
        constants = list(map(_shared, self._names, convention.constants))
        self.convention, self._in_tree = convention._replace(constants=constants), in_tree
        self._executable = private.Unloaded(
            xla_executable=loaded,
            backend=convention.devices[0].client,
            device_list=private.DeviceList(convention.devices),
            **convention.fields,
        ).load()

    @functools.cached_property
    def _constants(self) -> list[Any]:
        """Put on the device at the first call, when the context is surely the one that they were made in."""
        placed = zip(self._names, self._executable.shard_const_args(self.convention.constants), strict=True)
        return [_shared(name and (name, array.format, array.weak_type, array.dtype), array) for name, array in placed]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        results: list[Any] = self._executable.unsafe_call(*self._constants, *arrays)
        return results

    def uncommitted(self) -> "Executable":
        """The same, with results that are not committed to their device."""
        return self.changed(fields=self.convention.fields | {"committed": False})

    def changed(self, **convention: Any) -> "Executable":
        return Executable(self._executable.xla_executable, self.convention._replace(**convention), self._in_tree)

    def is_pinned_by(self, signature: Signature) -> bool:
        """Whether an argument that is really used is committed. Jit ignores where the others are."""
        first, kept = len(self.convention.constants), self.convention.fields["kept_var_idx"]
        return any(leaf.sharding is not None and i in kept for i, leaf in enumerate(signature.leaves, first))

    def fastpath(self, arrays: Sequence[Any], results: Sequence[Any]) -> Any:
        """What lets JAX's C++ dispatcher make such a call by itself, or None if it cannot."""
        if self._executable._mut:
            return None
        offered = {
            "executable": self._executable,
            "out_tree": self.convention.out_tree,
            "args_flat": arrays,
            "out_flat": results,
            "effects": (),
            "consts_for_constvars": (),
            "pgle_profiler": None,
            "const_args": self._constants,
        }
        wanted = private.parameters("fastpath_data")
        return private.fastpath_data(**{name: value for name, value in offered.items() if name in wanted})

    @functools.cached_property
    def compiled(self) -> Any:
        arguments = self._in_tree.unflatten([jax.stages.ArgInfo(*argument) for argument in self.convention.arguments])
        return jax.stages.Compiled(self._executable, self._constants, arguments, self.convention.out_tree)
