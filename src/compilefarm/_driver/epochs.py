"""Which of the jobs that a request traces here may reuse each other's inner traces."""

import contextlib
import os
from typing import Any

import numpy as np

from .._errors import ignoring_errors
from .._fingerprint.graph import Graph
from .._fingerprint.narrowing import KeyGraph
from .._fingerprint.nodes import Node
from .._fingerprint.walk import fingerprint
from .._guards.inner import is_any_among
from .._guards.outside import random_states
from .._guards.writes import Journal, Write, replay
from .._jax import context, objects
from .._jax.program import Lowering
from .._reasons import Fallback
from .._steps.trace import computes_alike, new_object_in, trace_request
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

    def trace(self, request: Request, watch: Stopwatch, is_shared: bool) -> Lowering:
        """A first trace, or JAX's own if the program's other calls must share it and it is not outdated.

        They must share it if `is_shared` says so, or if the result turns out to hold a new object.
        """
        roots = function, _ = objects.function_of(request.jitted), request.signature
        if (id(function), request.signature) in self._calls:  # Both jobs would compile one lowering at once.
            self.begin()
        self._calls.add((id(function), request.signature))
        nodes = self._reach.nodes(*roots)
        before, journal = _state(nodes), Journal([node.numbered for node in nodes if node.tracked])
        try:
            is_own = is_shared and not is_any_among(context.traced_functions(), [function, *journal.objects])
            first: Lowering = trace_request(request, None if is_own else self._epoch, watch)
            if is_own or not ((is_new := new_object_in(first.traced_half().out_tree, journal.objects)) or is_shared):
                return first
            made = journal.take_back()
            # If it drew a number or took an item, a second trace would get the next one.
            if _state(_Reach(narrows=False).nodes(*roots)) == before:
                own: Lowering = trace_request(request, None, watch)
                if _are_alike(first, own) and (is_new or _places(journal.writes()) == _places(made)):
                    return own
                journal.take_back()
            replay(made)
            return first
        finally:
            if journal.writes():
                self.begin()


def _state(nodes: list[Node]) -> object:
    return {node.head for node in nodes}, random_states()


def _places(writes: list[Write]) -> list[tuple[int, str]]:
    return [(id(write.target), write.kind) for write in writes]


def _are_alike(*lowerings: Lowering) -> bool:
    """Whether they give the same results. New objects count by what they hold, such as an optimizer's rate."""
    with contextlib.suppress(Fallback):
        halves = [each.traced_half() for each in lowerings]
        trees = {fingerprint(Graph(), {"its result": half.out_tree}).digest for half in halves}
        return len(trees) == len({each.module_digest() for each in lowerings}) == 1 and computes_alike(*halves)
    return False
