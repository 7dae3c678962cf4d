"""`Spec`, and the ways to pair functions with specs."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple


class Spec:
    """The arguments of one call: example values, `jax.ShapeDtypeStruct`s, or pytrees of both."""

    __module__ = "compilefarm"

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.device: Any = None
        self._title = ""  # What the command line calls its job.

    def on(self, device: Any) -> "Spec":
        """The same arguments, committed to a device."""
        import jax

        if not isinstance(device, jax.Device):
            raise TypeError(f"Spec.on: a {type(device).__name__} is not a device. Give one of jax.devices().")
        placed = copy.copy(self)
        placed.device = device
        return placed

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Spec({', '.join(arguments)})" + ("" if self.device is None else f".on({self.device!r})")


class Wanted(NamedTuple):
    key: Hashable  # The function's name or index.
    function: Callable[..., Any]
    specs: list[Spec]


def _is_one_spec(value: Any) -> bool:
    return type(value) is tuple or isinstance(value, Spec)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, tuple | type)


def _specs(key: Hashable, value: Any) -> list[Spec]:
    if _is_array(value):
        return [Spec(value)]
    items = value if type(value) is list else [value]
    if all(map(_is_one_spec, items)):
        return [item if isinstance(item, Spec) else Spec(*item) for item in items]
    if type(value) is list:
        raise TypeError(
            f"the spec of {key!r} is a list that holds more than tuples and Specs, which could mean two things. "
            "Write (a, b) for one call with two arguments, [(a,), (b,)] for two signatures, "
            "or ([a, b],) for one argument that is a list."
        )
    raise TypeError(
        f"the spec of {key!r} is a {type(value).__name__}, not a tuple of arguments or a Spec. "
        "Write (value,) to pass it as the only argument, or Spec(name=value) for keyword arguments."
    )


def _pair_by_name(functions: Mapping[Any, Any], specs: Any) -> list[tuple[Any, Any, Any]]:
    if specs is None:
        for name, pair in functions.items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name!r} has no spec. Map its name to (function, spec), or pass specs too.")
        return [(name, *pair) for name, pair in functions.items()]
    if not isinstance(specs, Mapping):
        if not _is_one_spec(specs) and not _is_array(specs):
            raise TypeError(
                f"specs is a {type(specs).__name__}, but the functions have names. "
                "Give a mapping with the same keys, or one tuple or Spec for all."
            )
        specs = dict.fromkeys(functions, specs)
    faults = [f"{name!r} has no spec" for name in functions if name not in specs]
    faults += [f"{name!r} has a spec but no function" for name in specs if name not in functions]
    if faults:
        raise ValueError(f"functions and specs must have the same keys: {'; '.join(faults[:10])}.")
    return [(name, function, specs[name]) for name, function in functions.items()]


def _pair_by_index(functions: list[Any] | tuple[Any, ...], specs: Any) -> list[tuple[Any, Any, Any]]:
    count = len(functions)
    if type(specs) is tuple and len(specs) == count > 0 and all(map(_is_one_spec, specs)):
        raise TypeError(
            f"specs is a tuple of {count} tuples or Specs for {count} functions, which could mean two things. "
            "Write [a, b] to give each function its own spec, or Spec(a, b) to give them all these arguments."
        )
    if _is_one_spec(specs) or _is_array(specs) or (specs is None and not count):
        specs = [specs] * count
    if type(specs) is not list:
        given = "missing" if specs is None else f"a {type(specs).__name__}"
        raise TypeError(f"specs is {given}. Give a list with a spec for each function, or one tuple or Spec for all.")
    if len(specs) != count:
        raise ValueError(f"there are {count} functions and {len(specs)} specs. Give one each, or one tuple for all.")
    return list(zip(range(count), functions, specs, strict=True))


def read(functions: Any, specs: Any) -> tuple[list[Wanted], Callable[[list[Any]], Any]]:
    """Each function with its specs, and a way to give their results the shape in which the functions came."""
    shape: Callable[[list[Any]], Any]
    if isinstance(functions, Mapping):
        triples = _pair_by_name(functions, specs)
        shape = lambda results: {key: result for (key, _, _), result in zip(triples, results, strict=True)}  # noqa: E731
    elif isinstance(functions, list | tuple) and not callable(functions):
        triples, shape = _pair_by_index(functions, specs), list
    elif not callable(functions):
        raise TypeError(f"functions is a {type(functions).__name__}. Give a function, or a list or mapping of them.")
    elif specs is None:
        raise TypeError("specs is missing. Give the function's arguments as a tuple, or () if it takes none.")
    else:
        triples, shape = [(name_of(functions), functions, specs)], lambda results: results[0]
    for key, function, _ in triples:
        if not callable(function):
            raise TypeError(f"{key!r} is a {type(function).__name__}, not a function. Give what jax.jit would take.")
    return [Wanted(key, function, _specs(key, spec)) for key, function, spec in triples], shape


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", None)
    return name if isinstance(name, str) else type(function).__name__
