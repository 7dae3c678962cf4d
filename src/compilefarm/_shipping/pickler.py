"""Pickles the user's code by value, with just the globals that it names, and installed code by name."""

import abc
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from .. import _libraries as libraries
from .._fingerprint import annotations, makers, packages, recipes, tables
from .._fingerprint.bindings import ABSENT, MODULE_NOTES, Binding, Bindings
from .._fingerprint.fields import Fields
from .._fingerprint.graph import SETS
from .._fingerprint.walk import Fingerprint
from .._format import PRESENT_NAMES
from .._jax import objects, pytrees
from . import unpickling
from .unpickling import UnpickleContext

_FUNCTION_STATE = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_SEEDED = ("__module__", "__slots__", "__orig_bases__")
_SMALL_BUFFER, _LARGEST_GAPS = 1 << 16, 1 << 28  # Bytes.


Narrowing = dict[int, Fields]  # By id, the objects of which only these fields travel.


def narrowing(fingerprints: Sequence[Fingerprint]) -> Narrowing:
    """An object travels whole if one of the walks met it whole."""
    found: Narrowing = {}
    for narrowed in (narrowed for fingerprint in fingerprints for narrowed in fingerprint.narrowed):
        found[id(narrowed.value)] = found.get(id(narrowed.value), {}) | narrowed.fields
    for fingerprint in fingerprints if found else ():
        for place in fingerprint.whole:
            found.pop(place, None)
    return found


class _Recipe:
    """Pickles as the result of a call."""

    def __init__(self, *recipe: Any) -> None:
        self.recipe = recipe


class SetAside:
    """Collects a pickle's large buffers. Given `copies`, it copies each once, however many pickles hold it."""

    def __init__(self, copies: dict[tuple[int, int], Any] | None) -> None:
        self.buffers: list[Any] = []
        self._copies = copies

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        view: Any = buffer.raw()
        if view.nbytes < _SMALL_BUFFER:
            return True
        if self._copies is not None:
            where = np.frombuffer(view, np.uint8).ctypes.data, view.nbytes
            if where not in self._copies:
                self._copies[where] = view, bytes(view)  # The view keeps the address from being used again.
            view = self._copies[where][1]
        self.buffers.append(view)
        return False


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """With `known`, those objects are written as their places in that list, for a reader that has its own."""

    def __init__(
        self,
        file: io.BytesIO,
        bindings: Bindings,
        known: Sequence[Any] | None = None,
        buffers: Callable[[pickle.PickleBuffer], Any] | None = None,
        narrowed: Narrowing | None = None,
        packed: dict[int, bytes] | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers)
        self._bindings = bindings
        self._is_reply, self._sets_aside = known is not None, buffers is not None
        self._places: dict[int, Any] = {}
        for place, value in enumerate(known or ()):
            self._places[id(value)] = place
            if type(value) is types.FunctionType:
                self._places.setdefault(id(value.__globals__), ("globals", place))
        self._stand_ins: dict[int, tuple[Any, _Recipe]] = {}
        self._unsent: list[Binding] = []
        self._narrowed, self._tables = narrowed or {}, packed or {}
        self._unfilled: list[_Recipe] = []
        self._sent: set[Binding] = set()

    def dump_with_globals(self, value: Any) -> None:
        """Globals follow the value, in rounds. That keeps the recursion shallow, and most cycles out of it."""
        self.dump(value)
        while self._unsent or self._unfilled:
            bindings = [binding for binding in dict.fromkeys(self._unsent) if binding not in self._sent]
            fillings, self._unsent, self._unfilled = self._unfilled, [], []
            self._sent.update(bindings)
            self.dump(fillings + [recipe for binding in bindings if (recipe := self._binding(binding))])
        self.dump(None)

    def persistent_id(self, value: Any) -> Any:
        place = self._places.get(identity := id(value))  # Once, since each `id` runs a worker's audit hook.
        if place is None and identity in self._narrowed:
            return ("value", self._stand_in(value))
        if identity in self._tables:
            recipe = _Recipe(tables.unpacked, (self._tables[identity],))
            return ("value", self._stand_ins.setdefault(identity, (value, recipe))[1])
        if place is not None or type(value) not in SETS or not value:
            return place
        # Pickle asks about sets in no other way.
        if identity not in self._stand_ins:
            recipe = _Recipe(makers.ordered_set, (isinstance(value, frozenset), list(value)))
            self._stand_ins[identity] = value, recipe
        return ("value", self._stand_ins[identity][1])

    def _stand_in(self, value: Any) -> _Recipe:
        """Its methods come with it, as JAX looks at a callable at once. Its other fields follow."""
        if id(value) not in self._stand_ins:
            fields = self._narrowed[id(value)]
            members = {name: field.value for name, field in fields.items() if field.in_class}
            own = {
                name: field.value for name, field in fields.items() if not field.in_class and field.value is not ABSENT
            }
            name = (
                None if type(value) is dict else getattr(value if type(value) is type else type(value), "__name__", "")
            )
            recipe = _Recipe(unpickling.make_stand_in, (name, members))
            self._stand_ins[id(value)] = value, recipe
            self._unfilled.append(_Recipe(unpickling.fill_stand_in, (recipe, own)))
        return self._stand_ins[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Recipe:
            return value.recipe
        if kind is np.ndarray and _keeps_its_strides(value):
            return unpickling.make_strided, (np.ascontiguousarray(value), value.strides)
        if kind is np.ndarray:
            return _as_bytes(value) if self._sets_aside and _stays_in_band(value) else NotImplemented
        if kind is types.CodeType:  # Some versions of cloudpickle drop the file, which tracebacks and profiles need.
            return unpickling.make_code, (_Recipe(*self.dispatch_table[kind](value)), value.co_filename)
        if kind is types.CellType:
            return self._cell(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if attribute := libraries.STANDS_FOR.get(recipes.type_name(kind)):
            return makers.same, (getattr(value, attribute),)
        is_code = kind is types.FunctionType or isinstance(value, type)
        if callable(value) and (name := packages.installed_name(value)):
            is_where_it_says = value is packages.lookup or (is_code and name == (value.__module__, value.__qualname__))
            return NotImplemented if is_where_it_says else (packages.lookup, name)
        if (
            is_code
            and self._is_reply
            and (name := _own_name(value))
            and not isinstance(sys.modules[name[0]], unpickling.Stub)
        ):
            return packages.lookup, name  # From a module that tracing imported.
        if isinstance(value, type):
            return self._class(value)
        if kind is types.FunctionType and not recipes.is_single_dispatch(value):
            return self._function(value)
        if recipe := recipes.ambient(value):
            return recipe
        if name := recipes.singleton_name(value):
            return packages.lookup, name
        if self._is_reply and (recipe := objects.recorded(value)):
            return recipe
        if objects.is_jit(value):
            function, options, extras = objects.parts_of(value)
            return objects.make_jit, (function, options), extras or None, None, None, objects.set_attributes
        return recipes.whole_recipe(value)

    def _binding(self, binding: Binding) -> _Recipe | None:
        if binding.value is ABSENT:
            return None
        value = self._namespace(packages.namespace(binding.value)) if binding.passed_through else binding.value
        if binding.owner is None:
            return value if binding.passed_through else None
        return _Recipe(unpickling.bind, (self._namespace(binding.owner), binding.name, value))

    def _namespace(self, namespace: dict[str, Any]) -> Any:
        """What stands for a namespace: the module that it belongs to, imported or made as a stub."""
        if id(namespace) not in self._stand_ins:
            name = packages.module_of(namespace)
            if name and (self._is_reply or packages.is_installed(name)):
                recipe = _Recipe(importlib.import_module, (name,))
            else:
                notes = {note: namespace[note] for note in MODULE_NOTES if note in namespace}
                if "__path__" in notes:
                    notes["__path__"] = list(notes["__path__"])
                recipe = _Recipe(unpickling.make_module, (notes, tuple(namespace), name is not None))
            self._stand_ins[id(namespace)] = namespace, recipe
        return self._stand_ins[id(namespace)][1]

    def _module(self, module: types.ModuleType) -> Any:
        namespace = packages.namespace(module)
        recipe = self._namespace(namespace)
        if recipe.recipe[0] is unpickling.make_module:
            self._unsent += self._bindings.of_namespace(namespace)
        return makers.same, (recipe,)

    def _cell(self, cell: types.CellType) -> Any:
        try:
            return unpickling.make_cell, (), (cell.cell_contents,), None, None, unpickling.fill_cell
        except ValueError:
            return unpickling.make_cell, ()

    def _function(self, function: types.FunctionType) -> Any:
        state = {name: getattr(function, name) for name in _FUNCTION_STATE}
        home = (
            function.__globals__ if id(function.__globals__) in self._places else self._namespace(function.__globals__)
        )
        if isinstance(home, _Recipe) and home.recipe[0] is unpickling.make_module:
            self._unsent += self._bindings.of_function(function)
            state |= annotations.of_function(function)
        arguments = function.__code__, home, function.__name__, annotations.closure(function), _own_name(function)
        return unpickling.make_function, arguments, (state, dict(vars(function))), None, None, unpickling.fill_function

    def _class(self, cls: type) -> Any:
        if recipe := recipes.class_recipe(cls):
            return recipe
        # An installed class can give a name that it is not found under. A copy would fail its `isinstance` checks.
        if name := packages.variable_holding(cls, anywhere=packages.is_installed(str(cls.__module__))):
            return packages.lookup, name
        if not recipes.is_python_class(cls):
            return super().reducer_override(cls)
        namespace = recipes.class_namespace(cls)
        seed = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        seed |= {name: namespace[name] for name in _SEEDED if name in namespace}
        fields = {
            name: (field.type, {key: item for key, item in field.metadata.items() if isinstance(item, bool)})
            for name, field in namespace.get("__dataclass_fields__", {}).items()
            if not any(getattr(base, "__dataclass_fields__", {}).get(name) is field for base in cls.__mro__[1:])
        }
        subclasses = recipes.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else []
        state = namespace, pytrees.registration(cls), subclasses
        arguments = type(cls), cls.__name__, cls.__bases__, seed, fields, _own_name(cls)
        return unpickling.make_class, arguments, state, None, None, unpickling.fill_class


def _keeps_its_strides(array: np.ndarray[Any, Any]) -> bool:
    """A view with very large gaps is sent without them. A worker's fingerprint then differs, so its job goes local."""
    if array.flags.forc or array.dtype.hasobject:
        return False
    low, high = np.lib.array_utils.byte_bounds(array)
    return high - low <= array.nbytes + _LARGEST_GAPS


def _stays_in_band(array: np.ndarray[Any, Any]) -> bool:
    """Whether this is a large array that NumPy would copy into the pickle: a strided one, or one of bfloat16."""
    is_usual = array.flags.forc and array.dtype.isbuiltin == 1
    return array.nbytes >= _SMALL_BUFFER and not array.dtype.hasobject and not is_usual


def _as_bytes(array: np.ndarray[Any, Any]) -> Any:
    order: Any = "F" if array.flags.fnc else "C"
    return unpickling.make_array, (np.ravel(array, order).view(np.uint8), array.dtype, array.shape, order)


def goes_by_name(value: Any) -> bool:
    """Whether a worker's answer only names this, if it is from a module that tracing imported."""
    is_code = issubclass(type(value), types.FunctionType | type)
    return issubclass(type(value), types.ModuleType) or (is_code and _own_name(value) is not None)


def _own_name(value: Any) -> packages.Name | None:
    """Where a function or class can be found in this process, if it is defined at the top of a module."""
    found: Any = sys.modules.get(value.__module__)
    for attribute in value.__qualname__.split("."):
        found = recipes.attributes(found, type if isinstance(found, type) else object).get(attribute)
    return (value.__module__, value.__qualname__) if found is value else None


class Unpickler(pickle.Unpickler):
    """It knows where our own stored names have moved to."""

    known: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        module, name = PRESENT_NAMES.get((module, name), (module, name))
        found = vars(held).get(name) if type(held := sys.modules.get(module)) is types.ModuleType else None
        return super().find_class(module, name) if found is None else found  # Going through `import` is slow.

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self.known[reference]
        kind, value = reference
        return self.known[value].__globals__ if kind == "globals" else value


def dumps(
    value: Any,
    bindings: Bindings | None = None,
    known: Sequence[Any] | None = None,
    buffers: Any = None,
    narrowed: Narrowing | None = None,
    packed: dict[int, bytes] | None = None,
) -> bytes:
    file = io.BytesIO()
    Pickler(file, bindings or Bindings(), known, buffers, narrowed, packed).dump_with_globals(value)
    return file.getvalue()


def loads(
    data: bytes, how: UnpickleContext | None = None, known: Sequence[Any] = (), buffers: Sequence[Any] = ()
) -> Any:
    how = how or UnpickleContext()
    unpickler = Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.known = known
    token = unpickling.current.set(how)
    try:
        value = unpickler.load()
        while unpickler.load() is not None:
            pass
    finally:
        unpickling.current.reset(token)
    for stub in how.stubs:
        unpickling.restore_order(stub)
    return value
