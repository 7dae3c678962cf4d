"""The `lru_cache`s among a job's objects, and the annotations that its functions compute when first asked.

A worker's start empty. If it computes a value that the caller holds differently, its answer is not the caller's.
"""

import functools
import os
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from .._fingerprint import annotations, packages, recipes
from .._fingerprint.graph import Graph
from .._fingerprint.walk import fingerprint
from .._reasons import Code, Fallback

Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # Arguments, keyword arguments and the result.


def is_memoised(value: Any) -> bool:
    return type(value) is functools._lru_cache_wrapper


def held(objects: list[Any], only: int | None = None) -> dict[str, str]:
    """The digest of each value, by the subject of its guard."""
    found = {}
    for index, function in enumerate(objects) if only is None else [(only, objects[only])]:
        if is_memoised(function):
            for arguments, result in recipes.held_by(function):
                found[f"{index} {digest_of(arguments)} {function.__name__}"] = digest_of(result)
        elif type(function) is FunctionType and (computed := annotations.already_computed(function)):
            found[f"{index} annotations {function.__name__}"] = digest_of(computed)
    return found


def digest_of(value: Any) -> str:
    try:
        return fingerprint(Graph(), {"": value}).digest
    except Fallback:
        return f"unreadable in {os.getpid()}"


class Returned:
    """What the memoised functions return during a trace. A value that is changed afterwards is state, and no memo."""

    def __init__(self, objects: list[Any]) -> None:
        self._values: list[tuple[str, Any, str]] = []
        inner = [getattr(each.__wrapped__, "__func__", each.__wrapped__) for each in objects if is_memoised(each)]
        functions = [each for each in inner if type(each) is FunctionType]
        self.watchers: dict[CodeType, Callable[[Any], None]] = {
            each.__code__: functools.partial(self._note, each.__qualname__) for each in functions
        }

    def _note(self, name: str, value: Any) -> None:
        self._values.append((name, value, digest_of(value)))

    def require_unchanged(self) -> None:
        for name, value, before in self._values:
            if digest_of(value) != before:
                raise Fallback(Code.SIDE_EFFECTS, f"a value in the lru_cache of `{name}` changed")


def calls(function: Any) -> list[Call]:
    """Those that the user's memoised function has answered. A key is the arguments, a mark, the keywords, the types."""
    found = []
    for key, result in [] if packages.installed_name(function) else recipes.held_by(function):
        items, is_typed = list(key) if type(key) is tuple else [key], function.cache_parameters()["typed"]
        mark = next((place for place, item in enumerate(items) if type(item) is object), None)
        if mark is None:
            args, pairs = items[: len(items) // 2] if is_typed else items, []
        else:
            args, pairs = items[:mark], items[mark + 1 :]
            pairs = pairs[: (len(pairs) - mark) // 3 * 2] if is_typed else pairs
        found.append((tuple(args), dict(zip(pairs[::2], pairs[1::2], strict=True)), result))
    return found


def fill(function: Any, answered: list[Call]) -> None:
    """Only a call can add to such a cache, so the function's code is swapped for some that returns the result."""
    inner = getattr(function.__wrapped__, "__func__", function.__wrapped__)
    for args, kwargs, result in answered:
        if type(inner) is not FunctionType:
            function(*args, **kwargs)
            continue
        original, returning = inner.__code__, (lambda *_, **__: "result").__code__
        constants = tuple(result if constant == "result" else constant for constant in returning.co_consts)
        inner.__code__ = returning.replace(co_consts=constants, co_freevars=original.co_freevars)
        try:
            function(*args, **kwargs)
        finally:
            inner.__code__ = original
