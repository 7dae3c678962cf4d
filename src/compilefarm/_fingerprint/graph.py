"""Live objects as a graph of nodes. Each object is described once, however many jobs reach it."""

import abc
import collections.abc
import copyreg
import enum
import functools
import numbers
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _libraries as libraries
from .._digest import Hasher, digest_bytes
from .._jax import objects, pytrees
from .._jax.signature import Leaf, Signature
from . import annotations, makers, packages, recipes, tables
from .bindings import ABSENT, Binding, Bindings
from .bytecode import bare_digest, code_digest, nested
from .nodes import ATOMS, Node

# What a key leaves out, and what becomes a guard if tracing asks for it.
DOCS, ORDER, REDUCERS = "docstrings", "the order of attributes", "what copyreg holds for a class"
MODULES, FILES, LINES = "the name of a module", "the path of a source file", "a line number"
# A class can be registered with these, and `isinstance` then says so.
ABSTRACT = (numbers.Integral, numbers.Real, numbers.Number, collections.abc.Mapping, collections.abc.Sequence)
_USUAL_DTYPES = frozenset(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD")
SETS: dict[type, str] = {
    set: "set",
    frozenset: "frozenset",
    makers.OrderedSet: "set",
    makers.OrderedFrozenSet: "frozenset",
}
# Python makes and merges objects of these types as it likes, so their identity means nothing.
WITHOUT_IDENTITY = (
    *(tuple, frozenset, range, slice, np.dtype, np.generic),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.GenericAlias, types.UnionType),
)


class Unordered:
    """A set whose order cannot matter."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = sorted(items, key=_rough_order)


def _rough_order(item: Any) -> bytes:
    """Any order would be sound. One that is the same in every process makes for more hits."""
    if isinstance(item, tuple):
        return b"".join(map(_rough_order, item))
    name = item.name if isinstance(item, enum.Enum) else getattr(item, "__qualname__", None) if callable(item) else item
    return ATOMS[type(name)](name) if type(name) in ATOMS else b""


def _unordered(value: Any) -> Any:
    return Unordered(value) if type(value) in SETS else value


def _spell_leaf(leaf: Leaf) -> Any:
    """Most need no node."""
    is_usual = leaf.sharding is leaf.layout is leaf.aval is None and type(leaf.dtype) in _USUAL_DTYPES
    return (leaf.dtype.str, leaf.weak_type, leaf.shape) if is_usual else leaf


class Graph:
    """A snapshot of the objects described so far. Make a new one whenever they may have changed."""

    def __init__(self, bindings: Bindings | None = None) -> None:
        self.bindings = bindings or Bindings()
        self._nodes: dict[int, Node] = {}
        self.identity = functools.cache(packages.identity)
        self.installed: list[Any] = []  # The installed functions, classes and escaped modules that it has met.
        self._cells: dict[int, tuple[str, bool]] = {}
        self.tables: dict[int, bytes] = {}  # Packed, by id. The nodes keep them alive.

    def node(self, value: Any) -> Node:
        node = self._nodes.get(id(value))
        if node is None:
            if callable(value) and (attribute := libraries.STANDS_FOR.get(recipes.type_name(type(value)))):
                return self.node(getattr(value, attribute))
            node = Node(value)
            self._describe(node, value)
            node.head = b"=" + digest_bytes(b"".join(node.content))
            self._nodes[id(value)] = node
        return node

    def has_met(self, value: Any) -> bool:
        return id(value) in self._nodes

    def _describe(self, node: Node, value: Any) -> None:
        kind = type(value)
        if kind is Signature:
            node.tracked = False
            node.add("signature", value.tree, value.statics, *map(_spell_leaf, value.leaves))
        elif table := tables.packed(value):
            node.tracked, self.tables[id(value)] = kind is not tuple, table
            node.add("table", digest_bytes(table))
        elif kind is property:
            node.add("property", value.fget, value.fset, value.fdel)
        elif kind is types.FunctionType and (parts := libraries.generated_from(value)) is not None:
            node.add("generated", *parts)
            self._attributes(node, vars(value).items())
        else:
            self._describe_by_kind(node, value)

    def _describe_by_kind(self, node: Node, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS or kind is tuple or kind is list:
            node.tracked = kind is list
            node.add(kind.__name__, *((value,) if kind in ATOMS else value))
        elif kind is dict:
            self._dict(node, value)
        elif kind is functools.partial:
            node.add("partial", value.func, value.args)
            node.add_items(value.keywords.items())
            self._attributes(node, vars(value).items())
        elif kind is Binding:
            self._binding(node, value)
        elif kind is Leaf and value.sharding is value.aval is None and isinstance(value.dtype, np.dtype):
            node.tracked = False
            node.add("leaf", value.dtype, value.weak_type, *value.shape)
        elif kind in SETS or kind is Unordered:
            node.tracked = SETS.get(kind) == "set"
            node.add(SETS.get(kind, "unordered"), *(value.items if kind is Unordered else value))
        elif kind is types.CellType:
            self._cell(node, value)
        elif kind is types.CodeType:
            node.tracked = False
            node.add("code", code_digest(value))
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._array(node, value)
        elif isinstance(value, types.ModuleType):
            self._module(node, value)
        elif callable(value) and (name := packages.installed_name(value)):
            self._installed(node, value, name)
        elif isinstance(value, type):
            self._class(node, value)
        elif kind is types.FunctionType and not recipes.is_single_dispatch(value):
            self._function(node, value)
        else:
            self._instance(node, value)

    def _dict(self, node: Node, value: dict[Any, Any]) -> None:
        if value is sys.modules:
            raise TypeError("it holds every module")
        if not all(type(key) in ATOMS or key in value for key in value):
            raise TypeError("the hash of one of its keys has changed")
        node.add_items(value.items())

    def _binding(self, node: Node, binding: Binding) -> None:
        node.name, node.label = binding.name, binding.label
        if binding.value is ABSENT:
            node.add("absent")
            if not binding.home and packages.is_installed(binding.name):
                node.package = binding.name
        elif binding.passed_through:
            node.package = packages.installed_home(packages.namespace(binding.value))
            node.add("module", node.package, *packages.users_class_of(binding.value))
        else:
            node.add("variable", _unordered(binding.value) if binding.unordered else binding.value)

    def _cell(self, node: Node, cell: types.CellType) -> None:
        label, unordered = self._cells.get(id(cell), ("", False))
        if label:
            node.name, node.label = "cell", label
        try:
            node.add("cell", _unordered(cell.cell_contents) if unordered else cell.cell_contents)
        except ValueError:
            node.add("empty cell")

    def _array(self, node: Node, array: np.ndarray[Any, Any]) -> None:
        fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        node.add("array", array.dtype, fortran, *array.shape)
        array = array.T if fortran else array
        pieces: Any = [array]
        if not array.flags.c_contiguous:
            pieces = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=1 << 18)
        hasher = Hasher()
        for piece in pieces if array.nbytes else ():
            hasher.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        node.add(hasher.digest())

    def _module(self, node: Node, module: types.ModuleType) -> None:
        namespace = packages.namespace(module)
        node.package = packages.installed_home(namespace)
        self.installed += [module] * bool(node.package)
        node.add("module", node.package, *(() if node.package else self.bindings.of_namespace(namespace)))
        node.add(*packages.users_class_of(module))

    def _installed(self, node: Node, value: Any, name: packages.Name) -> None:
        node.package, node.tracked = name[0], False
        self.installed.append(value)
        node.add("installed", *name, len(packages.layers(value)))
        if isinstance(value, type) and name[0].startswith("compilefarm._"):
            node.add(False)
        elif isinstance(value, type):
            # What the user has added to an installed class. A worker's copy lacks it, so such a job goes local.
            patches = [member for cls in value.__mro__ if recipes.is_python_class(cls) for member in vars(cls).values()]
            node.add(
                pytrees.is_node(value), *filter(packages.is_users_function, [*patches, *pytrees.functions_of(value)])
            )
            node.tracked = bool(node.children)

    def _class(self, node: Node, cls: type) -> None:
        if recipe := recipes.class_recipe(cls):
            node.add("recipe", *recipe)
            return
        if not recipes.is_python_class(cls):
            if not packages.is_installed(cls.__module__):
                raise TypeError("it is native code that no installed package provides")
            node.package = cls.__module__
            node.add("native class", recipes.type_name(cls))
            return
        node.name, node.label = cls.__qualname__, f"class `{cls.__qualname__}`"
        namespace = recipes.class_namespace(cls)
        if "__dataclass_fields__" in namespace:  # Its generated docstring can hold an address.
            namespace.pop("__doc__", None)
        node.add("class", cls.__name__, type(cls), cls.__bases__, pytrees.registration(cls))
        self._attributes(
            node,
            (
                (name, _unordered(value) if name.startswith("__") else value)
                for name, value in sorted(namespace.items(), key=operator.itemgetter(0))
            ),
        )
        if isinstance(cls, abc.ABCMeta):
            node.add(Unordered(recipes.virtual_subclasses(cls)))
        self._class_notes(node, cls)

    def _class_notes(self, node: Node, cls: type) -> None:
        node.add(*(issubclass(cls, abstract) for abstract in ABSTRACT))
        file = packages.namespace(sys.modules.get(cls.__module__, sys)).get("__file__")
        order, has_reducer = " ".join(recipes.class_order(cls)), str(cls in copyreg.dispatch_table)
        node.unkeyed += [(ORDER, order), (MODULES, str(cls.__module__)), (FILES, str(file)), (REDUCERS, has_reducer)]

    def _function(self, node: Node, function: types.FunctionType) -> None:
        code, home = function.__code__, packages.installed_home(function.__globals__)
        node.package = home
        node.add("function", home)
        self._code(node, code) if home is None else node.add(code_digest(code))
        node.add(function.__name__, function.__qualname__)
        closure = annotations.closure(function)
        for name, cell in zip(code.co_freevars, closure or (), strict=True):
            label = "" if home else f"`{name}` in the closure of `{function.__qualname__}`"
            self._cells.setdefault(id(cell), (label, home is not None and home.startswith("jax.")))
        if closure and home is None:
            closure = tuple(map(functools.partial(self._free_variable, function), code.co_freevars, closure))
        node.add(function.__defaults__ if home else self._defaults(function), closure)
        node.add_items((function.__kwdefaults__ or {}).items())
        self._attributes(node, vars(function).items())
        if home is None:
            node.name, node.label = code.co_qualname, f"the code or defaults of `{code.co_qualname}`"
            notes = annotations.of_function(function)
            node.add_items(notes.get("__annotations__", notes).items())
            # A pickle may keep the receiver's classes, whose annotations then share no variable with its functions.
            bindings = Bindings() if code.co_name == "__annotate__" else self.bindings
            self._docstring(node, function.__doc__)
            node.add(*bindings.of_function(function))
            node.unkeyed.append((MODULES, str(function.__module__)))
            if any("__subclasses__" in body.co_names for body in nested(code)):
                raise TypeError("it looks for subclasses, which may be defined anywhere")

    def _code(self, node: Node, code: types.CodeType) -> None:
        node.add(bare_digest(code))
        lines = f"{code.co_firstlineno} {[body.co_linetable for body in nested(code)]}"
        node.unkeyed += [(DOCS, code_digest(code)), (FILES, code.co_filename), (LINES, lines)]

    def _docstring(self, node: Node, text: Any) -> None:
        node.unkeyed.append((DOCS, repr(text))) if text is None or type(text) is str else node.add(text)

    def _defaults(self, function: types.FunctionType) -> Any:
        return function.__defaults__

    def _free_variable(self, function: types.FunctionType, name: str, cell: types.CellType) -> Any:
        return cell

    def _attributes(self, node: Node, items: Iterable[tuple[Any, Any]]) -> None:
        found = dict(items)
        self._docstring(node, found.pop("__doc__", None))
        node.add_items(found.items())

    def _recipe(self, node: Node, value: Any) -> recipes.Recipe:
        """It also covers what an installed class's pickling hooks leave out."""
        recipe = recipes.whole_recipe(value)
        recipes.require_unlocked(value)
        if isinstance(value, BaseException) and (value.__traceback__ or value.__cause__ or value.__context__):
            raise TypeError("a copy would lack its traceback and its cause")
        if isinstance(value, np.ndarray):  # A masked array's pickle does not say whether its mask is hard.
            node.add(getattr(value, "hardmask", None))
        if recipe[0] is makers.blank:
            _, _, attributes, slots = recipe[2]
            if "__doc__" in attributes:  # As wrappers copy it.
                self._docstring(node, attributes.pop("__doc__"))
            if packages.installed_name(type(value)):  # A hash that it keeps follows this process's hash seed.
                attributes.pop("_hash", None), slots.pop("_hash", None)
        return recipe

    def _instance(self, node: Node, value: Any) -> None:
        if recipe := recipes.ambient(value):
            node.tracked = False
            node.add("ambient", *recipe[1])
            return
        if name := recipes.singleton_name(value):
            node.package = name[0]
            node.add("singleton", *name)
            if objects.is_primitive(value):
                return
        self._by_recipe(node, value)

    def _by_recipe(self, node: Node, value: Any) -> None:
        maker, arguments, *rest = self._recipe(node, value)
        state, items, pairs, setter = [*rest, None, None, None, None][:4]
        if maker is makers.logger:  # Its name is usually a module's.
            arguments = arguments[:2]
        elif objects.is_value(value):
            arguments = _without_set_order(arguments)
        is_value = isinstance(value, WITHOUT_IDENTITY) or objects.is_value(value) or type(value).__module__ == "typing"
        node.tracked = not is_value or (isinstance(value, tuple) and bool(recipes.attributes(value)))
        node.add("recipe", maker, arguments, state, setter, tuple(items or ()), tuple(pairs or ()))
        kind = type(value)
        if maker is not makers.blank and recipes.is_python_class(kind) and not packages.installed_name(kind):
            # A subclass of the user's may hold more than its installed base knows to pickle.
            node.add(kind)
            node.add_items(recipes.attributes(value).items())


def _without_set_order(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_set_order(item) for key, item in value.items()}
    return tuple(map(_without_set_order, value)) if type(value) is tuple else _unordered(value)
