"""From the command line's targets to functions and their jobs."""

import argparse
import contextlib
import copy
import fnmatch
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._api import spec
from .._api.import_hook import after_import
from .._api.spec import Wanted
from .._errors import UsageError, printable
from .._executors import resources
from .._executors.pool import WorkerPool
from .._files import working_folder
from .._steps.values import Policy
from . import importing, manifest
from .cache import open_store

if TYPE_CHECKING:
    from .._api.function import Function
    from .._driver.job import Job

# Jobs go in groups of about this many, so that memory does not grow with a build's size.
_GROUP = 256


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, here or in a worker, out of the results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def require_writable(flag: str, path: str | None) -> None:
    if path is not None and (os.path.isdir(path) or not os.access(os.path.dirname(os.path.abspath(path)), os.W_OK)):
        raise UsageError(f"{flag}: {path} cannot be written. Give a file in a folder that exists.")


def write_report(path: str, page: str) -> bool:
    """Whether it was written. A failure is told on stderr."""
    try:
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
    except OSError as error:
        print(f"compilefarm: --report: {printable(path)} cannot be written ({error.strerror}).", file=sys.stderr)
        return False
    return True


def pool(options: argparse.Namespace) -> "contextlib.closing[WorkerPool]":
    try:
        return contextlib.closing(WorkerPool(resources.requested_workers(options.workers), 60, options.cluster))
    except (ValueError, TypeError, ImportError, ConnectionError) as error:
        raise UsageError(error) from error


def read(options: argparse.Namespace) -> list[Wanted]:
    """The selected requests, with distinct names, and a title on each spec. The targets are the first to import JAX."""
    requests: dict[str, Wanted] = {}
    _configure(options.targets)
    for target in dict.fromkeys(options.targets):
        sys.argv[:] = [target]  # A script may read its arguments on import, and ours are not for it.
        for request in manifest.read(target) if _is_manifest(target) else _read_python(target):
            name = str(request.key)
            prefix = f"{target}:" if name in requests else ""
            specs = [copy.copy(one) for one in request.specs]
            for number, one in enumerate(specs):
                one._title = prefix + (one._title or (f"{name}[{number}]" if number else name))
            requests[prefix + name] = Wanted(prefix + name, request.function, specs)
    if not any(request.specs for request in requests.values()):
        raise UsageError(f"{' '.join(options.targets)}: there are no jobs. Map a name to (function, spec).")
    if pattern := options.pattern:
        for request in requests.values():
            request.specs[:] = [
                s for s in request.specs if pattern in s._title or fnmatch.fnmatchcase(s._title, pattern)
            ]
        if not any(request.specs for request in requests.values()):
            raise UsageError(f"-k: no job matches {pattern!r}. The names include {', '.join(list(requests)[:5])}.")
    return [request for request in requests.values() if request.specs]


def _is_manifest(target: str) -> bool:
    return target.lower().endswith(".toml")


def _configure(targets: list[str]) -> None:
    first, *_ = configs = [manifest.config_of(target) if _is_manifest(target) else {} for target in targets]
    for target, config in zip(targets, configs, strict=True):
        if config != first:
            raise UsageError(
                f"{targets[0]} and {target} differ in [config], which holds for a process. Build them apart."
            )
    if first:
        after_import("jax", lambda: manifest.configure(targets[0], first))


def _read_python(target: str) -> list[Wanted]:
    found = importing.find(target, working_folder(), default="jobs")
    if callable(found) and not isinstance(found, Mapping):
        with importing.users_code(f"calling {target}"):
            found = found()
    if not isinstance(found, Mapping):
        raise UsageError(f"{target}: it gives a {type(found).__name__}. Give a mapping of names to (function, spec).")
    try:
        return spec.read(found, None)[0]
    except (TypeError, ValueError) as error:
        raise UsageError(f"{target}: {error}") from error


def groups(
    wanted: list[Wanted], options: argparse.Namespace, functions: "dict[str, Function[..., Any]] | None" = None
) -> "Iterator[list[Job]]":
    """The jobs, made a group at a time from specs that are then let go.

    Their functions go into `functions`, if it is given. A `compilefarm.jit` function keeps its own `cache`, `retrace`
    and `salt`, since the program will ask with those.
    """
    from .._api.function import Function, settled_context
    from .._api.request import jit_of

    waiting: list[Job] = []
    jits: dict[int, Any] = {}
    context = settled_context(Policy(open_store(options.cache).folder))
    for key, given, specs in wanted:
        own = given._policy if isinstance(given, Function) else Policy()
        policy = Policy(options.cache or own.cache or None, own.retrace, own.salt, options.timeout)
        while specs:  # A function holds its jobs, so one that is not kept gets no more than a group.
            size = _GROUP if functions is None else len(specs)
            with importing.users_code(f"reading the spec of {key}"):
                if id(given) not in jits:
                    jits[id(given)] = jit_of(given)
                function = Function._of(jits[id(given)], key, str(key), policy, is_precompiled=True)
                waiting += function._expect(specs[:size], context)
            del specs[:size]
            if functions is not None:
                functions[str(key)] = function
            while len(waiting) >= _GROUP:
                yield waiting[:_GROUP]
                waiting, jits = waiting[_GROUP:], {id(given): jits[id(given)]}
    if waiting:
        yield waiting
