"""Signatures, trees and programs in forms that another version of JAX can read."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import devices, objects, private
from .executable import CallingConvention
from .signature import Leaf, Signature


def tree_to_nodes(tree: Any) -> Any:
    """Nested tuples. They hold the tree's classes and static data, and nothing of JAX's."""
    return tree.node_data(), [tree_to_nodes(child) for child in tree.children()]


def tree_from_nodes(nodes: Any) -> Any:
    data, children = nodes
    subtrees = [tree_from_nodes(child) for child in children]
    return jax.tree_util.PyTreeDef.from_node_data_and_children(private.tracing_registry, data, subtrees)


def sharding_to_json(sharding: Any) -> Any:
    if sharding is None:
        return None
    found = {"memory": sharding.memory_kind}
    if isinstance(sharding, jax.NamedSharding) and isinstance(mesh := sharding.mesh, jax.sharding.Mesh):
        axes = [[name, size, kind.name] for (name, size), kind in zip(mesh.shape.items(), mesh.axis_types, strict=True)]
        return found | {
            "devices": list(map(devices.address, mesh.devices.flat)),
            "axes": axes,
            "spec": list(sharding.spec),
        }
    if isinstance(sharding, jax.NamedSharding) or len(sharding.device_set) > 1:
        raise ValueError(f"{sharding} has no portable form")
    return found | {"devices": list(map(devices.address, sharding.device_set))}


def sharding_from_json(found: Any) -> Any:
    if found is None:
        return None
    members = [devices.at(*address) for address in found["devices"]]
    if "axes" not in found:
        return jax.sharding.make_single_device_sharding(members[0], memory_kind=found["memory"])
    names, sizes, kinds = zip(*found["axes"], strict=True)
    mesh = jax.sharding.Mesh(np.reshape(members, sizes), names, tuple(jax.sharding.AxisType[kind] for kind in kinds))
    spec = jax.P(*(tuple(axis) if isinstance(axis, list) else axis for axis in found["spec"]))
    return jax.NamedSharding(mesh, spec, memory_kind=found["memory"])


def leaf_to_json(leaf: Leaf) -> dict[str, Any]:
    if leaf.layout is not None:
        raise ValueError(f"{leaf.layout} has no portable form")
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    dtype = f"key {leaf.dtype._impl.name}" if is_key else leaf.dtype.name
    found = {"dtype": dtype, "shape": leaf.shape, "weak": leaf.weak_type, "sharding": sharding_to_json(leaf.sharding)}
    return found if leaf.aval is None else found | {"space": leaf.aval.memory_space.name}


def leaf_from_json(found: dict[str, Any]) -> Leaf:
    kind, _, name = found["dtype"].rpartition(" ")
    dtype = jax.random.key_dtype(name) if kind else jnp.dtype(name)
    leaf = Leaf(tuple(found["shape"]), dtype, found["weak"], sharding_from_json(found["sharding"]))
    if "space" not in found:
        return leaf
    return leaf._replace(aval=leaf.implied_type().update(dtype=dtype, memory_space=jax.memory.Space[found["space"]]))


def outputs(convention: CallingConvention) -> list[Leaf]:
    """An executable's results. They have a sharding only if they are committed."""
    fields = convention.fields
    return [
        Leaf(aval.shape, aval.dtype, aval.weak_type, sharding if fields["committed"] else None)
        for aval, sharding in zip(fields["output_avals"], fields["output_shardings"], strict=True)
    ]


def jit_options(jitted: Any) -> dict[str, Any]:
    """Those that an exported program does not carry in itself."""
    info = jitted._jit_info
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    return {name: list(getattr(info, name)) for name in names} | {"compiler_options": dict(info.compiler_options_kvs)}


def export(jitted: Any, signature: Signature, platform: str) -> bytes:
    """StableHLO from arrays to arrays. The trees stay out, since `jax.export` would need each class registered."""

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = signature.arguments(arrays)
        leaves: list[Any] = private.tracing_registry.flatten(jitted(*args, **kwargs))[0]
        return leaves

    platforms = None if platform == jax.default_backend() else [platform]
    exported = jax.export.export(jax.jit(flat), platforms=platforms)(*(leaf.abstract() for leaf in signature.leaves))
    try:
        return bytes(exported.serialize())
    except (KeyError, ValueError, NotImplementedError) as error:
        avals = *exported.in_avals, *exported.out_avals
        if keys := sorted({str(aval.dtype) for aval in avals if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)}):
            raise ValueError(
                f"jax.export cannot store its keys of type {' or '.join(keys)}. Pass and return "
                "jax.random.key_data(key) instead, or pickle the function."
            ) from error
        raise


def call_exported(data: bytes, arrays: Sequence[Any], results: Sequence[Leaf]) -> list[Any]:
    """Trace a call of exported StableHLO, giving its results back the weak types and placement that export drops."""
    restored = []
    for value, leaf in zip(jax.export.deserialize(bytearray(data)).call(*arrays), results, strict=True):
        if leaf.weak_type:
            value = objects.weakened(value)
        if isinstance(leaf.sharding, jax.NamedSharding) and leaf.sharding.mesh.explicit_axes:
            value = jax.sharding.reshard(value, leaf.sharding)
        elif leaf.sharding is not None:
            value = jax.lax.with_sharding_constraint(value, leaf.sharding)
        restored.append(value)
    return restored
