"""Two requests for one job, from processes that share a cache."""

from checks import went, x

from compilefarm._driver import batch
from compilefarm._steps.look_up import Missed


def test_a_job_that_is_built_just_after_its_miss_is_not_traced_again(farm, monkeypatch):
    def function(a):
        return a * 2

    went(farm.compile_all(function, (x,)), "worker")
    monkeypatch.setattr(batch, "look_up", lambda *_: Missed())  # As if that had ended a moment later.
    went(farm.compile_all(function, (x,)), "cached")
