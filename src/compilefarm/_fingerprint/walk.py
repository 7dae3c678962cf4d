"""The walk: one pass over everything that a job reaches, giving labelled digests and a number to each object."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from .. import _libraries as libraries
from .._digest import Hasher, digest, digest_parts
from .._errors import summary
from .._reasons import Code, Fallback
from . import packages, recipes
from .graph import Graph
from .narrowing import CannotNarrow
from .nodes import Node


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    parts: dict[str, str]
    # Equal fingerprints list corresponding objects at equal places, in whatever process they were taken.
    objects: list[Any]
    modules: frozenset[str]
    unkeyed: dict[str, str]  # By topic, a digest of what counts only if tracing asks for it.
    narrowed: list[Any]  # The objects of which only some fields count.
    whole: dict[int, Node]  # By id, the objects that it met whole.
    stand_ins: list[Any]  # Objects such as a `Function`, which count as what they hold.
    is_jaxs_own: bool  # It reaches no code of the user's or of a library's, as with an eager operation.


class _Part:
    def __init__(self, name: str, label: str) -> None:
        self.name, self.label, self.hasher, self.count = name, label, Hasher(), 0


def fingerprint(graph: Graph, roots: dict[str, Any]) -> Fingerprint:
    """Raises `Fallback`, naming the object, if the walk meets one that it cannot describe."""
    parts = [_Part(label, label) for label in roots]
    pending = list(zip(roots.values(), parts, strict=True))[::-1]
    # An object met again is hashed as its place within its part, so a change in one part leaves the others alone.
    places: dict[int, bytes] = {}
    names: Counter[str] = Counter()
    objects, modules, narrowed, met, stand_ins = [], set(), [], {}, []
    unkeyed: defaultdict[str, list[str]] = defaultdict(list)
    while pending:
        value, part = pending.pop()
        node = _node(graph, value, part)
        met[id(value)] = node
        if node.value is not value:
            stand_ins.append(value)
        if node.tracked and (place := places.get(id(node))):
            part.hasher.update(place)
            continue
        if node.name is not None:
            names[node.name] += 1
            part.hasher.update(b">")
            part = _Part(f"{node.name}#{names[node.name]}", node.label)
            parts.append(part)
        if node.tracked:
            part.count += 1
            places[id(node)] = f"^{part.name}:{part.count};".encode()
            objects.append(node.numbered if node.value is value else value)
        if node.narrowed:
            narrowed.append(node.narrowed)
        for topic, text in node.unkeyed:
            unkeyed[topic].append(text)
        if node.package:
            modules.add(node.package)
        part.hasher.update(node.head)
        if node.children:
            pending += zip(reversed(node.children), repeat(part))
    installed = {f"the package {top}": graph.identity(top) for top in sorted(set(map(packages.root, modules)))}
    labelled: dict[str, str] = {}
    for part in parts:
        labelled[part.label] = digest(labelled.get(part.label, "") + part.hasher.hexdigest())
    whole = digest_parts({part.name: part.hasher.hexdigest() for part in parts} | installed)
    digests = {topic: digest("\0".join(texts)) for topic, texts in unkeyed.items()}
    is_own = len(parts) == len(roots) and all(
        libraries.is_core(module) or module.startswith(("builtins", "compilefarm")) for module in modules
    )
    return Fingerprint(
        whole, labelled | installed, objects, frozenset(modules), digests, narrowed, met, stand_ins, is_own
    )


def _node(graph: Graph, value: Any, part: _Part) -> Node:
    try:
        return graph.node(value)
    except (Fallback, CannotNarrow):
        raise
    except Exception as error:
        kind = recipes.type_name(value if issubclass(type(value), type) else type(value))
        raise Fallback(Code.NO_FINGERPRINT, f"{part.label} holds a {kind}", summary(error)) from error
