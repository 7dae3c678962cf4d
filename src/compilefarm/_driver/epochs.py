"""Which of the jobs that a request traces here may reuse each other's inner traces."""

import os
from typing import Any

import numpy as np

from .._errors import ignoring_errors
from .._fingerprint.narrowing import KeyGraph
from .._fingerprint.nodes import Node
from .._guards.outside import random_states
from .._guards.writes import Journal, replay
from .._jax import context, objects
from .._jax.program import Lowering
from .._steps.trace import new_object_in, trace_request
from .._steps.values import Request, Stopwatch


class _Reach(KeyGraph):
    """It hashes no array, and passes over what it cannot describe."""

    def _describe(self, node: Node, value: Any) -> None:
        with ignoring_errors("describing an object"):
            if isinstance(value, np.ndarray) or objects.is_array(value):
                node.tracked = False
            else:
                super()._describe(node, value)
            return
        if hasattr(type(value), "__next__"):  # Nothing shows how far a generator has got, so it counts as changed.
            node.add(os.urandom(16))

    def nodes(self, *roots: Any) -> list[Node]:
        nodes: dict[int, Node] = {}
        pending = list(roots)
        while pending:
            if id(node := self.node(pending.pop())) not in nodes:
                nodes[id(node)] = node
                pending += node.children
        return list(nodes.values())


class Epochs:
    """Jobs share an epoch, which can halve their tracing, until one writes something that may outdate a trace."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._epoch, self._calls, self._reach = context.new_epoch(), set[Any](), _Reach(narrows=False)

    def trace(self, request: Request, watch: Stopwatch) -> Lowering | None:
        """None if the trace was undone, because its result holds a new object and so must be JAX's own."""
        roots = function, _ = objects.function_of(request.jitted), request.signature
        if (id(function), request.signature) in self._calls:  # Both jobs would compile one lowering at once.
            self.begin()
        self._calls.add((id(function), request.signature))
        nodes = self._reach.nodes(*roots)
        before, journal = _state(nodes), Journal([node.numbered for node in nodes if node.tracked])
        try:
            lowering: Lowering = trace_request(request, self._epoch, watch)
            if new_object_in(lowering.traced_half().out_tree, journal.objects):
                made = journal.take_back()
                if _state(_Reach(narrows=False).nodes(*roots)) == before:
                    return None
                replay(made)  # It drew a number or took an item, and a second trace would get the next one.
            return lowering
        finally:
            if journal.writes():
                self.begin()


def _state(nodes: list[Node]) -> object:
    return {node.head for node in nodes}, random_states()
