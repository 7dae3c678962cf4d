"""JAX's own objects, taken apart into values that can be fingerprinted and sent, and made again from them.

Stored pickles name the functions that make them, so those keep their names and parameters.
"""

import contextlib
import functools
import inspect
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout

from . import capabilities, devices, private
from .signature import Leaf

Recipe = tuple[Any, ...]

_WRAPPER_ATTRIBUTES = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "_fun", "_jit_info"}


def is_jit(value: Any) -> bool:
    return type(value).__name__ == "PjitFunction" and hasattr(value, "lower")


def function_of(jitted: Any) -> Any:
    """JAX sets no `__wrapped__` if it fails to evaluate the function's annotations."""
    return jitted._fun if is_jit(jitted) and hasattr(jitted, "_fun") else jitted.__wrapped__


def is_primitive(value: Any) -> bool:
    return isinstance(value, type(jax.lax.sin_p))  # Importing its public name, in `jax.extend`, takes 40 ms.


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_keys(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_option(value: Any) -> bool:
    return isinstance(value, type(jax.default_device))


def is_device(value: Any) -> bool:
    return isinstance(value, jax.Device)


def is_value(value: Any) -> bool:
    """Whether this is one of JAX's immutable descriptions, which it interns or copies as it likes."""
    return isinstance(value, _value_types())


@functools.cache
def _value_types() -> tuple[type, ...]:
    s = jax.sharding
    described = s.Sharding, s.Mesh, s.AbstractMesh, s.AbstractDevice, s.PartitionSpec, jax.core.ShapedArray
    return *described, jax.tree_util.PyTreeDef, type(jax.random.key_dtype()), Layout


def parts_of(jitted: Any, with_copies: bool = False) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A jit object's function, options and attributes. JAX starts it off with copies of its function's attributes."""
    fields = zip(jitted._jit_info._fields, jitted._jit_info, default_jit()._jit_info, strict=True)
    options = {name: ours for name, ours, usual in fields if not name.startswith("fun_") and ours != usual}
    copied = {} if with_copies else getattr(jitted._fun, "__dict__", {})
    extras = {name: extra for name, extra in vars(jitted).items() if name not in _WRAPPER_ATTRIBUTES}
    return (
        jitted._fun,
        options,
        {name: extra for name, extra in extras.items() if copied.get(name, copied) is not extra},
    )


def recipe(value: Any) -> Recipe | None:
    """How to make this object again, in the form of `__reduce__`, if it is one of JAX's that needs telling."""
    kind = type(value)
    if kind is type(default_jit()):
        function, options, extras = parts_of(value, with_copies=True)
        return make_jit, (function, options), extras or None, None, None, set_attributes
    if isinstance(value, jax.core.Tracer | jax.Ref):
        raise TypeError("its value exists only in this process")
    if is_keys(value):
        return make_keys, (value._base_array, value._impl)
    if isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype):
        return make_array, _parts_of_array(value)
    if kind.__name__ == "TypedNdArray":  # Its own pickle loses its type.
        return kind, (np.asarray(value), value.aval)
    if kind is jax.tree_util.PyTreeDef:
        registry, nodes = value.__getstate__()
        return make_tree, (registry.__name__, *nodes)
    if is_device(value):
        return devices.at, devices.address(value)
    if _is_jaxlibs(kind, "Client"):
        return devices.client, (value.platform,)
    if _is_jaxlibs(kind, "Traceback"):  # Where an operation was traced. It shapes only messages.
        return make_traceback, ()
    if _is_jaxlibs(kind, "DeviceList"):
        return kind, (tuple(value),)
    if kind.__name__ == "XlaMetadata":  # It caches a hash of strings, which differs from process to process.
        return kind, (value.val,)
    if value is jax.config or is_option(value):
        return make_option, (getattr(value, "name", None),)
    return None


def _parts_of_array(array: Any) -> tuple[Any, ...]:
    if not array.committed:
        return np.asarray(array), array.weak_type, None
    leaf = None if capabilities.why_not("signature") else Leaf.of(array)
    parts = np.asarray(array), array.weak_type, array.sharding
    if leaf and leaf.layout is not None:
        parts = np.ascontiguousarray(array), array.weak_type, array.format
    # Its type may name another memory or mesh than the one that it is in.
    aval, implied = jax.typeof(array), leaf and leaf.implied_type()
    is_as_put = not implied or (aval.memory_space, aval.sharding) == (implied.memory_space, implied.sharding)
    is_pinned = array.sharding.memory_kind == "pinned_host"
    return parts if is_as_put and not is_pinned else (*parts, aval.memory_space.name, aval.sharding)


def _jaxlib() -> Any:
    return sys.modules[jax.Device.__module__]


def _is_jaxlibs(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("jaxlib")


@functools.cache
def default_jit() -> Any:
    return jax.jit(abs)


def make_jit(function: Any, options: dict[str, Any]) -> Any:
    signature = _signature(function)
    source = jax.api_util.debug_info("jit", function, (), {}, signature=signature).func_src_info
    info = default_jit()._jit_info._replace(fun_sourceinfo=source, fun_signature=signature, **options)
    jitted = private.make_jit(function, info)
    if "__name__" not in vars(jitted):  # JAX gave up at annotations whose globals are still to come.
        functools.update_wrapper(jitted, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
    return jitted


def _signature(function: Any) -> inspect.Signature | None:
    """It evaluates no annotation, since the globals of a function that is being unpickled are still to come."""
    with contextlib.suppress(TypeError, ValueError):
        if sys.version_info >= (3, 14):
            import annotationlib

            return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        return inspect.signature(function)
    return None


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def make_array(data: Any, weak_type: bool, sharding: Any, space: str | None = None, in_type: Any = None) -> Any:
    with jax.enable_x64(True), jax.set_mesh(None):
        array = jax.device_put(data, sharding)
        if space:
            aval = array.aval.update(weak_type=weak_type, memory_space=jax.memory.Space[space], sharding=in_type)
            return type(array)(aval, array.sharding, array._arrays, committed=True)
        return weakened(array) if weak_type else array


def weakened(array: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def make_keys(data: Any, impl: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.random.wrap_key_data(data, impl=impl)


def make_tree(registry: str, *nodes: Any) -> Any:
    tree = jax.tree_util.PyTreeDef.__new__(jax.tree_util.PyTreeDef)
    tree.__setstate__((getattr(sys.modules[jax.tree_util.default_registry.__module__], registry), list(nodes)))
    return tree


def make_traceback() -> Any:
    return _jaxlib().Traceback.get_traceback()


class RecordedTraceback:
    """Stands for a `Traceback` in a worker's result, as in checkify's errors, and shows the same lines."""

    def __init__(self, frames: list[tuple[str, str, int, int]]) -> None:
        self.frames = frames

    def as_python_traceback(self) -> Any:
        return _jaxlib().Traceback.traceback_from_frames([_jaxlib().Frame(*frame) for frame in self.frames])


def recorded(value: Any) -> Recipe | None:
    if not is_traceback(value):
        return None
    frames = [(f.file_name, f.function_name, f.function_start_line, f.line_num) for f in value.frames]
    return RecordedTraceback, (frames,)


def is_shown_in_tracebacks(frame: Any) -> bool:
    return bool(sys.modules["jax._src.traceback_util"].include_frame(frame))


def is_traceback(value: Any) -> bool:
    return _is_jaxlibs(type(value), "Traceback")


def make_option(name: str | None) -> Any:
    """Options travel with the context, so the objects that hold them go by name."""
    return jax.config if name is None else private.options[name]
