"""A job's snapshot: its fingerprint and its context, found without tracing."""

import functools
from dataclasses import dataclass
from typing import Any

from .. import _libraries as libraries
from .._digest import digest, digest_parts
from .._jax import context as jax_context
from .._jax.context import Context
from .._jax.signature import Signature
from .._settings import settings
from . import fields, packages
from .narrowing import CannotNarrow, KeyGraph
from .walk import Fingerprint, fingerprint

_last_context: tuple[Context | None, dict[str, str]] = None, {}


@dataclass(frozen=True)
class Snapshot:
    """What a worker must see exactly as the parent did."""

    fingerprint: Fingerprint
    library_state: dict[libraries.State, Any]
    context_parts: dict[str, str]  # JAX's and the libraries'.
    context_digest: str

    @property
    def digest(self) -> str:
        return digest(self.fingerprint.digest + self.context_digest)

    @property
    def parts(self) -> dict[str, str]:
        return self.fingerprint.parts | self.context_parts


class Observer:
    """Takes snapshots of jobs under one context. It assumes that nothing changes while it is in use."""

    def __init__(self, context: Context, absent: frozenset[str] | None = None) -> None:
        self.context, self.graph = context, KeyGraph(absent)
        self._whole_graph: KeyGraph | None = None
        self._contexts: dict[tuple[frozenset[str], bool], tuple[dict[libraries.State, Any], dict[str, str], str]] = {}

    def snapshot(self, jitted: Any, signature: Signature) -> Snapshot:
        roots, graph = {"the function": jitted, "the signature": signature}, self.graph
        try:
            found = fingerprint(graph, roots)
            if any(fields.could_be_outdated(value, read, found.whole) for value, read, _ in found.narrowed):
                raise CannotNarrow
        except CannotNarrow:
            graph = self._whole_graph = self._whole_graph or KeyGraph(narrows=False)
            graph.bindings.absent, graph.installed = self.graph.bindings.absent, self.graph.installed
            found = fingerprint(graph, roots)
        reach = found.modules, found.is_jaxs_own
        if reach not in self._contexts:
            self._contexts[reach] = self._context_for(*reach)
        return Snapshot(found, *self._contexts[reach])

    def _context_for(
        self, modules: frozenset[str], is_own: bool
    ) -> tuple[dict[libraries.State, Any], dict[str, str], str]:
        reached = packages.with_requirements(modules)
        state = libraries.current(reached, is_own)
        parts = self._context_parts | {item.label: self._spell(value) for item, value in state.items()}
        parts |= {f"${name}": digest(value) for name, value in libraries.variables(reached).items()}
        parts["COMPILEFARM_TRUST"] = ",".join(settings().trust) or "nothing"
        return state, parts, digest_parts(parts)

    @functools.cached_property
    def _context_parts(self) -> dict[str, str]:
        global _last_context
        context, (last, parts) = self.context, _last_context
        if (context is last or context == last) and not context.foreign:
            return parts
        values = {name: value for name, value in context.options.items() if jax_context.affects_results(name)}
        values = dict(sorted((values | context.scopes).items()))
        values |= {"the `with mesh:` context": context.legacy_mesh, "a user context": context.foreign}
        parts = {name: self._spell(value) for name, value in values.items()}
        _last_context = context, parts
        return parts

    def _spell(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        return fingerprint(KeyGraph(narrows=False), {"the context": value}).digest
