"""Which of the jobs that a request traces here may reuse each other's inner traces."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._errors import ignoring_errors
from .._fingerprint.narrowing import KeyGraph
from .._fingerprint.nodes import Node
from .._guards.writes import Journal
from .._jax import context, objects
from .._steps.values import Request


class _Reach(KeyGraph):
    """Only finds objects, so it hashes no array, and passes over what it cannot describe."""

    def _describe(self, node: Node, value: Any) -> None:
        with ignoring_errors("describing an object"):
            if isinstance(value, np.ndarray) or objects.is_array(value):
                node.tracked = False
            else:
                super()._describe(node, value)

    def objects(self, *roots: Any) -> list[Any]:
        nodes: dict[int, Node] = {}
        pending = list(roots)
        while pending:
            if id(node := self.node(pending.pop())) not in nodes:
                nodes[id(node)] = node
                pending += node.children
        return [node.numbered for node in nodes.values() if node.tracked]


class Epochs:
    """Jobs share an epoch, which can halve their tracing, until one writes something that may outdate a trace."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._epoch, self._calls, self._reach = context.new_epoch(), set[Any](), _Reach(narrows=False)

    @contextlib.contextmanager
    def of(self, request: Request) -> Iterator[tuple[int, Journal]]:
        """A repeated job shares nothing, since both would compile one lowering at once."""
        function = objects.function_of(request.jitted)
        if (id(function), request.signature) in self._calls:
            self.begin()
        self._calls.add((id(function), request.signature))
        journal = Journal(self._reach.objects(function, request.signature))
        try:
            yield self._epoch, journal
        finally:
            if journal.writes():
                self.begin()
