"""The run's farm, and the jobs of its `precompile` markers.

Work ahead only fills the cache. Each test asks again when it first uses its function, so that it gets what its own
state calls for: nearly always a hit, or else what it has patched.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from .._api import spec
from .._api.enable import plain
from .._api.farm import Farm
from .._coordinator.job import Job
from .._coordinator.scheduler import Urgency
from .._diagnosis.tally import Count
from .._workers import resources

if TYPE_CHECKING:
    from .._api.function import Function


class _Marker(NamedTuple):
    function: Any
    spec: Any
    timeout: float | None = None
    retrace: str = "auto"
    salt: str | None = None


class Marked:
    def __init__(self, config: pytest.Config) -> None:
        asked = _requested_workers(config)
        xdist = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
        self._place = int(xdist["workerid"].lstrip("gw")) % xdist["workercount"]
        # The workers are dealt out among xdist's processes. One that gets none does no work ahead, but may start a
        # worker for a test that then waits for it, which keeps no more cores busy.
        total = resources.affordable_workers() if asked is None else asked
        self._teams = min(total, xdist["workercount"])
        share = len(range(self._place, total, xdist["workercount"]))
        self.farm = Farm(workers=max(share, 1) if total else 0)
        self._unclaimed: dict[str, Job] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self.farm.__exit__(None, None, None)

    def work_ahead(self, items: Sequence[pytest.Item]) -> None:
        """Whatever goes wrong here will go wrong again in the tests that it concerns, and is reported there."""
        if self._place >= self._teams:
            return
        markers = _distinct_markers(items)[self._place :: self._teams]
        for _, alike in itertools.groupby(markers, key=lambda marker: marker[2:]):
            jobs: list[Job] = []
            origin = None
            for marker in alike:
                with contextlib.suppress(Exception):
                    function, specs = self._function(marker)
                    jobs += function._expect(specs)
                    origin = function._origin
            with contextlib.suppress(Exception):
                if origin and origin.retrace != "always" and origin.store().root:
                    origin.batch(jobs, background=True, urgency=Urgency.AHEAD, loads=False).start()
                    self._unclaimed |= {job.key: job for job in reversed(jobs) if job.route != "cached"}

    def function_for(self, item: pytest.Item) -> "Function[..., Any]":
        try:
            function, specs = self._function(_marker_of(item))
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"{item.name}: precompile: {error}", pytrace=False) from None
        function._postponed_request = functools.partial(self._request, function, specs)
        return function

    def _function(self, marker: _Marker) -> "tuple[Function[..., Any], list[spec.Spec]]":
        from .._api.function import Function
        from .._api.origin import Origin
        from .._api.request import jit_of

        if not callable(marker.function):
            raise TypeError(f"its first argument is a {type(marker.function).__name__}. Give one function.")
        ((name, function, specs),), _ = spec.read(marker.function, marker.spec)
        farm = self.farm._coordinator
        origin = Origin(self.farm._cache, marker.retrace, marker.salt, marker.timeout, farm.workers, farm)
        return Function._of(jit_of(function), name, str(name), origin, is_precompiled=True), specs

    def _request(self, function: "Function[..., Any]", specs: list[spec.Spec]) -> None:
        jobs = function._expect(specs)
        try:
            function._origin.batch(jobs).run()
        except BaseException:
            function._reset()
            raise
        for job in jobs:
            ahead = self._unclaimed.pop(job.key, None)
            if ahead and job.route == "cached" and ahead.route in ("worker", "retraced"):
                job.route, job.reason, job.saved = ahead.route, ahead.reason, ahead.saved
                job.seconds = ahead.seconds | job.seconds
            if plain.tally and not job.error:
                is_hit = job.route in ("cached", "retraced")
                plain.tally.count(Count.of(sum(job.seconds.values()), job.saved if is_hit else None))


def _requested_workers(config: pytest.Config) -> int | None:
    try:
        given = config.getini("compilefarm_workers")
        return resources.requested_workers(None if given in (None, "") else int(given))
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"compilefarm_workers must be a whole number, 0 or more ({error}).") from error


def _marker_of(item: pytest.Item) -> _Marker:
    """A parameter's marker comes before its test's. A spec that is a function is given the parameters it names."""
    call = getattr(item, "callspec", None)
    marks = [mark for mark in (*getattr(call, "marks", ()), *item.iter_markers()) if mark.name == "precompile"]
    usage = "Write @pytest.mark.precompile(function, spec), optionally with timeout, retrace or salt."
    if not marks:
        raise TypeError(f"the test uses `compiled` but has no such marker. {usage}")
    try:
        marker = _Marker(*marks[0].args, **marks[0].kwargs)
    except TypeError as error:
        raise TypeError(f"it {str(error).partition('() ')[2].replace('missing', 'is missing')}. {usage}") from None
    if not inspect.isfunction(marker.spec):
        return marker
    parameters, names = getattr(call, "params", {}), inspect.signature(marker.spec).parameters
    if unknown := [name for name in names if name not in parameters and names[name].default is names[name].empty]:
        raise TypeError(f"its spec takes `{unknown[0]}`, which is not a parameter. Name it in parametrize.")
    return marker._replace(spec=marker.spec(**{name: parameters[name] for name in names if name in parameters}))


def _distinct_markers(items: Sequence[pytest.Item]) -> list[_Marker]:
    seen = {}
    for item in items:
        with contextlib.suppress(Exception):
            if not _is_skipped(item):
                marker = _marker_of(item)
                seen[id(marker.function), id(marker.spec), *marker[2:]] = marker
    return list(seen.values())


def _is_skipped(item: pytest.Item) -> bool:
    """As far as can be told without evaluating a condition that is a string."""
    conditions = [c for mark in item.iter_markers("skipif") for c in (*mark.args, mark.kwargs.get("condition"))]
    return bool(item.get_closest_marker("skip")) or any(c and not isinstance(c, str) for c in conditions)
