"""A TOML manifest: functions by name, with arguments written as text."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from .._api.spec import Spec, Wanted
from .._errors import UsageError, summary
from . import importing, shapes, toml

MOST_JOBS = 100_000
_JIT_OPTIONS = {"static_argnums": int, "static_argnames": str, "donate_argnums": int, "donate_argnames": str}
_FIELDS = {
    "function": (str, "a string"),
    "args": (list, "a list"),
    "kwargs": (dict, "a table"),
    "sweep": (dict, "a table"),
}


@contextlib.contextmanager
def _at(path: str, key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {key}: {error}") from error


def read(path: str) -> list[Wanted]:
    """All that can be checked without running the user's code is checked first."""
    document = toml.read(path)
    for key in document.keys() - {"jobs"}:
        remedy = shapes.suggestion(key, ["jobs"], "Put each job under a heading like [jobs.predict].")
        raise UsageError(f"{path}: {key[:60]}: unknown key. {remedy}")
    tables = document.get("jobs")
    if not isinstance(tables, dict) or not tables:
        raise UsageError(f"{path}: it has no jobs. Put each under a heading like [jobs.predict].")
    sweeps, total = {}, 0
    for name, table in tables.items():
        _check(path, f"jobs.{name}", table)
        with _at(path, f"jobs.{name}.sweep"):
            sweep = sweeps[name] = _sweep(table.get("sweep", {}))
            count = math.prod(map(len, sweep.values()))
            if (total := total + count) > MOST_JOBS:
                raise ValueError(f"it takes the manifest past the limit of {MOST_JOBS:,} jobs. Sweep fewer values.")
    return [_request(path, name, table, sweeps[name]) for name, table in tables.items()]


def _check(path: str, key: str, table: Any) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"{path}: {key}: it is not a table. Put each job under a heading like [jobs.predict].")
    known = [*_FIELDS, *_JIT_OPTIONS]
    for field, value in table.items():
        with _at(path, f"{key}.{field[:60]}"):
            if field not in known:
                raise ValueError(
                    f"unknown key. {shapes.suggestion(field, known, 'The keys are ' + ', '.join(known) + '.')}"
                )
            if field in _FIELDS and not isinstance(value, _FIELDS[field][0]):
                raise ValueError(f"it must be {_FIELDS[field][1]}.")
            if field in _JIT_OPTIONS and any(type(item) is not _JIT_OPTIONS[field] for item in _listed(value)):
                raise ValueError(f"it must be a list of {'names' if field.endswith('names') else 'whole numbers'}.")
    if "function" not in table:
        raise UsageError(f'{path}: {key}: it has no function. Add a line like function = "model:predict".')


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _sweep(table: dict[str, Any]) -> dict[str, list[Any]]:
    for name, values in table.items():
        if values == []:
            raise ValueError(f"{name} has no values. Give it at least one.")
    return {shapes.canonical(name): _listed(values) for name, values in table.items()}


class _Variables(dict[str, Any]):
    """One combination of a sweep. It notes which names are used."""

    def __init__(self, items: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(items)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)


def _request(path: str, name: str, table: dict[str, Any], sweep: dict[str, list[Any]]) -> Wanted:
    with _at(path, f"jobs.{name}.function"):
        if ":" not in table["function"]:
            raise ValueError(f"{table['function'][:60]!r} names no function. Write it like 'model:predict'.")
        function = importing.find(table["function"], os.path.dirname(os.path.abspath(path)))
        if not callable(function):
            raise ValueError(f"{table['function']} is a {type(function).__name__}, not a function.")
    with _at(path, f"jobs.{name}"):
        function, statics = _jitted(function, {option: table[option] for option in _JIT_OPTIONS if option in table})
    args, kwargs, specs = table.get("args", []), table.get("kwargs", {}), []
    for values in itertools.product(*sweep.values()):
        variables = _Variables(zip(sweep, values, strict=True))
        spec = Spec(
            *(
                _value(path, f"jobs.{name}.args[{i}]", v, variables, _is_static(statics, i, i - len(args)))
                for i, v in enumerate(args)
            ),
            **{
                k: _value(path, f"jobs.{name}.kwargs.{k}", v, variables, _is_static(statics, k))
                for k, v in kwargs.items()
            },
        )
        for unused in sweep.keys() - variables.used:
            raise UsageError(f"{path}: jobs.{name}.sweep.{unused}: no argument uses it. Use it as a size or a value.")
        spec._title = f"{name}[{', '.join(f'{k}={v}' for k, v in variables.items())}]" if sweep else name
        specs.append(spec)
    return Wanted(name, function, specs)


def _is_static(statics: set[int | str] | None, *places: int | str) -> bool | None:
    return None if statics is None else not statics.isdisjoint(places)


def _jitted(function: Any, options: dict[str, Any]) -> tuple[Any, set[int | str] | None]:
    """The jit object, and its static arguments. None means that the function sorts those out for itself."""
    import jax

    from .._api.function import Function
    from .._api.request import jit_of
    from .._jax import portable
    from .._keys import wrappers

    own = jit_of(function)
    was_jitted = own is function or isinstance(function, Function)
    if wrappers.jit_inside(own) is not own and not options:
        return function, None
    try:
        asked = jax.jit(own.__wrapped__, **options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"jax.jit refuses its options ({summary(error)}).") from error
    ours, theirs = portable.jit_options(asked), portable.jit_options(wrappers.jit_inside(own))
    for option in options if was_jitted else ():
        if set(ours[option]) != set(theirs[option]):
            raise ValueError(f"its function is jitted with {option}={theirs[option]}. Leave {option} out.")
    jitted, chosen = (function, theirs) if was_jitted else (asked, ours)
    return jitted, {*chosen["static_argnums"], *chosen["static_argnames"]}


def _value(path: str, key: str, value: Any, variables: _Variables, is_static: bool | None) -> Any:
    if isinstance(value, str) and shapes.canonical(value) in variables:
        value = variables[shapes.canonical(value)]
        if not isinstance(value, str):
            return _value(path, key, value, _Variables(), is_static)
    if isinstance(value, list):
        items = [_value(path, f"{key}[{i}]", item, variables, is_static) for i, item in enumerate(value)]
        return tuple(items) if is_static else items
    if isinstance(value, dict) and not is_static:
        return {name: _value(path, f"{key}.{name}", item, variables, is_static) for name, item in value.items()}
    if isinstance(value, bool | int | float) or (
        isinstance(value, str) and (is_static or (is_static is None and "[" not in value))
    ):
        return value
    with _at(path, key):
        if not isinstance(value, str):
            kind = "table, which cannot be static" if isinstance(value, dict) else "date or time"
            raise ValueError(f"it is a {kind}. Give a number, a string or a list.")
        array = shapes.parse(value, variables)
    import jax

    return jax.ShapeDtypeStruct(
        array.shape, jax.random.key_dtype() if array.dtype == "key" else jax.numpy.dtype(array.dtype)
    )
