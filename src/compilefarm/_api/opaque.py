"""Functions among a bundle's static data, such as a `TrainState`'s optimizer, which no name can stand for.

A bundle holds no code, so it keeps a description of each, and a call brings its own that fit the descriptions.
"""

import dataclasses
import functools
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._digest import digest
from .._errors import log_ignored
from .._fingerprint import packages, recipes
from .._fingerprint.bytecode import nested
from .._jax import objects
from .._shipping.pickler import Unpickler


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for any callable that is made of the same code and values. Stored pickles name this class."""

    name: str
    likeness: str

    def __repr__(self) -> str:
        return self.name


def hidden(value: Any, source: Any = None) -> tuple[Any, dict[Opaque, Any]]:
    """A copy with each such callable replaced, and the callables. `source` is the bundled function itself."""
    found: dict[Opaque, Any] = {}

    def hide(item: Any) -> Opaque | None:
        if item is source and source is not None:
            return SOURCE
        if not callable(item) or isinstance(item, type) or _is_equal_once_loaded(item):
            return None
        name = getattr(item, "__qualname__", None) or type(item).__qualname__
        opaque = Opaque(name, digest(repr(_likeness(item, {}))))
        found.setdefault(opaque, item)
        return opaque

    return _swapped(value, hide), found


def revealed(value: Any, callables: Mapping[Opaque, Any]) -> Any:
    return _swapped(value, lambda item: callables.get(item) if type(item) is Opaque else None)


SOURCE = Opaque("the function", "")


class _ByName(pickle.Pickler):
    """An installed object that is equal only to itself, such as `jax.nn.relu`, must come back as that very object."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return NotImplemented
        name = (callable(value) and packages.installed_name(value)) or recipes.singleton_name(value)
        return (packages.lookup, name) if name else NotImplemented


def dumps(value: Any, pickler: type[_ByName] = _ByName) -> bytes:
    """For the standard `pickle`. Classes and functions are stored by name, so no code goes in."""
    file = io.BytesIO()
    pickler(file, 5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    swaps: list[Any] = []

    class Pickler(_ByName):
        def persistent_id(self, item: Any) -> int | None:
            if (other := swap(item)) is None:
                return None
            swaps.append(other)
            return len(swaps) - 1

    class Swapper(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return swaps[place]

    return Swapper(io.BytesIO(dumps(value, Pickler))).load()


def _is_equal_once_loaded(value: Any) -> bool:
    try:
        return bool(loads(dumps(value)) == value)
    except Exception:
        log_ignored("copying a callable")
        return False


def _likeness(value: Any, above: dict[int, int]) -> Any:
    """Unlike a fingerprint, this leaves out installed code, which may be newer where the bundle is loaded."""
    if value is None or isinstance(value, bool | str | bytes):
        return value
    if isinstance(value, int | float | complex):  # Optax's schedules make their integers floats as they are traced.
        return value + 0.0 if isinstance(value, int) and abs(value) < 2**53 else value
    if id(value) in above:
        return above[id(value)]
    return _parts(value, functools.partial(_likeness, above=above | {id(value): len(above)}))


def _parts(value: Any, like: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        data = np.asarray(jax.random.key_data(value) if objects.is_keys(value) else value)
        return str(value.dtype), value.shape, digest(data.tobytes())
    if isinstance(value, type | types.ModuleType) or (callable(value) and packages.installed_name(value)):
        return getattr(value, "__qualname__", None) or value.__name__
    if isinstance(value, set | frozenset):
        return sorted(repr(like(item)) for item in value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, like(value.co_consts)
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        if not packages.installed_home(value.__globals__):
            names = [name for body in nested(value.__code__) for name in body.co_names]
            held += [value.__code__, list(map(value.__globals__.get, names))]
        return value.__code__.co_qualname, like([held, value.__defaults__, value.__kwdefaults__])
    if type(value) in (tuple, list):
        return list(map(like, value))
    if isinstance(value, Mapping):
        return list(map(like, value.items()))
    if objects.is_jit(value):
        return like(objects.parts_of(value)[:2])
    if dataclasses.is_dataclass(value):  # Its other attributes are a library's bookkeeping.
        return like([type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))])
    recipe = recipes.recipe(value)
    return like([*recipe[:3], *(list(items or ()) for items in recipe[3:5])])
