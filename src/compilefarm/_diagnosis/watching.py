"""`explain --run`: times each of a program's jits as it compiles, and keeps the slowest."""

import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._fingerprint import packages
from .._jax import compiling, executing
from .._jax.census import Place
from .._jax.compiling import Program, Provider
from .._steps import survey
from .._steps.survey import Survey
from .._unmocked import time
from .causes import SMALL, where

_TRACED = "/jax/core/compile/jaxpr_trace_duration"
_MOST, _SMALLEST_SHARE = 5, 0.05
_ALIKE = "Its arguments were placed differently. Give them to jax.device_put with a device before the first call."
_PATIENCE, _NOTICEABLE = 30, 0.5  # Seconds.


class _Compile(NamedTuple):
    name: str
    jaxpr: Any  # None for `.lower().compile()`, which does not show it.
    seconds: dict[str, float]
    caller: Place | None

    def finding(self, is_cut_short: bool = False) -> tuple[str, Survey | None]:
        if self.jaxpr is None:
            return (
                f"{self.name}: XLA {self.seconds['compile']:.2f} s. To see into it, give it to explain as a job.",
                None,
            )
        heading = f"{self.name}, called at {where(self.caller)}" if self.caller else self.name
        return heading, survey.of_jaxpr(self.jaxpr, self.seconds)._replace(is_cut_short=is_cut_short)


class Watcher:
    def __init__(self, show: Callable[[str, Survey | None], object]) -> None:
        """A compile may never end, so a long one is given to `show` while it goes on."""
        self._show, self._thread, self._lock = show, threading.local(), threading.Lock()
        self._slowest: list[_Compile] = []
        self.compiles, self.seconds = 0, 0.0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        executing.handle_by_default(self._on_call)
        compiling.provide_by_default(functools.partial(self._compile, None, {}, None))

    def _on_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == _TRACED:  # The outermost trace is the last to end.
            self._thread.trace = duration_secs

    def _on_call(self, call: executing.Call) -> Provider:
        seconds = {"trace": vars(self._thread).pop("trace", 0.0)}
        return functools.partial(self._compile, call.jaxpr, seconds, time.perf_counter())

    def _compile(self, jaxpr: Any, seconds: dict[str, float], called: float | None, program: Program) -> Any:
        started = time.perf_counter()
        seconds = seconds | ({"lower": started - called} if called else {})
        so_far = _Compile(program.name, jaxpr, seconds | {"compile": _PATIENCE}, _users_line())
        timer = threading.Timer(_PATIENCE, lambda: self._show(*so_far.finding(True)))
        timer.start()
        try:
            loaded = program.compile()
        finally:
            timer.cancel()
        ended = so_far._replace(seconds=seconds | {"compile": time.perf_counter() - started})
        with self._lock:
            self.compiles, self.seconds = self.compiles + 1, self.seconds + sum(ended.seconds.values())
            self._slowest = sorted([*self._slowest, ended], key=lambda each: -sum(each.seconds.values()))[:_MOST]
        return loaded

    def findings(self) -> list[tuple[str, Survey | None]]:
        slow = [each for each in self._slowest if sum(each.seconds.values()) >= _SMALLEST_SHARE * self.seconds]
        found = [
            (f"{each.name}: compiled twice from one trace, for {each.seconds['compile']:.2f} s more. {_ALIKE}", None)
            if each.jaxpr is not None and any(other.jaxpr is each.jaxpr for other in slow[:place])
            else each.finding()
            for place, each in enumerate(slow)
        ]
        return [(heading, surveyed) for heading, surveyed in found if not (surveyed and _is_trivial(surveyed))]


def _is_trivial(surveyed: Survey) -> bool:
    is_small = surveyed.census.kinds.total() < SMALL and not surveyed.census.constants
    return is_small and sum(surveyed.seconds.values()) < _NOTICEABLE


def _users_line() -> Place | None:
    places = (Place(frame.f_code.co_filename, line, "") for frame, line in traceback.walk_stack(None))
    return next((place for place in places if packages.is_users_file(place.file)), None)
