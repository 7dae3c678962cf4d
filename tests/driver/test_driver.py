"""The driver, the reason codes, and what may happen on which thread."""

import re
import threading
import typing
from concurrent.futures import Future

import jax
import pytest
from checks import routes, went, x
from sandbox import ROOT

import compilefarm as cf
from compilefarm._driver.driver import Driver, Elsewhere, Here
from compilefarm._driver.job import Job
from compilefarm._jax import pytrees
from compilefarm._reasons import Code
from compilefarm._steps.values import Policy, Request, Result
from compilefarm._storage import eviction


def test_work_on_the_callers_thread_follows_the_order_of_the_jobs():
    jobs = [Job.of(Request(name, None, None, None, Policy())) for name in "abc"]
    driver, futures, order = Driver(jobs, in_background=False), {job: Future() for job in jobs}, []

    def course(job):
        if (yield Elsewhere(futures[job], "queued")):
            yield Here(lambda: order.append(job.request.label))
        return Result(job.request.label, "local")

    for job in jobs:
        driver.start(job, course(job))
    for job, needs_the_caller, expected in (jobs[2], True, ""), (jobs[0], True, "a"), (jobs[1], False, "ac"):
        futures[job].set_result(needs_the_caller)
        driver.wait(jobs[0] if not jobs[0].is_done else jobs[2], timeout=0)
        assert "".join(order) == expected
    assert all(job.is_done for job in jobs)


def test_a_report_has_a_code_and_the_docs_list_them_all(farm):
    def f(a):
        return a * 3

    options = [{}, {}, {"salt": "s"}, {"retrace": "always"}]
    codes = [farm.compile_all(f, (x,), **option).reports[0].code for option in options]
    assert codes == ["new", None, "changed", "retrace_always"]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/reasons.md").read_text())))
    assert sorted(listed) == sorted(code.name.lower() for code in Code)


def test_eviction_never_runs_under_the_drivers_lock(farm, monkeypatch):
    drivers, held, stock = [], [], Driver.__init__
    monkeypatch.setattr(Driver, "__init__", lambda self, *args: (stock(self, *args), drivers.append(self))[0])
    monkeypatch.setattr(eviction, "enforce", lambda *_: held.append(drivers[-1]._changed._is_owned()))
    for wait in True, False:
        went(farm.compile_all(lambda a, k=wait: a * k, (x,), wait=wait).wait(), "worker")
    assert len(held) >= 2 and not any(held)


@pytest.mark.parametrize("wait", [True, False])
def test_only_the_callers_thread_makes_a_class(farm, monkeypatch, wait):
    def f(a):
        class Inner(typing.NamedTuple):
            value: jax.Array

        return Inner(jax.pure_callback(lambda given: Inner(given).value, a, a))[0]

    threads, stock = [], pytrees.holding_registrations
    monkeypatch.setattr(pytrees, "holding_registrations", lambda: threads.append(threading.current_thread()) or stock())
    for route in "worker", "cached":
        function = farm.compile_all(f, (x,), wait=wait)
        assert (function(x)[0], routes(function)) == (1, [route])
    assert threads == [threading.current_thread()] * 2


def test_another_threads_registration_goes_through_while_a_class_is_made():
    node = type("Node", (), {})
    with pytrees.holding_registrations():
        thread = threading.Thread(target=jax.tree_util.register_static, args=[node])
        thread.start(), thread.join()
    assert jax.tree.leaves(node()) == []


def test_hosts_that_compile_together_leave_the_compile_to_jax(tmp_path, monkeypatch):
    went(cf.compile_all(lambda a: a * 7, (x,), workers=0, cache=tmp_path), "local")
    went(cf.compile_all(lambda a: a * 7, (x,), workers=0, cache=tmp_path), "retraced")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with jax._src.config.share_binary_between_hosts(True):
        function = cf.compile_all(lambda a: a * 7, (x,), workers=0, cache=tmp_path)
    assert (function(x)[0], routes(function)) == (7, ["local"])
