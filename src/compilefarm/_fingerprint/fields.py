"""Objects that count only by the fields that are read, as `args.rate` or `config["rate"]`.

That is sound while the object does not escape: all that any code does with it is to take a field of a fixed name. Its
methods and properties are followed to see what they do with `self`. A worker gets a stand-in with just those fields.
"""

import collections
import functools
import sys
import types
from collections.abc import Container
from typing import Any, NamedTuple

from . import packages, recipes
from .bindings import ABSENT
from .bytecode import ITEM, STORE, Chain, chains_of

_PLAIN_LOOKUP: Any = tuple(kind.__getattribute__ for kind in (object, tuple, types.SimpleNamespace))
_TUPLE_FIELD = type(collections.namedtuple("Sample", "field").field)  # type: ignore[attr-defined]


class Field(NamedTuple):
    value: Any
    chains: frozenset[Chain]  # What is done with the value.
    in_class: bool = False  # It is a method or a property.
    is_inherited: bool = False  # It is data that a class holds.


Fields = dict[Any, Field]


class _Escapes(Exception):
    pass


def read_of(value: Any, chains: frozenset[Chain]) -> Fields | None:
    """The fields that these chains reach, or None if the object has to count whole."""
    if () in chains or not _may_have_a_stand_in(value):
        return None
    found: Fields = {}
    waiting, seen = list(chains), set(chains)
    try:
        for chain in waiting:
            if not chain:
                raise _Escapes
            (how, name), rest = chain[0], chain[1:]
            field, of_self = _item(value, how, name) if type(value) is dict else _attribute(value, how, name)
            if isinstance(field.value, types.FunctionType) and field.in_class and rest:  # Such as `.__self__`.
                raise _Escapes
            rests = found[name].chains if name in found else frozenset()
            found[name] = field._replace(chains=rests | {() if field.in_class else rest})
            waiting += of_self - seen
            seen |= of_self
    except _Escapes:
        return None
    return dict(sorted(found.items(), key=lambda item: repr(item[0])))


def could_be_outdated(value: Any, read: Fields, whole: Container[int]) -> bool:
    """A stand-in copies what its classes hold, so it would miss a write to one of them that travels whole."""
    classes = (value if type(value) is type else type(value)).__mro__
    is_exposed = any(id(cls) in whole and recipes.is_python_class(cls) for cls in classes)
    return is_exposed and id(value) not in whole and any(field.is_inherited for field in read.values())


def _may_have_a_stand_in(value: Any) -> bool:
    kind = type(value)
    if kind is type:
        return not packages.installed_name(value) and recipes.is_python_class(value)
    if kind is dict or kind is types.SimpleNamespace:
        return value is not sys.modules
    is_simple = recipes.is_python_class(kind) and kind.__getattribute__ in _PLAIN_LOOKUP and not issubclass(kind, type)
    return is_simple and not recipes.singleton_name(value)


def _item(mapping: dict[Any, Any], how: str, key: Any) -> tuple[Field, frozenset[Chain]]:
    if not how.startswith(ITEM):
        raise _Escapes
    return Field(mapping.get(key, ABSENT), frozenset()), frozenset()


def _attribute(value: Any, how: str, name: Any) -> tuple[Field, frozenset[Chain]]:
    """Python's own rules for looking an attribute up, without running any code."""
    if how.startswith(ITEM):
        raise _Escapes
    is_class = type(value) is type
    member = _member(value if is_class else type(value), name)
    if how == STORE and (is_class or not _takes_stores(value, member)):
        raise _Escapes
    found = ABSENT if is_class else recipes.attributes(value).get(name, ABSENT)
    if is_class:
        if hasattr(type(member), "__get__") or hasattr(type, name):
            raise _Escapes
        found = member
    elif type(member) is property:
        accessors = [member.fget, member.fset, member.fdel]
        return Field(member, frozenset(), True), frozenset().union(*map(chains_of_self, filter(None, accessors)))
    elif type(member) is types.MemberDescriptorType or type(member) is _TUPLE_FIELD:
        found = (
            getattr(value, name, ABSENT) if _member(type(value), "__getattr__") is ABSENT else _filled(member, value)
        )
    elif found is not ABSENT and hasattr(type(member), "__set__"):
        raise _Escapes
    elif found is ABSENT and type(member) in (types.FunctionType, functools.cached_property, staticmethod):
        function = getattr(member, "func", member)
        return Field(member, frozenset(), True), frozenset() if type(member) is staticmethod else chains_of_self(
            function
        )
    elif found is ABSENT:
        is_computed = hasattr(type(member), "__get__") or (member is ABSENT and _has_a_fallback(value))
        if is_computed:
            raise _Escapes
        return Field(member, frozenset(), is_inherited=True), frozenset()
    return Field(found, frozenset(), is_inherited=is_class), frozenset()


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def _filled(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        raise _Escapes from None


def _has_a_fallback(value: Any) -> bool:
    return _member(type(value), "__getattr__") is not ABSENT


def _takes_stores(value: Any, member: Any) -> bool:
    is_stock = (
        type(_member(type(value), "__setattr__"))
        is type(_member(type(value), "__delattr__"))
        is types.WrapperDescriptorType
    )
    has_room = type(member) in (types.MemberDescriptorType, property) or _member(type(value), "__dict__") is not ABSENT
    return is_stock and has_room and type(member) is not _TUPLE_FIELD


def chains_of_self(function: Any) -> frozenset[Chain]:
    return chains_of_parameter(function, 0)


def chains_of_parameter(function: Any, place: int) -> frozenset[Chain]:
    """What a function does with one of its parameters. Installed code may do anything."""
    is_users = type(function) is types.FunctionType and not packages.installed_home(function.__globals__)
    if not is_users or place >= function.__code__.co_argcount + function.__code__.co_kwonlyargcount * (place > 0):
        return frozenset([()])
    return chains_of(function.__code__, function.__code__.co_varnames[place])
