"""What stands for a bundled function's source: its saved signatures, and StableHLO for each."""

import dataclasses
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._errors import log_ignored
from .._fingerprint import packages
from .._jax import portable
from .._jax.signature import Leaf, Signature, Static
from .._reasons import Fallback
from . import opaque, surprises

_MOST_LISTED = 20


class _Variant(NamedTuple):
    signature: Signature
    stablehlo: bytes
    outputs: list[Leaf]
    out_tree: Any

    def count_devices(self) -> int:
        return max((len(leaf.sharding.device_set) for leaf in self.outputs if leaf.sharding), default=0)


class Fit(NamedTuple):
    """A call, in the terms of the variant that serves it."""

    variant: _Variant
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    signature: Signature  # With the call's placement.
    arrays: list[Any]
    out_tree: Any  # With the call's own callables in it.


@dataclasses.dataclass(eq=False)
class Exported:
    """Tracing it calls the StableHLO. Stored pickles name this class."""

    name: str
    parameters: list[str]
    options: dict[str, Any]
    variants: list[_Variant]
    defaults = types.MappingProxyType[str, Any]({})  # Not a field, since stored pickles lack it.

    @property
    def __signature__(self) -> inspect.Signature:
        return signature_of(self.parameters)

    def jit(self) -> Any:
        return jax.jit(self, **self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        variant, _, _, signature, arrays, out_tree = self.fit(args, kwargs, traced=True)
        follows_arguments = variant.count_devices() == 1 and signature != variant.signature
        outputs = [Leaf(*leaf[:3]) for leaf in variant.outputs] if follows_arguments else variant.outputs
        return out_tree.unflatten(portable.call_exported(variant.stablehlo, arrays, outputs))

    def fit(self, args: Sequence[Any], kwargs: Mapping[str, Any], traced: bool = False) -> Fit:
        """Raises `TypeError` if none of the saved signatures is this call's."""
        jitted = self.jit()
        # A trace cannot see where its arguments are, so try first the variants that fit anywhere.
        variants = sorted(self.variants, key=_Variant.count_devices)
        ways = [(variant, (args, kwargs)) for variant in variants]
        ways += [(variant, way) for variant in variants if (way := self._passed_as(variant.signature, args, kwargs))]
        for variant, way in ways:
            try:
                signature, arrays = Signature.of(jitted, *way, traced=traced)
            except Fallback:
                continue
            saved, out_tree = variant.signature.unplaced(), variant.out_tree
            if signature.unplaced().leaves == saved.leaves and signature.unplaced() != saved:
                signature, out_tree = _with_callables_hidden(signature, out_tree)
            if signature.unplaced() == saved:
                return Fit(variant, *way, signature, arrays, out_tree)
        raise TypeError(self._refusal(jitted, Signature.of(jitted, args, kwargs, traced)[0].unplaced()))

    def _passed_as(
        self, saved: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
        """The same call, with each argument by position, by keyword or left out, as it is in that signature."""
        count, keywords = saved.way_of_passing()
        positional = dict(zip(self.parameters, args, strict=False))
        if max(count, len(args)) > len(self.parameters) or positional.keys() & kwargs.keys():
            return None
        given = {**self.defaults, **positional, **kwargs}
        try:
            way = [given.pop(name) for name in self.parameters[:count]], {name: given.pop(name) for name in keywords}
        except KeyError:
            return None
        return way if all(self._is_default(name, value) for name, value in given.items()) else None

    def _is_default(self, name: str, value: Any) -> bool:
        return name in self.defaults and repr(value) == repr(self.defaults[name]) and is_plain(value)

    def _refusal(self, jitted: Any, signature: Signature) -> str:
        known = list(dict.fromkeys(variant.signature.unplaced() for variant in self.variants))
        difference = surprises.difference(jitted, signature, (), [(other, ()) for other in known])
        lines = [f"  ({other.summarise(jitted)})" for other in known[:_MOST_LISTED]]
        lines += [f"  and {len(known) - _MOST_LISTED} more"] * (len(known) > _MOST_LISTED)
        opening = f"{self.name} came from a bundle, which has no source for this call: {difference}."
        return "\n".join([f"{opening} Save it with this signature too. It was saved for:", *lines])


def is_plain(value: Any) -> bool:
    """Whether a default can be stored as it is, and be told from other values by its `repr`."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return (
        value is None or type(value) in (bool, int, float, complex, str, bytes) or bool(packages.installed_name(value))
    )


def signature_of(parameters: Sequence[str]) -> inspect.Signature:
    kinds = inspect.Parameter
    named = [kinds(name, kinds.POSITIONAL_OR_KEYWORD, default=None) for name in parameters]
    return inspect.Signature([*named, kinds("_args", kinds.VAR_POSITIONAL), kinds("_kwargs", kinds.VAR_KEYWORD)])


def _with_callables_hidden(signature: Signature, out_tree: Any) -> tuple[Signature, Any]:
    statics = [(where, value) for where, _, value in signature.statics]
    try:
        (nodes, statics), callables = opaque.hidden((portable.tree_to_nodes(signature.tree), statics))
    except Exception:
        log_ignored("describing static data")
        return signature, out_tree
    out_nodes = opaque.revealed(portable.tree_to_nodes(out_tree), callables)
    return signature_from(nodes, signature.leaves, statics), portable.tree_from_nodes(out_nodes)


def signature_from(nodes: Any, leaves: Sequence[Leaf], statics: Sequence[tuple[int | str, Any]]) -> Signature:
    typed = tuple(Static(where, type(value), value) for where, value in statics)
    return Signature(portable.tree_from_nodes(nodes), tuple(leaves), typed)
