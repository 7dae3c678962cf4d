"""wait=False, and the signatures that are guessed after an edit."""

import os
import pathlib

import jax
import numpy as np
import psutil
import pytest
import tracers
from checks import routes, sign, signers, x
from sandbox import finished, is_running, until

import compilefarm as cf
from compilefarm._driver import guesses
from compilefarm._jax.signature import Signature
from compilefarm._storage.store import Store


def gated(name):
    def f(a):
        sign()
        with open("order", "a") as log:
            log.write(name)
        until(lambda: tracers.exists("open") or name.isupper())
        return a * ord(name)

    return f


def test_a_call_waits_for_its_own_job_which_moves_to_the_front(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    functions = cf.compile_all({name: gated(name) for name in "aBCD"}, (x,), wait=False, workers=1, cache=False)
    (worker,) = until(signers)
    assert psutil.Process(worker).nice() == min(psutil.Process().nice() + 10, 19)
    assert not functions["a"].ready and routes(functions["a"]) == [None]
    promote = type(functions["D"]._pool).promote
    monkeypatch.setattr(
        type(functions["D"]._pool), "promote", lambda *args: (promote(*args), open("open", "w").close())
    )
    assert functions["D"](x)[0] == ord("D")
    assert all(function.wait().ready for function in functions.values())
    assert pathlib.Path("order").read_text() == "aDBC"
    until(lambda: not is_running(worker))


def test_jobs_are_snapshotted_when_they_are_requested(farm):
    weights, settings, log = np.ones(100_000, np.float32), {"k": 2}, (n for n in [5, 6])
    cases = [lambda a: a * weights[7] * settings["k"], lambda a: (a[0] * weights)[:3], lambda a: a * next(log)]
    farm.compile_all(cases[1], (x,))
    functions = farm.compile_all(cases, (x,), wait=False)
    weights[:], settings["k"] = 9, 9
    assert next(log) == 6
    assert [function(x)[0] for function in functions] == [2, 1, 5]


@pytest.mark.parametrize("change", [None, "state", "random"])
def test_a_late_fall_back_raises_if_the_state_has_changed(farm, change):
    settings = {"k": 2}
    function = farm.compile_all(lambda a: a * settings["k"] + 0 * np.random.random(), (x,), wait=False)
    if change is None:
        until(lambda: function.ready)
        assert function(x)[0] == 2 and routes(function) == ["local"]
        return
    settings.update(k=3) if change == "state" else np.random.random()
    with pytest.raises(cf.CompileError, match=r"since it was requested (`settings.'k'.` changed|random numbers)"):
        function(x)


def test_a_failure_waits_for_the_call(farm):
    function = farm.compile_all({"f": lambda a: a.missing}, (x,), wait=False)["f"]
    with pytest.raises(cf.CompileError, match="f: AttributeError"):
        function.wait()


def test_jobs_that_outlive_their_farm_go_on_when_they_are_wanted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cf.Farm(workers=1, cache=False) as farm:
        functions = farm.compile_all([gated("a"), gated("b")], (x,), wait=False)
        (worker,) = until(signers)
    assert not is_running(worker)
    pathlib.Path("open").touch()
    assert [function(x)[0] for function in functions] == [ord("a"), ord("b")]


def test_exit_is_clean_with_work_in_flight(box):
    box.script("""
        from workloads.samplers import jobs
        def forever(a):
            sign()
            time.sleep(600)
        cf.compile_all(forever, (x,), wait=False)
        while not signers():
            time.sleep(0.01)
        cf.compile_all(dict(list(jobs().items())[:3]), wait=False, workers=0)
    """)
    assert box.run().stderr == ""
    assert not is_running(*signers(box.home / "tracers"))


def test_after_an_edit_recent_signatures_are_compiled_ahead_and_quietly(box):
    program = """
        import dataclasses
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Batch:
            data: jax.Array
        @cf.jit
        def f(batch):
            sign()
            assert len(batch.data) != {broken}
            return batch.data * {gain}
        assert f(Batch(x))[0] == {gain}
        input()
        assert f(Batch(x[:2]))[0] == {gain}
        if {broken} != 1:
            f(Batch(x[:1]))
        print(*routes(f))
    """
    assert finished(box.script(program.format(gain=2, broken=0)).start(), input="\n").stdout == "worker worker worker\n"
    process = box.script(program.format(gain=3, broken=1)).start()
    until(lambda: len(signers(box.home / "tracers")) == 6)
    result = finished(process, input="\n")
    assert (result.stdout, result.stderr) == ("worker cached\n", "")
    assert len(signers(box.home / "tracers")) == 6


def test_the_memory_of_signatures_is_bounded_in_number_and_age(tmp_path, monkeypatch):
    store, jitted = Store(str(tmp_path / "cache")), jax.jit(abs)
    for size in range(40):
        guesses.note(store, jitted, Signature.of(jitted, [np.ones(size)], {})[0])
    assert [signature.leaves[0].shape[0] for signature in guesses.recall(store, jitted)] == list(range(39, 23, -1))
    monkeypatch.setattr(guesses, "_RECENT", -1)
    assert guesses.recall(store, jitted) == []


def test_a_queued_job_keeps_the_environment_that_it_was_requested_in(tmp_path, monkeypatch):
    def f(a):
        return a * int(os.environ["GAIN"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAIN", "2")
    _, earlier = cf.compile_all([gated("a"), f], (x,), wait=False, workers=1, cache="cache")
    monkeypatch.setenv("GAIN", "3")
    later = cf.compile_all(f, (x,), cache="cache")
    pathlib.Path("open").touch()
    assert (earlier(x)[0], later(x)[0]) == (2, 3)
