"""Any object as a recipe, in the form of `__reduce__`. The walk hashes the recipe and the pickler sends it.

Sharing one description is what makes the key sound: whatever a worker can see of an object has been hashed.
"""

import abc
import collections
import contextvars
import copyreg
import enum
import functools
import gc
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from .. import _libraries as libraries
from .._jax import objects
from . import makers, packages

Recipe = objects.Recipe

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_VALUES = (tuple, frozenset, str, bytes, int, float, complex)
_CONTAINERS = (list, set, dict, collections.OrderedDict)
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_MADE_BY_READING = ("__annotations__", "__annotations_cache__", "__annotate_func__")
_VIEWS: dict[type, Any] = {
    type(method(kind())): method
    for kind in (dict, collections.OrderedDict)
    for method in (kind.keys, kind.values, kind.items)
}
_LOCK = type(threading.Lock())
_SINGLE_DISPATCH = functools.singledispatch(id).__code__  # type: ignore[attr-defined]


def _memoised(function: Any) -> Recipe:
    parameters = function.cache_parameters()
    return makers.memoised, (function.__wrapped__, parameters["maxsize"], parameters["typed"])


def _context_variable(variable: contextvars.ContextVar[Any]) -> Recipe:
    try:
        return makers.context_variable, (variable.name, variable.get())
    except LookupError:
        return makers.context_variable, (variable.name,)


def _forward_reference(reference: Any) -> Recipe:
    return type(reference), (reference.__forward_arg__,)


def _type_variable(variable: Any) -> Recipe:
    try:
        value = (variable.__value__,) if hasattr(variable, "__value__") else ()
    except NameError as error:  # An alias of a name that only type checkers see.
        value = (error.name,)
    return makers.type_variable, (type(variable).__name__, variable.__name__, *value)


def _stream(stream: Any) -> Recipe:
    if stream.closed or not stream.readable():
        return makers.Sink, ()
    raise TypeError("it is open for reading")


# Objects whose state is bookkeeping, or that pickle does not know, by the name of their type.
_RULES: dict[str, Callable[[Any], Recipe]] = {
    "_thread.lock": lambda _: (makers.lock, (False,)),
    "_thread.RLock": lambda _: (makers.lock, (True,)),
    "_io.TextIOWrapper": _stream,
    "_io.BufferedWriter": _stream,
    "_io.FileIO": _stream,
    f"{makers.__name__}.Sink": lambda sink: (makers.Sink, (sink.getvalue(),) if sink.getvalue() else ()),
    "_struct.Struct": lambda layout: (type(layout), (layout.format,)),
    "functools._lru_cache_wrapper": _memoised,
    "_contextvars.ContextVar": _context_variable,
    "weakref.ReferenceType": lambda reference: (weakref.ref, (reference(),)),
    "weakref.WeakKeyDictionary": lambda table: (weakref.WeakKeyDictionary, (), None, None, iter(table.items())),
    "weakref.WeakValueDictionary": lambda table: (weakref.WeakValueDictionary, (), None, None, iter(table.items())),
    "typing.ForwardRef": _forward_reference,
    "annotationlib.ForwardRef": _forward_reference,
    "typing.TypeVar": _type_variable,
    "typing.ParamSpec": _type_variable,
    "typing.TypeVarTuple": _type_variable,
    "typing.TypeAliasType": _type_variable,
}


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_single_dispatch(function: types.FunctionType) -> bool:
    return function.__code__ is _SINGLE_DISPATCH


def is_python_class(cls: type) -> bool:
    """Whether a class adds nothing to its instances but attributes."""
    made_in_c = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not made_in_c


def ambient(value: Any) -> Recipe | None:
    """Objects of which each process has its own. Their use is watched while tracing, not counted in advance."""
    if value is sys.stdout or value is sys.stderr:
        return makers.standard_stream, ("stdout" if value is sys.stdout else "stderr",)
    if value is os.environ:
        return packages.lookup, ("os", "environ")
    if value is random._inst:
        return packages.lookup, ("random", "_inst")
    if type(value).__name__ == "RandomState" and value is packages.lookup("numpy.random.mtrand", "_rand"):
        return packages.lookup, ("numpy.random.mtrand", "_rand")
    return None


def recipe(value: Any) -> Recipe:
    """Raises if the object has state that cannot be read."""
    kind = type(value)
    if kind is types.FunctionType:
        return makers.single_dispatch, (dict(value.registry),)
    if rule := _RULES.get(type_name(kind)):
        return rule(value)
    if factory := libraries.MADE_ANEW.get(type_name(kind)):
        return makers.new, factory
    if isinstance(value, logging.Logger):
        return makers.logger, (value.getEffectiveLevel(), value.disabled, "" if value is logging.root else value.name)
    if found := objects.recipe(value):
        return found
    if kind is types.MethodType:
        return types.MethodType, (value.__func__, value.__self__)
    if kind is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
        raise TypeError("it is native code that no installed package provides")
    if objects.is_primitive(value):
        raise TypeError("its rules are in JAX's tables")
    if isinstance(getattr(kind, "__del__", None), types.FunctionType):
        raise TypeError("a copy's __del__ could release what the original still uses")
    is_users = packages.installed_name(kind) is None and is_python_class(kind)
    reducer = None if is_users else cloudpickle.Pickler.dispatch_table.get(kind)
    if reducer and getattr(reducer, "__module__", None) not in libraries.PASSING_REDUCERS:
        return tuple(reducer(value))
    base, readable, hooked = _layout(kind) if is_users else _installed_layout(kind)
    if readable and (not hooked or (is_users and isinstance(value, enum.Enum))):
        return _as_it_is(value, base)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _as_it_is(value, base) if readable else _by_name(value, reduced)
    return tuple(reduced)


def whole_recipe(value: Any) -> Recipe:
    """As `recipe`, with the attributes that an installed class's pickling hooks would leave out or make anew."""
    if isinstance(value, BaseException):
        vars(value)  # Its recipe shows whether its dict has been made yet.
    if isinstance(value, np.dtype) and value.isbuiltin == 1 and value.char in "qQ":  # It would come back as "l".
        return np.dtype, (value.char,)
    if window := _window(value):
        return window
    found, kind = recipe(value), type(value)
    package = kind.__module__.partition(".")[0]
    # JAX tells the implementations of random keys apart by identity, though they are named tuples.
    if (package, kind.__name__) == ("jax", "PRNGImpl") and (name := packages.variable_holding(value, anywhere=True)):
        return packages.lookup, name
    if (
        found[0] in (makers.blank, makers.new, packages.lookup)
        or not is_python_class(kind)
        or type_name(kind) in _RULES
    ):
        return found
    if (
        libraries.is_core(package)
        or package in sys.stdlib_module_names
        or libraries.is_a_stack(value)
        or isinstance(value, enum.Enum | logging.Logger)
    ):
        return found
    maker, arguments, state, items, pairs, setter = [*found, None, None, None, None][:6]
    kept = state if type(state) is dict else {}
    dropped = {
        name: held
        for name, held in (attributes(value) | slots(value)).items()
        if kept.get(name, kept) is not held and not _is_rightly_dropped(kind, name, held)
    }
    return (maker, arguments, (state, setter, dropped), items, pairs, makers.set_state) if dropped else found


def _window(value: Any) -> Recipe | None:
    """For an object that shows another's contents. Its usual pickle holds them as they are at that moment."""
    kind = type(value)
    if kind is types.MappingProxyType:
        return kind, (real_dict(value),)
    if kind in _VIEWS:
        return _VIEWS[kind], (gc.get_referents(value)[0],)
    if issubclass(kind, np.void) and value.dtype.names:
        return operator.getitem, (np.asarray(value), ())
    return None


def _is_rightly_dropped(kind: type, name: str, held: Any) -> bool:
    """For an attribute that a class's pickling hooks leave out: a cache, a hash of its own, or a link to its owner."""
    if type(held) is weakref.ref:
        return any(_has_hooks(cls) and libraries.is_reviewed(cls.__module__) for cls in kind.__mro__)
    is_a_hash = "hash" in name and (held is None or (type(held) is int and held.bit_length() > 32))
    return is_a_hash or libraries.is_named_as_a_cache(name)


def require_unlocked(value: Any) -> None:
    if type(value) is _LOCK and value.locked():
        raise TypeError("it is held, and a copy would not be")


def overrides(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__ if is_python_class(base))


def class_order(cls: type) -> list[str]:
    return [name for name in class_namespace(cls) if not name.startswith("__")]


def _layout(kind: type) -> tuple[type, bool, bool]:
    """A class's native base, whether we can read that base's state, and whether to trust its pickling hooks."""
    base = next(cls for cls in kind.__mro__ if not is_python_class(cls))
    # The user's hooks may leave out state that tracing reads. Installed code knows its own objects best.
    hooked = any(_has_hooks(cls) and packages.installed_name(cls) for cls in kind.__mro__)
    return base, base in (object, threading.local, *_VALUES, *_CONTAINERS), hooked


_installed_layout: Callable[[type], tuple[type, bool, bool]] = functools.cache(_layout)


def _has_hooks(cls: type) -> bool:
    has_any = is_python_class(cls) and any(hook in vars(cls) for hook in _PICKLING_HOOKS)
    return has_any and type_name(cls) not in libraries.SAVING_HOOKS


def _by_name(value: Any, name: str) -> Recipe:
    if found := packages.variable_holding(value, anywhere=True):
        return packages.lookup, found
    raise TypeError(f"no installed module holds {name}")


def _as_it_is(value: Any, base: Any) -> Recipe:
    kind = type(value)
    if base in _VALUES:
        arguments = (base(base.__iter__(value)),) if base in (tuple, frozenset) else base.__getnewargs__(value)
    else:
        arguments = ()
    contents = None
    if base in _CONTAINERS:
        contents = dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))
    state = base, contents, dict(attributes(value, base)), slots(value)
    return makers.blank, (kind, base, *arguments), state, None, None, makers.fill


def slots(value: Any) -> dict[str, Any]:
    return {
        name: slot.__get__(value)
        for cls in type(value).__mro__
        for name, slot in (vars(cls).items() if "__slots__" in vars(cls) else ())
        if isinstance(slot, types.MemberDescriptorType) and _is_filled(slot, value)
    }


def held_by(memoised: Any) -> list[tuple[Any, Any]]:
    """The arguments and results in an `lru_cache`."""
    size, referents = memoised.cache_info().currsize, gc.get_referents(memoised)
    if memoised.cache_parameters()["maxsize"] is None:
        return next(list(held.items()) for held in referents if type(held) is dict and held is not vars(memoised))
    links = referents[1 : 1 + 3 * size]  # After its own type come a key, a result and a type for each entry.
    return list(zip(links[::3], links[1::3], strict=True))


def real_dict(members: Any) -> Any:
    """The dict behind `vars(cls)`."""
    return gc.get_referents(members)[0] if type(members) is types.MappingProxyType else members


def attributes(value: Any, base: Any = object) -> dict[str, Any]:
    try:
        found: dict[str, Any] = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def _is_filled(slot: Any, value: Any) -> bool:
    try:
        slot.__get__(value)
    except AttributeError:
        return False
    return True


def class_recipe(cls: type) -> Recipe | None:
    """For classes whose metaclass says how to pickle them."""
    reducer = copyreg.dispatch_table.get(type(cls))
    reduced = reducer(cls) if reducer else None
    return tuple(reduced) if isinstance(reduced, tuple) else None


def class_namespace(cls: type) -> dict[str, Any]:
    """A class's own attributes, less those that Python makes or keeps for itself."""
    own = (types.MemberDescriptorType, types.GetSetDescriptorType)
    return {
        name: tuple(sorted(value)) if name == "__static_attributes__" else value  # Python 3.13.0 does not sort it.
        for name, value in vars(cls).items()
        if name not in ("__slotnames__", "_abc_impl", "__firstlineno__", "__classdictcell__")
        and not (isinstance(value, own) and value.__objclass__ in (cls, object))
        and not (name in _MADE_BY_READING and not value)
    }


def singleton_name(value: Any) -> packages.Name | None:
    """The name under which installed code keeps this very object, for objects whose identity may be their meaning."""
    kind = type(value)
    if isinstance(value, _VALUES) or objects.is_value(value) or packages.installed_name(kind) is None:
        return None
    if kind is object or objects.is_primitive(value):
        return packages.variable_holding(value, anywhere=True)
    if not is_python_class(kind) or isinstance(value, logging.Logger | enum.Enum):
        return None
    stateless = kind.__basicsize__ <= _Empty.__basicsize__ and not attributes(value) and not hasattr(kind, "__slots__")
    return packages.variable_holding(value, anywhere=stateless)


class _Empty:
    pass


def virtual_subclasses(cls: type) -> list[type]:
    """The classes given to an abstract class's `register`."""
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return [subclass for reference in references if (subclass := reference())]
