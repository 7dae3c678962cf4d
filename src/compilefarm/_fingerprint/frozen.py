"""The graph whose fingerprints stored pickles hold, told by how it differs from the live one.

It must give the same digests and the same order of objects for ever. The tests open each release's pickles to see that
it does, so a change to the live graph that moves them needs an override here.
"""

import types
from collections.abc import Iterable
from typing import Any

from . import recipes
from .bindings import Bindings
from .bytecode import code_digest
from .graph import Graph
from .nodes import Node


class PickleGraph(Graph):
    def __init__(self) -> None:
        super().__init__(Bindings(follow_imports=False))  # What a function imports as it runs is not in its pickle.

    def _describe(self, node: Node, value: Any) -> None:
        self._describe_by_kind(node, value)

    def _class_notes(self, node: Node, cls: type) -> None:
        pass

    def _code(self, node: Node, code: types.CodeType) -> None:
        node.add(code_digest(code))

    def _docstring(self, node: Node, text: Any) -> None:
        node.add(text)

    def _attributes(self, node: Node, items: Iterable[tuple[Any, Any]]) -> None:
        node.add_items(items)

    def _recipe(self, node: Node, value: Any) -> recipes.Recipe:
        return recipes.recipe(value)
