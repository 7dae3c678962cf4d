"""The graph that function keys are taken from. Of an object whose code only reads fields, only those fields count."""

import functools
import types
from typing import Any, NamedTuple

import numpy as np

from .._jax import objects
from . import fields, packages, recipes
from .bindings import ABSENT, Binding, Bindings
from .bytecode import Chain, chains_of, inspects_internals
from .fields import Fields
from .graph import Graph
from .nodes import Node


class CannotNarrow(Exception):
    """The user's code looks into frames, closures or methods, through which any object can escape."""


class Narrowed(NamedTuple):
    """An object of which only these fields count."""

    value: Any
    fields: Fields
    label: str


class _Identity(NamedTuple):
    """Stands for which object it is, and for nothing in it."""

    value: Any


class _Named(NamedTuple):
    label: str
    value: Any


class KeyGraph(Graph):
    def __init__(self, absent: frozenset[str] | None = None, narrows: bool = True) -> None:
        super().__init__(Bindings(absent, with_chains=True))
        self._narrows = narrows
        self._narrowed: dict[tuple[int, frozenset[Chain]], tuple[Any, Any]] = {}
        self._identities: dict[int, _Identity] = {}

    def _use(self, value: Any, chains: frozenset[Chain] | None, label: str) -> Any:
        """What stands for a value to which only these things are done."""
        if not self._narrows or chains is None or () in chains:
            return value
        if (id(value), chains) not in self._narrowed:
            read = fields.read_of(value, chains)
            self._narrowed[id(value), chains] = value, value if read is None else Narrowed(value, read, label)
        return self._narrowed[id(value), chains][1]

    def _identity(self, value: Any) -> _Identity:
        return self._identities.setdefault(id(value), _Identity(value))

    def _describe(self, node: Node, value: Any) -> None:
        kind = type(value)
        if kind is Narrowed:
            self._fields(node, value)
        elif kind is _Identity:
            node.numbered = value.value
            node.add("an object")
        elif kind is _Named:
            node.name, node.label, node.tracked = "field", value.label, False
            node.add(value.value)
        elif value is id or value is hash:
            raise TypeError(f"{value.__name__}() gives other results in a worker")
        elif kind is types.MethodType and type(value.__func__) is types.FunctionType:
            node.tracked = False
            node.add("method", value.__func__, self._use(value.__self__, fields.chains_of_self(value.__func__), "self"))
        elif kind is functools.partial and type(value.func) is types.FunctionType:
            self._partial(node, value)
        elif objects.is_jit(value) and not packages.installed_name(value):
            self._jit(node, value)
        else:
            super()._describe(node, value)
            if issubclass(kind, np.ndarray) and not value.flags.forc:  # NumPy sums in the order of memory.
                node.add(*value.strides)

    def _fields(self, node: Node, narrowed: Narrowed) -> None:
        node.narrowed, is_dict = narrowed, type(narrowed.value) is dict
        node.add("fields", is_dict, self._identity(narrowed.value))
        for name, (value, chains, in_class, _) in narrowed.fields.items():
            label = f"{narrowed.label}[{name!r}]" if is_dict else f"{narrowed.label}.{name}"
            used = ("absent",) if value is ABSENT else (in_class, self._use(value, chains, label))
            node.add(name, _Named(f"`{label}`", used))

    def _partial(self, node: Node, partial: "functools.partial[Any]") -> None:
        function, names = partial.func, partial.func.__code__.co_varnames
        node.add("partial", function)
        for place, value in enumerate(partial.args):
            is_named = place < function.__code__.co_argcount
            node.add(self._argument(function, place, value) if is_named else value)
        for name, value in partial.keywords.items():
            node.add(name, self._argument(function, names.index(name), value) if name in names else value)
        self._attributes(node, vars(partial).items())

    def _argument(self, function: Any, place: int, value: Any) -> Any:
        return self._use(value, fields.chains_of_parameter(function, place), function.__code__.co_varnames[place])

    def _jit(self, node: Node, jitted: Any) -> None:
        function, options, extras = objects.parts_of(jitted)
        # JAX hashes a callable object, prints it, and asks it for names. With no say in those, it is only called.
        is_quiet = not any(recipes.overrides(type(function), name) for name in ("__eq__", "__repr__", "__str__"))
        is_quiet &= not any(name.startswith("__") for name in recipes.attributes(function))
        call: frozenset[Chain] = frozenset([((".", "__call__"),)])
        node.add("jit", self._use(function, call if is_quiet else None, "self"), options)
        self._attributes(node, extras.items())

    def _binding(self, node: Node, binding: Binding) -> None:
        if binding.value is ABSENT or binding.passed_through or binding.unordered:
            return super()._binding(node, binding)
        node.name, node.label = binding.name, binding.label
        # What executed code does with `id` and `hash` is judged in the worker. Under another name it could not be.
        is_judged = binding.home == "builtins" and binding.name in ("id", "hash")
        node.add("variable", None if is_judged else self._use(binding.value, binding.chains, binding.name))

    def _function(self, node: Node, function: types.FunctionType) -> None:
        if (
            self._narrows
            and inspects_internals(function.__code__)
            and not packages.installed_home(function.__globals__)
        ):
            raise CannotNarrow
        super()._function(node, function)

    def _defaults(self, function: types.FunctionType) -> Any:
        defaults = function.__defaults__ or ()
        first = function.__code__.co_argcount - len(defaults)
        return tuple(
            self._argument(function, max(first, 0) + n, v) if first >= 0 else v for n, v in enumerate(defaults)
        )

    def _free_variable(self, function: types.FunctionType, name: str, cell: types.CellType) -> Any:
        try:
            value = cell.cell_contents
        except ValueError:
            return cell
        used = self._use(value, chains_of(function.__code__, name), name)
        return cell if used is value else (self._identity(cell), used)
