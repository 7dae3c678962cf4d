"""The run's farm, and the jobs of its `precompile` markers.

Work ahead only fills the cache. Each test asks again when it first uses its function, so that it gets what its own
state calls for: nearly always a hit, or else what it has patched.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import pytest

from .._api import spec
from .._api.enable import hook
from .._api.farm import Farm
from .._api.function import Function, settled_context
from .._api.request import jit_of, policy_of
from .._driver.batch import Batch, Purpose
from .._driver.job import Job
from .._driver.tally import Count
from .._errors import ignoring_errors
from .._executors import resources
from .._executors.scheduler import Urgency
from .._steps.values import Policy, Result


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
        self._ahead: Batch | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self.farm.__exit__(None, None, None)

    def work_ahead(self, items: Sequence[pytest.Item]) -> None:
        """Whatever goes wrong here will go wrong again in the tests that it concerns, and is reported there."""
        if self._place >= self._teams:
            return
        jobs: list[Job] = []
        for marker in _distinct_markers(items)[self._place :: self._teams]:
            with ignoring_errors("planning a marked test"):
                function, specs = self._function(marker)
                if marker.retrace != "always" and self.farm._cache:
                    jobs += function._expect(specs, settled_context(function._policy))
        with ignoring_errors("starting on the marked tests"):
            self._ahead = Batch(jobs, self.farm._pool, Purpose(background=True, loads=False, urgency=Urgency.AHEAD))
            self._ahead.start()

    def function_for(self, item: pytest.Item) -> "Function[..., Any]":
        try:
            function, specs = self._function(_marker_of(item))
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"{item.name}: precompile: {error}", pytrace=False) from None
        function._postponed_request = functools.partial(self._request, function, specs)
        return function

    def _function(self, marker: _Marker) -> "tuple[Function[..., Any], list[spec.Spec]]":
        if not callable(marker.function):
            raise TypeError(f"its first argument is a {type(marker.function).__name__}. Give one function.")
        ((name, function, specs),), _ = spec.read(marker.function, marker.spec)
        pool = self.farm._pool
        policy = Policy(self.farm._cache, marker.retrace, marker.salt, marker.timeout, pool.workers)
        return Function._of(
            jit_of(function), name, str(name), policy_of(function, policy), is_precompiled=True, pool=pool
        ), specs

    def _request(self, function: "Function[..., Any]", specs: list[spec.Spec]) -> None:
        jobs = function._expect(specs, settled_context(function._policy))
        try:
            function._batch(jobs).run()
        except BaseException:
            function._reset()
            raise
        for index, job in list(function._jobs.items()):
            result = self._credited(job.result)
            function._jobs[index] = Job(job.request, result, job.stage)
            if not result.error:
                is_hit = result.route in ("cached", "retraced")
                hook.tally.count(Count.of(sum(result.seconds.values()), result.seconds_saved if is_hit else None))

    def _credited(self, result: Result) -> Result:
        """The first test to hit what was built ahead reports how it was built."""
        if not (batch := self._ahead) or result.route != "cached":
            return result
        for job in [job for job, key in batch.keys.items() if key == result.function_key and job.stage != "queued"]:
            batch.wait([job])  # Its entry is stored a moment before it ends.
            if (ahead := job.result).outcome in ("worker", "retraced"):
                del batch.keys[job]
                spans = (*(span for span in ahead.spans if span.in_worker), *result.spans)
                return result._replace(
                    route=ahead.route, reason=ahead.reason, seconds_saved=ahead.seconds_saved, spans=spans
                )
        return result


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
        with ignoring_errors("reading a test's marker"):
            if not _is_skipped(item):
                marker = _marker_of(item)
                seen[id(marker.function), id(marker.spec), *marker[2:]] = marker
    return list(seen.values())


def _is_skipped(item: pytest.Item) -> bool:
    """As far as can be told without evaluating a condition that is a string."""
    conditions = [c for mark in item.iter_markers("skipif") for c in (*mark.args, mark.kwargs.get("condition"))]
    return bool(item.get_closest_marker("skip")) or any(c and not isinstance(c, str) for c in conditions)
