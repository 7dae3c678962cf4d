"""JAX's own objects, taken apart into values that can be fingerprinted and sent, and made again from them.

Stored pickles name the functions that make them, so those keep their names and parameters.
"""

import functools
from typing import Any

import jax
import numpy as np

from . import devices, private

Recipe = tuple[Any, ...]

_WRAPPER_ATTRIBUTES = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "_fun", "_jit_info"}


def is_jit(value: Any) -> bool:
    return type(value).__name__ == "PjitFunction" and hasattr(value, "lower")


def function_of(jitted: Any) -> Any:
    return jitted.__wrapped__


def is_primitive(value: Any) -> bool:
    return isinstance(value, private.Primitive)


def is_device(value: Any) -> bool:
    return isinstance(value, jax.Device)


def is_value(value: Any) -> bool:
    """Whether this is one of JAX's immutable descriptions, which it interns or copies as it likes."""
    return isinstance(value, _value_types())


@functools.cache
def _value_types() -> tuple[type, ...]:
    s = jax.sharding
    described = s.Sharding, s.Mesh, s.AbstractMesh, s.AbstractDevice, s.PartitionSpec, private.ShapedArray
    return *described, jax.tree_util.PyTreeDef, type(jax.random.key_dtype()), private.layout.Layout


def recipe(value: Any) -> Recipe | None:
    """How to make this object again, in the form of `__reduce__`, if it is one of JAX's that needs telling."""
    kind = type(value)
    if kind is private.PjitFunction:
        fields = zip(value._jit_info._fields, value._jit_info, _plain_info(), strict=True)
        options = {name: ours for name, ours, plain in fields if not name.startswith("fun_") and ours != plain}
        extras = {name: extra for name, extra in vars(value).items() if name not in _WRAPPER_ATTRIBUTES}
        return make_jit, (value._fun, options), extras or None, None, None, set_attributes
    if kind is private.ArrayImpl:
        return make_array, (np.asarray(value), value.weak_type, value.sharding if value.committed else None)
    if kind is private.KeyArray:
        return make_keys, (value._base_array, value._impl)
    if kind is jax.tree_util.PyTreeDef:
        registry, nodes = value.__getstate__()
        return make_tree, (registry.__name__, *nodes)
    if is_device(value):
        return devices.at, devices.address(value)
    if isinstance(value, private.xla.Client):
        return devices.client, (value.platform,)
    if kind is private.xla.DeviceList:
        return kind, (tuple(value),)
    if kind.__name__ == "XlaMetadata":  # It caches a hash of strings, which differs from process to process.
        return kind, (value.val,)
    if isinstance(value, jax.core.Tracer | jax.Ref):
        raise TypeError("its value exists only in this process")
    if value is jax.config or isinstance(value, private.config.State):
        return make_option, (getattr(value, "name", None),)
    return None


@functools.cache
def _plain_info() -> Any:
    jitted: Any = jax.jit(abs)
    return jitted._jit_info


def make_jit(function: Any, options: dict[str, Any]) -> Any:
    described = {
        "fun_sourceinfo": private.fun_sourceinfo(function),
        "fun_signature": private.fun_signature(function),
    }
    return private.make_jit(function, _plain_info()._replace(**described, **options))


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def make_array(data: Any, weak_type: bool, sharding: Any) -> Any:
    with jax.enable_x64(True), jax.set_mesh(None):
        array = jax.device_put(data, sharding)
        return private.convert_element_type(array, array.dtype, weak_type=True) if weak_type else array


def make_keys(data: Any, impl: Any) -> Any:
    return private.KeyArray(impl, data)


def make_tree(registry: str, *nodes: Any) -> Any:
    tree = jax.tree_util.PyTreeDef.__new__(jax.tree_util.PyTreeDef)
    tree.__setstate__((getattr(private.tree_util, registry), list(nodes)))
    return tree


def make_option(name: str | None) -> Any:
    """Options travel with the context, so the objects that hold them go by name."""
    return jax.config if name is None else private.options[name]
