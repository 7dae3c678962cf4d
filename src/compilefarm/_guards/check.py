"""Checks guards against this process."""

import functools
import sys
from collections.abc import Callable, Container, Iterable

from .._fingerprint import packages
from .._fingerprint.walk import Fingerprint
from .._process import raw_environment
from .._unmocked import os
from . import memos, outside, sharing, state
from .guard import INSTALLED, UNREADABLE, Evidence, Guard

PageReader = Callable[[str], bytes | None]


class Checker:
    """It looks at each file or variable once, so make a new one whenever they may have changed."""

    def __init__(self, for_jaxs_own: bool = False) -> None:
        self._for_jaxs_own = for_jaxs_own
        self._observe = functools.cache(outside.observe)
        self._environment, self._argv, self._folder = dict(raw_environment()), list(sys.argv), outside.observe("cwd")

    @functools.cached_property
    def _comparer(self) -> state.Comparer:
        return state.comparer(self._for_jaxs_own)

    def freeze(self, modules: Iterable[str]) -> None:
        """From now on, judge the state of these modules' packages as it is at this moment."""
        self._comparer = state.Comparer()
        self._comparer.view.freeze(packages.with_requirements(modules))

    def check(
        self,
        evidence: Evidence,
        fingerprint: Fingerprint,
        read_page: PageReader | None = None,
        kinds: Container[str] | None = None,
    ) -> Guard | None:
        """The first guard that does not hold, with the digest that is found here.

        The evidence's pages are checked only if `read_page` is given. Raises `LookupError` if one is lost.
        """
        # One variable is more telling than the environment as a whole.
        for kind, subject, recorded in sorted(evidence.guards, key=lambda guard: guard[0] == "environment"):
            if kinds is None or kind in kinds:
                found = self._find(kind, subject, fingerprint)
                if found != recorded and (found or kind != "memo"):
                    return Guard(kind, subject, found)
        return read_page and self._comparer.broken(evidence, read_page, fingerprint.objects)

    def _find(self, kind: str, subject: str, fingerprint: Fingerprint) -> str:
        if kind == "memo":
            return memos.held(fingerprint.objects, int(subject.partition(" ")[0])).get(subject, "")
        if kind == "unkeyed":
            return fingerprint.unkeyed.get(subject, "")
        if kind == "sharing":
            return sharing.observe(fingerprint.objects, subject)
        if kind in INSTALLED:
            return self._comparer.find(kind, subject)
        return UNREADABLE if self._has_moved(kind, subject) else self._observe(kind, subject)

    def _has_moved(self, kind: str, subject: str) -> bool:
        """Whether what a guard is relative to has changed since the jobs were requested."""
        if kind == "variable":
            key = os.environ.encodekey(subject)
            return self._environment.get(key) != raw_environment().get(key)
        if kind == "environment":
            return self._environment != raw_environment()
        if kind == "argv":
            return self._argv != sys.argv
        return self._folder != outside.observe("cwd")
