"""What `jax.jit` takes from a call's arguments: structure, types and placement, and never the data."""

import copyreg
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format

from .._errors import summarise, summary
from .._reasons import Code, Fallback
from . import private


class _Typed(jax.ShapeDtypeStruct):
    """One whose type is given, and not worked out."""

    aval: Any


class Leaf(NamedTuple):
    """One array of a signature. Only a committed array has a concrete sharding."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: Any = None
    layout: Any = None
    # Its type, if the rest implies another: an array may be in the host's memory, or have 64 bits while those are off.
    aval: Any = None

    @staticmethod
    def of(value: Any, traced: bool = False) -> "Leaf":
        aval = jax.api_util.shaped_abstractify(value)
        if type(aval) is not jax.core.ShapedArray or isinstance(value, jax.core.Tracer) != traced:
            raise Fallback(Code.JIT_ONLY, f"an argument is a {type(value).__name__}, not an array")
        if traced:
            return Leaf(aval.shape, aval.dtype, aval.weak_type)
        sharding = getattr(value, "sharding", None) if getattr(value, "_committed", True) else None
        if sharding is None:
            sharding, layout = None if aval.sharding.mesh.empty else aval.sharding, None
        else:
            layout = getattr(getattr(value, "format", None), "layout", None)
            layout = None if private.is_default_layout(layout, sharding, aval) else layout
        leaf = Leaf(aval.shape, aval.dtype, aval.weak_type, sharding, layout)
        return leaf if leaf.implied_type() == aval else leaf._replace(aval=aval)

    def implied_type(self) -> Any:
        return jax.api_util.shaped_abstractify(self)

    def abstract(self) -> Any:
        placement = self.sharding if self.layout is None else Format(self.layout, self.sharding)
        if self.aval is None:
            return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=placement, weak_type=self.weak_type)
        private.types_of_values[_Typed] = lambda typed: typed.aval
        typed = _Typed(self.shape, self.dtype, sharding=placement)  # type: ignore[no-untyped-call]
        typed.aval = self.aval
        return typed

    def __reduce__(self) -> Any:
        """Stored keys are of five fields."""
        return copyreg.__newobj__, (Leaf, *(self[:5] if self.aval is None else self))  # type: ignore[attr-defined]

    def __str__(self) -> str:
        text = f"{'weak ' if self.weak_type else ''}{self.dtype}[{', '.join(map(str, self.shape))}]"
        text += _placement(self.sharding) + (f" with {self.layout}" if self.layout else "")
        return text if self.aval is None else f"{text}, typed for {self.aval.memory_space.name.lower()} memory"


def _placement(sharding: Any) -> str:
    if sharding is None:
        return ""
    memory = f" in {sharding.memory_kind}" if sharding.memory_kind not in (None, "device") else ""
    if not isinstance(sharding, jax.NamedSharding):
        devices = ", ".join(sorted(f"{device.platform}:{device.id}" for device in sharding.device_set))
        return f" committed to {devices}{memory}"
    axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
    return f" committed to the mesh ({axes}) as {sharding.spec}{memory}"


class Static(NamedTuple):
    """A static argument. Its type is kept so that `1`, `1.0` and `True` stay apart."""

    where: int | str
    kind: type
    value: Any


class Signature(NamedTuple):
    tree: Any
    leaves: tuple[Leaf, ...]
    statics: tuple[Static, ...]

    @staticmethod
    def of(
        jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: bool = False
    ) -> "tuple[Signature, list[Any]]":
        """A call's signature and its arrays. Raises `Fallback` for arguments that only jit can take, or refuse."""
        info = jitted._jit_info
        positions = {i + len(args) if i < 0 else i for i in info.static_argnums}
        statics = [Static(i, type(value), value) for i, value in enumerate(args) if i in positions]
        statics += [Static(k, type(kwargs[k]), kwargs[k]) for k in sorted(kwargs) if k in info.static_argnames]
        dynamic = (
            tuple(value for i, value in enumerate(args) if i not in positions),
            {k: value for k, value in kwargs.items() if k not in info.static_argnames},
        )
        try:
            values, tree = private.tracing_registry.flatten(dynamic)
            signature = Signature(tree, tuple([Leaf.of(value, traced) for value in values]), tuple(statics))
            hash(signature)
        except (TypeError, ValueError, OverflowError) as error:
            raise Fallback(Code.JIT_ONLY, f"its arguments have no signature ({summary(error)})") from error
        return signature, values

    def on(self, device: Any) -> "Signature":
        """The signature of the same arguments, committed to a device."""
        sharding = jax.sharding.make_single_device_sharding(device)
        return self._replace(leaves=tuple(leaf._replace(sharding=sharding) for leaf in self.leaves))

    def unplaced(self) -> "Signature":
        return self._replace(leaves=tuple(Leaf(*leaf[:3]) for leaf in self.leaves))

    def loosened(self) -> "Signature":
        """With one device, jit moves the uncommitted arrays there. This is the signature with all of them moved."""
        placements = {(leaf.sharding, leaf.layout) for leaf in self.leaves} - {(None, None)}
        if len(placements) == 1:
            sharding, layout = placements.pop()
            if layout is None and not isinstance(sharding, jax.NamedSharding):
                device = next(iter(sharding.device_set))
                if sharding == jax.sharding.make_single_device_sharding(device):
                    return self.on(device)
        return self

    def arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call's arguments, with these values for its arrays."""
        dynamic, kwargs = self.tree.unflatten(values)
        args = list(dynamic)
        for where, _, value in self.statics:
            if isinstance(where, int):
                args.insert(where, value)
            else:
                kwargs[where] = value
        return args, kwargs

    def abstract_arguments(self, jitted: Any) -> tuple[list[Any], dict[str, Any]]:
        try:
            args, kwargs = self.arguments([leaf.abstract() for leaf in self.leaves])
            if Signature.of(jitted, args, kwargs)[0].tree == self.tree:
                return args, kwargs
        except Exception as error:
            raise Fallback(
                Code.JIT_ONLY, f"a pytree among its arguments takes only real arrays ({summary(error)})"
            ) from error
        raise Fallback(Code.JIT_ONLY, "a pytree among its arguments changes when it is rebuilt")

    def _by_name(self, jitted: Any) -> dict[str, Any]:
        """Each argument's tree, or its `Static`, by the name of its parameter."""
        positional, keyword = self.tree.children()
        trees: list[Any] = positional.children()
        named = dict(zip(keyword.node_data()[1], keyword.children(), strict=True))
        for static in self.statics:
            if isinstance(static.where, int):
                trees.insert(static.where, static)
            else:
                named[static.where] = static
        names = parameter_names(jitted)
        return {names[i] if i < len(names) else f"args[{i}]": tree for i, tree in enumerate(trees)} | named

    def describe(self, jitted: Any) -> dict[str, str]:
        """Each argument in words, to tell people how two signatures differ."""
        leaves, words = iter(self.leaves), {}
        for name, tree in self._by_name(jitted).items():
            if isinstance(tree, Static):
                words[name] = _short(tree.value)
            else:
                _describe_tree(name, tree, leaves, words)
        return words

    def static_values(self, jitted: Any) -> dict[str, Any]:
        found = self._by_name(jitted) if self.statics else {}
        return {name: static.value for name, static in found.items() if isinstance(static, Static)}

    def summarise(self, jitted: Any) -> str:
        return summarise(self.describe(jitted))

    def way_of_passing(self) -> tuple[int, list[str]]:
        """How many arguments are passed by position, and the keywords of the others."""
        positional, keyword = self.tree.children()
        names = [static.where for static in self.statics if isinstance(static.where, str)]
        return len(positional.children()) + len(self.statics) - len(names), [*keyword.node_data()[1], *names]

    def unequal_arguments(self, other: "Signature", jitted: Any) -> list[str]:
        """The arguments whose structure, static data or way of being passed differs."""
        ours, theirs = self._by_name(jitted), other._by_name(jitted)
        moved = {*self.tree.children()[1].node_data()[1]} ^ {*other.tree.children()[1].node_data()[1]}
        return [name for name in ours if name in moved or not _is_equal(ours[name], theirs.get(name))]


def _is_equal(one: Any, other: Any) -> bool:
    """A tree raises if it is compared with None."""
    return type(one) is type(other) and bool(one == other)


def parameter_names(jitted: Any) -> list[str]:
    """Those that can be passed by position."""
    parameters = getattr(jitted._jit_info.fun_signature, "parameters", {}).values()
    return [p.name for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]


def parameter_defaults(jitted: Any) -> dict[str, Any]:
    parameters = getattr(jitted._jit_info.fun_signature, "parameters", {}).values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _describe_tree(name: str, tree: Any, leaves: Any, words: dict[str, str]) -> None:
    if tree.node_data() is None:
        words[name] = str(next(leaves))
        return
    (kind, data), children = tree.node_data(), tree.children()
    words[name] = f"a {kind.__name__} of {len(children)}"
    keys = data if kind is dict else getattr(kind, "_fields", range(len(children)))
    for key, child in zip(keys, children, strict=False):
        _describe_tree(f"{name}[{key!r}]", child, leaves, words)


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 and " at 0x" not in text else f"a {type(value).__name__}"
