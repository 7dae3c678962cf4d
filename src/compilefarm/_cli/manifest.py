"""A TOML manifest: functions by name, with arguments written as text."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .._api.spec import Spec, Wanted
from .._errors import UsageError, printable, summary
from . import importing, shapes, toml

MOST_JOBS = 100_000
_JIT_OPTIONS = {"static_argnums": int, "static_argnames": str, "donate_argnums": int, "donate_argnames": str}
_FIELDS: dict[str, tuple[Any, str]] = {
    "function": (str, "a string"),
    "args": (list, "a list"),
    "kwargs": (dict, "a table"),
    "sweep": (dict, "a table"),
    "transform": ((list, str), "a list of names"),
}
_TRANSFORMS = ("grad", "value_and_grad", "hessian", "jacfwd", "jacrev", "vmap")
_WIDE = ("float64", "int64", "uint64", "complex128")


@contextlib.contextmanager
def _at(path: str, key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {key}: {error}") from error


def config_of(path: str) -> dict[str, Any]:
    config = toml.read(path).get("config", {})
    if not isinstance(config, dict):
        raise UsageError(f"{path}: config: it is not a table. Put JAX's options under the heading [config].")
    for name, value in config.items():
        if not isinstance(value, bool | int | float | str):
            raise UsageError(f"{path}: config.{name[:60]}: it must be true, false, a number or a string.")
    return config


def configure(path: str, config: dict[str, Any]) -> None:
    """Call this as soon as JAX is imported, so that the user's modules make their arrays under these options."""
    import jax

    for name, value in config.items():
        with _at(path, f"config.{name[:60]}"):
            if name not in jax.config.values:
                raise ValueError(
                    f"JAX has no such option. {shapes.suggestion(name, jax.config.values, 'Check its name.')}"
                )
            if type(jax.config.values[name]) is bool and type(value) is not bool:
                raise ValueError("it must be true or false, with no quotes.")
            try:
                jax.config.update(name, value)
            except Exception as error:
                raise ValueError(f"JAX refuses it ({summary(error)}).") from error


def read(path: str) -> list[Wanted]:
    """All that can be checked without running the user's code is checked first."""
    document = toml.read(path)
    for key in document.keys() - {"jobs", "config"}:
        remedy = shapes.suggestion(key, ["jobs", "config"], "Put each job under a heading like [jobs.predict].")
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
    variants = [(name, each) for name, table in tables.items() for each in _variants(path, name, table, sweeps[name])]
    return [_request(path, name, tables[name], sweeps[name], *variant) for name, variant in variants]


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


def _variants(
    path: str, name: str, table: dict[str, Any], sweep: dict[str, list[Any]]
) -> Iterator[tuple[dict[str, Any], str, list[str]]]:
    """Each function that a job's sweep makes: the values that choose it, its address and its transformations."""
    words = [word if isinstance(word, str) else repr(word) for word in _listed(table.get("transform", []))]
    words = list(map(shapes.canonical, words))
    names = [each for each in sweep if each in (shapes.canonical(table["function"]), *words)]
    for values in itertools.product(*(sweep[each] for each in names)):
        chosen = dict(zip(names, values, strict=True))
        transforms = [str(each).strip() for word in words for each in _listed(chosen.get(word, word))]
        for transform in [each for each in transforms if each not in _TRANSFORMS]:
            remedy = shapes.suggestion(transform, [*_TRANSFORMS, *sweep], f"Give {', '.join(_TRANSFORMS)}.")
            raise UsageError(f"{path}: jobs.{name}.transform: {transform[:60]!r} is not a transformation. {remedy}")
        yield chosen, str(chosen.get(shapes.canonical(table["function"]), table["function"])), transforms


def _title(name: str, variables: dict[str, Any]) -> str:
    return f"{name}[{', '.join(f'{key}={value}' for key, value in variables.items())}]" if variables else name


def _request(
    path: str,
    name: str,
    table: dict[str, Any],
    sweep: dict[str, list[Any]],
    chosen: dict[str, Any],
    address: str,
    transforms: list[str],
) -> Wanted:
    with _at(path, f"jobs.{name}.function"):
        if ":" not in address:
            raise ValueError(f"{address[:60]!r} names no function. Write it like 'model:predict'.")
        function = importing.find(address, os.path.dirname(os.path.abspath(path)))
        if not callable(function):
            raise ValueError(f"{address} is a {type(function).__name__}, not a function.")
    with _at(path, f"jobs.{name}"):
        options = {option: table[option] for option in _JIT_OPTIONS if option in table}
        function, statics = _jitted(_transformed(function, transforms), options)
    args, kwargs, specs = table.get("args", []), table.get("kwargs", {}), []
    for values in itertools.product(*([chosen[each]] if each in chosen else sweep[each] for each in sweep)):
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
        for unused in sweep.keys() - variables.used - chosen.keys():
            raise UsageError(f"{path}: jobs.{name}.sweep.{unused}: no argument uses it. Use it as a size or a value.")
        spec._title = _title(name, variables)
        specs.append(spec)
    return Wanted(_title(name, chosen), function, specs)


def _transformed(function: Any, transforms: list[str]) -> Any:
    import jax

    return functools.reduce(lambda inner, name: getattr(jax, name)(inner), transforms, function)


def _is_static(statics: set[int | str] | None, *places: int | str) -> bool | None:
    return None if statics is None else not statics.isdisjoint(places)


def _jitted(function: Any, options: dict[str, Any]) -> tuple[Any, set[int | str] | None]:
    """The jit object, and its static arguments. None means that the function sorts those out for itself."""
    import jax

    from .._api.function import Function
    from .._api.request import jit_of
    from .._fingerprint import wrappers
    from .._jax import portable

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

    if array.dtype in _WIDE and not jax.config.values["jax_enable_x64"]:
        _warn_of_narrowing(path)
    return jax.ShapeDtypeStruct(
        array.shape, jax.random.key_dtype() if array.dtype == "key" else jax.numpy.dtype(array.dtype)
    )


@functools.cache
def _warn_of_narrowing(path: str) -> None:
    remedy = "If your program uses them, add jax_enable_x64 = true under [config]."
    print(f"warning: {printable(path)}: its 64-bit arrays are built as 32-bit ones. {remedy}", file=sys.stderr)
