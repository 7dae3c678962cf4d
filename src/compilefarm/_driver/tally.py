"""Counts a program's compiles, by the test that made them and by the line, and sums them up. It imports no JAX."""

import dataclasses
import functools
import sys
import threading
from collections import defaultdict
from types import FrameType
from typing import Any

from .._errors import printable
from .._files import working_folder
from .._fingerprint import packages
from .._unmocked import os

_STORM = 10  # Compiles of one function from one line.
_SLOW_TRACE = 0.1  # Seconds.
_MOST_LISTED = 5
_PLUMBING = {"jax", "jaxlib", "compilefarm", *sys.stdlib_module_names}

_is_users_file = functools.cache(packages.is_users_file)


@dataclasses.dataclass
class Count:
    hits: int = 0
    compiles: int = 0
    uncached: int = 0  # Left to JAX, and not timed.
    compiling: float = 0
    loading: float = 0
    saved: float = 0
    skipped: int = 0  # The hits that were not even traced.
    interpreted: int = 0  # Programs, whether or not they were compiled later.
    unfinished: int = 0  # Compiles of interpreted programs. Exit drops them.

    def __add__(self, other: "Count") -> "Count":
        return Count(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @staticmethod
    def of(seconds: float, built_in: float | None) -> "Count":
        """One executable. `built_in` is what it once took to compile, if it came from the cache."""
        if built_in is None:
            return Count(compiles=1, compiling=seconds)
        return Count(hits=1, loading=seconds, saved=built_in - seconds)

    def __str__(self) -> str:
        words = f"{_some(self.hits, 'hit')}, {_some(self.compiles, 'compile')} in {self.compiling:.1f} s"
        words += f", {self.uncached} left to JAX" * bool(self.uncached)
        words += f", {_some(self.skipped, 'trace')} skipped" * bool(self.skipped)
        words += f", {self.interpreted} interpreted" * bool(self.interpreted)
        words += f", {_some(self.unfinished, 'compile')} unfinished" * bool(self.unfinished)
        return f"{words}, {self.saved:z.1f} s saved"


class Tally:
    def __init__(self, is_shown: bool = True) -> None:
        # If it will be, trouble goes into it, where no warnings filter can make that a failure.
        self.is_shown = is_shown
        self.test = "(outside any test)"
        self.complaints: list[str] = []
        self._by_test: defaultdict[str, Count] = defaultdict(Count)
        self._keys_by_line: defaultdict[tuple[str, str, int], list[str]] = defaultdict(list)
        self._keys: set[str] = set()
        self._slow_traces: list[tuple[str, float, str]] = []
        self._lock = threading.Lock()

    def count(self, count: Count) -> None:
        with self._lock:
            self._by_test[self.test] += count

    def add(self, name: str, key: str, seconds: float, built_in: float | None) -> None:
        """A compile that this thread's callers asked for."""
        self.count(Count.of(seconds, built_in))
        if (built_in is None or key in self._keys) and (line := _callers_line()):  # Loading one twice is waste too.
            self._keys_by_line[name, *line].append(key)
        self._keys.add(key)

    def note_trace(self, name: str, seconds: float, reason: str) -> None:
        """One that might have been skipped."""
        if seconds > _SLOW_TRACE:
            self._slow_traces.append((name, seconds, reason))

    def slow_traces(self) -> list[str]:
        totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        for name, seconds, reason in self._slow_traces.copy():
            totals[name, reason] += seconds
        ranked = sorted(totals.items(), key=lambda item: -item[1])
        return [f"{name} was traced for {seconds:.1f} s: {reason}" for (name, reason), seconds in ranked]

    def dump(self) -> dict[str, Any]:
        tests = {test: vars(count) for test, count in self._by_test.items()}
        return {"tests": tests, "complaints": self.complaints, "slow traces": self._slow_traces}

    def merge(self, dumped: dict[str, Any]) -> None:
        """Add what another process counted by test."""
        self.complaints += dumped["complaints"]
        self._slow_traces += dumped["slow traces"]
        for test, fields in dumped["tests"].items():
            self._by_test[test] += Count(**fields)

    def headline(self) -> list[str]:
        return [*dict.fromkeys(self.complaints), f"compilefarm: {sum(self._by_test.copy().values(), Count())}"]

    def lines(self) -> list[str]:
        return [
            *map(printable, self.headline()),
            *(f"  {printable(line)}" for line in self.storms() + self.slow_traces()),
        ]

    def costliest_tests(self, most: int) -> list[str]:
        ranked = sorted(self._by_test.items(), key=lambda item: -item[1].compiling - item[1].loading)[:most]
        return [
            f"{count.compiling + count.loading:7.2f} s {count.compiles:5} compiled {count.hits:5} loaded  {test}"
            for test, count in ranked
        ]

    def storms(self) -> list[str]:
        ranked = sorted(self._keys_by_line.copy().items(), key=lambda item: -len(item[1]))[:_MOST_LISTED]
        return [_storm(*line, events) for line, events in ranked if len(events) >= _STORM]


def _storm(name: str, file: str, line: int, events: list[str]) -> str:
    if len(set(events)) * 2 <= len(events):
        remedy = "they repeat, so make the function once, outside the loop"
    elif name == "slice":
        remedy = "jit the caller, or use dynamic_slice"
    else:
        remedy = "jit the caller, or keep its shapes and static arguments the same"
    return f"{len(events)} compiles of {name} from {_short(file)}:{line}: {remedy}"


def _callers_line() -> tuple[str, int] | None:
    """The innermost line of the user's, or failing that of a library's. None while a library is being imported."""
    frame: FrameType | None = sys._getframe()
    library = None
    while frame:
        if _is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        if frame.f_code.co_name == "_find_and_load":
            return None
        if not library and str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            library = frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return library or ("(unknown)", 0)


def _short(file: str) -> str:
    return file.removeprefix(os.path.join(working_folder(), ""))


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
