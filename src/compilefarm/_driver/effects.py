"""Checks a worker's evidence against the caller's process, and repeats there what its trace did."""

import contextlib
import re
import sys
import warnings
from typing import Any

from .._errors import summary
from .._files import OUR_FOLDER
from .._fingerprint import packages
from .._fingerprint.walk import Fingerprint
from .._guards.check import Checker, PageReader
from .._guards.guard import INSTALLED, Evidence, Guard
from .._reasons import Code, Fallback

_shown: dict[str, Any] = {}  # By file, what Python keeps in order to show a warning only once.


# A worker on this machine shares the caller's files and is given its environment, so few kinds of guard can differ.
BEFORE_LOADING, OF_THE_PROCESS = ("module",), ("memo", "unkeyed")  # Loading may import modules.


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


def warn_again(evidence: Evidence, objects: list[Any]) -> None:
    """If a filter makes one an error, the function must meet it where it arose, so this raises `Fallback`."""
    if evidence.warnings and packages.is_users_function(warnings.showwarning):
        raise Fallback(Code.HANDLER, "a showwarning of your own")
    for category, message, file, line in evidence.warnings:
        try:
            kind = objects[category] if isinstance(category, int) else _category(*category)
            warnings.warn_explicit(message, kind, file, line, _module_of(file), _shown.setdefault(file, {}))
        except Exception as error:
            raise Fallback(Code.WARNING_RAISED, summary(error)) from error


def would_be_heard(evidence: Evidence, objects: list[Any]) -> bool:
    """Whether the caller's filters let one of the trace's warnings through."""

    def is_heard(category: Any, message: str, file: str, line: int) -> bool:
        kind = objects[category] if isinstance(category, int) else _category(*category)
        # A warning that is charged to a frame outside the trace names the worker's, and so might be any module's.
        module = None if file.startswith(OUR_FOLDER) else _module_of(file)
        for action, pattern, base, modules, number in warnings.filters:
            if issubclass(kind, base) and (not pattern or re.match(pattern, message)):
                is_sure = (not modules or (module and re.match(modules, module))) and number in (0, line)
                if is_sure or (module is None and action != "ignore"):
                    return action != "ignore"
        return True

    return any(is_heard(*warning) for warning in evidence.warnings)


def _category(module: str, path: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        return packages.lookup(module, path)
    return UserWarning


def _module_of(file: str) -> str:
    """Filters go by it."""
    modules = [sys.modules.get("__main__"), *sys.modules.copy().values()]
    namespaces = (getattr(module, "__dict__", {}) for module in modules if type(module) is type(sys))
    return str(next((found.get("__name__") for found in namespaces if found.get("__file__") == file), file))
