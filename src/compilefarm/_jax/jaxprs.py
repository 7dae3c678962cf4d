"""Jaxprs and their values, in a form that is the same on every JAX. A random key is one `uint64`."""

import functools
import gc
import math
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from . import objects, private

HALVES = frozenset[Any]([np.dtype(np.float16), np.dtype(jax.dtypes.bfloat16)])
_USUAL = frozenset(map(np.dtype, "?bBhHiIlLqQfdFD")) | HALVES
_KEY = np.dtype(np.uint64)
_PLACED = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.Device)


@functools.lru_cache(maxsize=4096)
def dtype_of(aval: Any) -> Any:
    """NumPy's for a value of this type, or None unless it is a plain array in one device's own memory."""
    is_plain = type(aval) is jax.core.ShapedArray and aval.sharding.mesh.empty and aval.memory_space.name == "Device"
    if not is_plain or not isinstance(math.prod(aval.shape), int):
        return None
    if isinstance(aval.dtype, np.dtype):
        return aval.dtype if aval.dtype in _USUAL else None
    return _KEY if aval.dtype == jax.random.key_dtype("threefry2x32") else None


def as_keys(words: Any) -> Any:
    """From pairs of `uint32`."""
    return np.ascontiguousarray(words).view(_KEY)[..., 0]


def as_words(keys: Any) -> Any:
    return np.ascontiguousarray(np.asarray(keys)[..., None]).view(np.uint32)


def to_numpy(value: Any, aval: Any) -> Any:
    """It may share memory with the value."""
    array = np.asarray(value, aval.dtype) if isinstance(aval.dtype, np.dtype) else as_keys(value._base_array)
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("XLA and NumPy read a boolean differently if its byte is neither 0 nor 1")
    return array


def from_numpy(value: Any, aval: Any, device: Any, is_committed: bool) -> Any:
    """A copy on the device. This compiles nothing."""
    if not isinstance(aval.dtype, np.dtype):
        words = jax.core.ShapedArray((*aval.shape, 2), np.dtype(np.uint32))
        return private.KeyArray(aval.dtype._impl, from_numpy(as_words(value), words, device, is_committed))
    pieces = [np.asarray(value, order="C")]
    return private.put(aval, sharding_of(device), pieces, [device], is_committed, force_copy=True, enable_x64=True)


sharding_of: Callable[[Any], Any] = functools.cache(jax.sharding.make_single_device_sharding)


def is_jaxpr(value: Any) -> bool:
    return hasattr(type(value), "eqns")


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """With its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def used_arguments(jaxpr: Any) -> list[bool]:
    """JAX caches the work."""
    bare = opened(jaxpr)[0]
    return list(private.remove_dead_code(bare, [True] * len(bare.outvars))[1])


def parameters(equation: Any) -> dict[str, Any]:
    """An equation's, less those that are None or say that its result may go anywhere."""
    found = {name: value for name, value in equation.params.items() if not _says_nothing(name, value)}
    if "ft_in" in found:  # Newer versions of `scan` describe their operands by a tree.
        constants, carried, _ = found.pop("ft_in").update(range(len(equation.invars))).unpack()
        found |= {"num_consts": len(list(constants)), "num_carry": len(list(carried))}
        del found["ft_out"]
    return found


def kind_of(equation: Any) -> Any:
    """Equal for equations that do the same to their operands."""
    kind = equation.primitive, equation.ctx, *equation.params.items(), *(operand.aval for operand in equation.invars)
    try:
        return hash(kind), repr([type(value) for value in equation.params.values()]), kind
    except TypeError:
        return equation


def is_unspecified(placement: Any) -> bool:
    return placement is None or type(placement).__name__ == "UnspecifiedValue"


def _says_nothing(name: str, value: Any) -> bool:
    if name.endswith(("shardings", "layouts")) or name == "devices":
        return all(map(is_unspecified, value))
    mesh = getattr(value, "mesh", value) if name.endswith(("sharding", "mesh")) else None
    return value is None or getattr(mesh, "empty", False)


def has_partitionable_threefry(equation: Any) -> bool:
    with equation.ctx.manager:
        return bool(private.options["jax_threefry_partitionable"].value)


@functools.cache
def _own_primitives() -> frozenset[Any]:
    homes = "ad_checkpoint ad_util core custom_derivatives dispatch interpreters.partial_eval lax. pjit random."
    prefixes = tuple(f"jax._src.{home}" for home in homes.split())
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(prefixes)]
    return frozenset(
        value
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_p") and objects.is_primitive(value)
    )


def _lowering(primitive: Any) -> Any:
    entry = private.platform_lowerings.get("cpu", {}).get(primitive) or private.lowerings.get(primitive)
    return entry and entry.rule


def is_stock(primitive: Any) -> bool:
    """Whether it is one of JAX's own, with the lowering that JAX gave it."""
    return primitive in _own_primitives() and _is_jaxs_code(_lowering(primitive))


@functools.lru_cache(maxsize=1024)
def _is_jaxs_code(rule: Any) -> bool:
    def holds(value: Any, depth: int) -> bool:
        parts: Iterable[Any] = ()
        if type(value) is functools.partial:
            parts = value.func, *value.args, *value.keywords.values()
        elif type(value) is types.FunctionType:
            if not str(value.__globals__.get("__name__")).startswith(("jax._src.", "jaxlib.")):
                return False
            parts = gc.get_referents(*value.__closure__ or ())
        elif callable(value) and not isinstance(value, type):
            return str(getattr(value, "__module__", None) or "").startswith(("jax._src.", "jaxlib"))
        return not depth or all(holds(part, depth - 1) for part in parts)

    return rule is not None and holds(rule, 3)


def python_lowering(equation: Any) -> Any:
    """A jaxpr that does what the equation does, if its primitive is lowered by tracing a Python function."""
    rule = _lowering(equation.primitive)
    if type(rule) is not types.FunctionType or rule.__qualname__ != "lower_fun.<locals>.f_lowered":
        return None
    function = (rule.__closure__ or ())[rule.__code__.co_freevars.index("fun")].cell_contents
    with equation.ctx.manager:
        return jax.make_jaxpr(lambda *args: function(*args, **equation.params))(*_operands(equation))


def _operands(equation: Any) -> list[Any]:
    avals = (operand.aval for operand in equation.invars)
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]


def compiled_alone(equation: Any) -> Callable[..., list[Any]] | None:
    """A function of NumPy values that compiles the equation at its first call. None if it places or holds more."""
    held = jax.tree.leaves(list(parameters(equation).values()))
    if equation.primitive.name == "device_put" or any(isinstance(value, _PLACED) or is_jaxpr(value) for value in held):
        return None

    def alone(*args: Any) -> Any:
        with equation.ctx.manager:
            return jax.tree.leaves(equation.primitive.bind(*args, **equation.params))

    alone.__name__ = equation.primitive.name
    executable = functools.cache(lambda: jax.jit(alone).lower(*_operands(equation)).compile())

    def run(*values: Any) -> list[Any]:
        device = jax.local_devices(backend="cpu")[0]
        arrays = [
            from_numpy(value, each.aval, device, False) for value, each in zip(values, equation.invars, strict=True)
        ]
        return [to_numpy(value, each.aval) for value, each in zip(executable()(*arrays), equation.outvars, strict=True)]

    return run
