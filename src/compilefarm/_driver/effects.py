"""Checks a worker's evidence against the caller's process, and repeats there what its trace did."""

import contextlib
import re
import sys
import warnings
from typing import Any

from .._files import OUR_FOLDER
from .._fingerprint import packages, recipes
from .._fingerprint.walk import Fingerprint
from .._guards import writes
from .._guards.check import Checker, PageReader
from .._guards.guard import INSTALLED, Evidence, Guard
from .._reasons import Code, Fallback

_shown: dict[str, Any] = {}  # By file, the warnings shown for code that is in no module, such as a notebook's cell.


# A worker on this machine shares the caller's files and is given its environment, so few kinds of guard can differ.
BEFORE_LOADING, OF_THE_PROCESS = ("module",), ("memo", "query", "sharing", "unkeyed")  # Loading may import modules.


class Differs(Fallback):
    guard: Guard  # As it is found here.


def require_alike(
    evidence: Evidence,
    fingerprint: Fingerprint,
    checker: Checker,
    read_page: PageReader | None,
    kinds: tuple[str, ...] = OF_THE_PROCESS,
) -> None:
    """Raises `Differs` if the worker read something that is not the same here."""
    try:
        broken = checker.check(evidence, fingerprint, read_page, kinds)
    except LookupError:
        raise Fallback(Code.EVICTED) from None
    if broken:
        differs = Differs(Code.STATE_DIFFERS if broken.kind in INSTALLED else Code.WORKER_DIFFERS, str(broken))
        differs.guard = broken
        raise differs


def refused(evidence: Evidence, fallback: Fallback) -> Evidence:
    return evidence.refused(fallback.reason, *([fallback.guard] if isinstance(fallback, Differs) else []))


def import_again(evidence: Evidence, made: list[Any], fingerprint: Fingerprint, read_page: PageReader) -> None:
    """Repeat a trace's imports, in the environment that it set. Raises `Differs` if a module comes out otherwise."""
    if any(kind == "imports" and not sys.modules.keys() >= {*names} for _, kind, names, _ in made):
        writes.replay(write for write in made if write[0] is None)
        require_alike(evidence, fingerprint, Checker(), read_page, ())


def warn_again(evidence: Evidence, objects: list[Any], is_for_plain_jit: bool = False) -> None:
    """Give the warnings that the caller's filters let through. If only a trace can, give none and raise `Fallback`."""
    heard = []
    for category, message, file, line, count in evidence.warnings:
        kind = objects[category] if isinstance(category, int) else _category(*category)
        module, registry = _home(file)
        # A warning that is charged to a frame outside the trace names the worker's, and so might be any module's.
        is_outside = file.startswith(OUR_FOLDER)
        if (action := _action(kind, message, None if is_outside else module, line)) == "ignore":
            continue
        if action == "error":  # The function must meet it where it arose.
            raise Fallback(Code.WARNING_RAISED, f"{kind.__name__}: {message}")
        if packages.is_users_function(warnings.showwarning):
            raise Fallback(Code.HANDLER, "a showwarning of your own")
        holds_more_than_text = any(recipes.overrides(kind, name) for name in ("__new__", "__init__", "__str__"))
        if holds_more_than_text or (is_outside and is_for_plain_jit):
            raise Fallback(Code.SIDE_EFFECTS, f"it gives a {kind.__name__} that cannot be repeated")
        heard += [(message, kind, file, line, module, registry)] * count
    for warning in heard:
        warnings.warn_explicit(*warning)


def _action(kind: type, message: str, module: str | None, line: int) -> str:
    """What the filters do with a warning. If its module is unknown, one that may be shown counts as shown."""
    for action, pattern, base, modules, number in warnings.filters:
        if issubclass(kind, base) and (not pattern or re.match(pattern, message)):
            is_sure = (not modules or (module and re.match(modules, module))) and number in (0, line)
            if is_sure or (module is None and action != "ignore"):
                return action
    return "default"


def _category(module: str, path: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        return packages.lookup(module, path)
    return UserWarning


def _home(file: str) -> tuple[str, dict[Any, Any]]:
    """The name of a file's module, which filters go by, and what Python keeps there to show a warning only once."""
    modules = [sys.modules.get("__main__"), *sys.modules.copy().values()]
    namespaces = (vars(module) for module in modules if type(module) is type(sys))
    if found := next((each for each in namespaces if each.get("__file__") == file), None):
        return str(found.get("__name__")), found.setdefault("__warningregistry__", {})
    return file, _shown.setdefault(file, {})
