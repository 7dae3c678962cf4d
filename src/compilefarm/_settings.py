"""The `COMPILEFARM_` variables: the one place where they are read and checked. Names and choices take any case."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ._files import working_folder
from ._process import raw_environment
from ._sizes import parse_size
from ._unmocked import os

RETRACE_MODES = "auto", "always", "verify"
INTERPRET_MODES = "exact", "all", "never"
CPU_LEVELS = "x86-64-v2", "x86-64-v3", "x86-64-v4"
_PREFIX = "COMPILEFARM_"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Settings(NamedTuple):
    """Each field is a variable's name, less the prefix. One that is unset or blank has its default."""

    cache: str | None = None
    cache_size: int = 10**10
    trust_cache: bool = False
    remote: str = ""
    signing_key: str = ""
    trusted_keys: str = ""
    retrace: str = "auto"
    interpret: str = "exact"
    trust: tuple[str, ...] = ()
    workers: int | None = None
    compile: str = "auto"
    cpu: str | None = None


def _one_of(*choices: str) -> Callable[[str, str], str]:
    def parse(text: str, name: str) -> str:
        if text.lower() not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{name}: {text[:40]!r} is not a choice. Give one of {listed}, or unset it.")
        return text.lower()

    return parse


@functools.cache
def _path(text: str, name: str) -> str:
    """It is resolved when it is first seen, so that it stays the same if the program changes its folder."""
    return os.path.normpath(os.path.join(working_folder(), os.path.expanduser(text)))


def _count(text: str, name: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"{name}: {text[:40]!r} is not a number of workers. Give 0 or more, or unset it.")
    return int(text)


def _packages(text: str, name: str) -> tuple[str, ...]:
    names = sorted({*text.replace(",", " ").split()})
    for package in names:
        if not package.isidentifier():
            raise ValueError(f"{name}: {package[:40]!r} is not a top-level package. Give names as `import` takes them.")
    return tuple(names)


_PARSERS: dict[str, Callable[[str, str], Any]] = {
    "cache": _path,
    "cache_size": parse_size,
    "trust_cache": lambda text, name: _one_of(*_YES, *_NO)(text, name) in _YES,
    "remote": lambda text, _: text,  # A remote's own troubles, these two included, never stop a program.
    "trusted_keys": lambda text, _: text,
    "signing_key": _path,
    "retrace": _one_of(*RETRACE_MODES),
    "interpret": _one_of(*INTERPRET_MODES),
    "trust": _packages,
    "workers": _count,
    "compile": _one_of("auto", "here"),
    "cpu": _one_of(*CPU_LEVELS),
}
_last: tuple[dict[Any, Any] | None, Settings] = None, Settings()


def settings() -> Settings:
    """As the environment has them now. Raises `ValueError`, naming the variable, if any is bad."""
    global _last
    if raw_environment() != _last[0]:
        variables, found = raw_environment().copy(), {}
        for key in sorted(variables, reverse=True):  # Capitals come last, and so win.
            name = os.fsdecode(key)
            field = name[len(_PREFIX) :].lower() if name.upper().startswith(_PREFIX) else ""
            if field in _PARSERS and (text := os.fsdecode(variables[key]).strip()):
                found[field] = _PARSERS[field](text, name)
        _last = variables, Settings(**found)
    return _last[1]
