"""The pytest plugin, in suites of its own."""

import os
import re
import signal

import pytest
from sandbox import PYTEST, finished, is_running, until

HEADER = """
    import os, sys, time
    import jax, numpy as np, pytest
    from checks import *
    precompile = pytest.mark.precompile
"""


def test_it_is_inert_until_asked(box):
    box.write(
        "test_it.py",
        """
        import sys, threading
        def test_it():
            ours = {name for name in sys.modules if name.startswith("compilefarm.")}
            assert ours == {f"compilefarm.{name}" for name in ("_process", "_unmocked", "_pytest", "_pytest.plugin")}
            assert "jax" not in sys.modules and threading.active_count() == 1
        """,
    )
    assert "compile most" not in box.run(python=PYTEST).stdout
    assert not box.cache.exists()
    box.run(
        "-W",
        "error",
        python=("-c", f"import compilefarm, pytest; raise SystemExit(pytest.main({list(PYTEST[2:])} + ['-Werror']))"),
    )


MARKED = """
    import helpers
    import tracers
    def numbered(number):
        def function(a):
            tracers.sign("order", number)
            return a * number
        return function
    def helped(a):
        return helpers.gain(a) + float(os.environ.get("OFFSET", 0))
    def broken(a):
        return a.no_such_thing  # The user's line.
    def unique(a):
        with open(__file__):
            calls.append(1)
        return a
    calls = []

    def test_jobs_compile_while_earlier_tests_run():
        while os.environ["ROUTE"] == "worker" and len(signers("order")) < 3:
            time.sleep(0.02)
        assert not calls

    @pytest.mark.parametrize("number", [
        *(pytest.param(n, marks=precompile(numbered(n), (x,))) for n in (3, 1, 2)),
        pytest.param(8, marks=[precompile(numbered(8), (x,)), pytest.mark.skipif(True, reason="")]),
        pytest.param(9, marks=precompile(numbered(9), (x,)), id="unselected"),
    ])
    @precompile(broken, (x,))
    def test_a_parameters_marker_comes_first(compiled, number):
        with no_jax_compiles():
            assert compiled(x).tolist() == (x * number).tolist()
        went(compiled, os.environ["ROUTE"])

    @pytest.mark.parametrize("size", [2, 5])
    @precompile(jax.numpy.sum, spec=lambda size: (np.ones(size, np.float32),))
    def test_a_spec_from_parameters(compiled, size, recwarn):
        assert compiled(np.ones(size, np.float32)) == size and not recwarn
        went(compiled, os.environ["ROUTE"])

    @precompile(helped, (x,))
    class TestPatches:
        def test_helper(self, compiled, monkeypatch):
            monkeypatch.setattr(helpers, "gain", lambda a: a * 100)
            assert compiled(x)[0] == 100
        def test_original(self, compiled):
            assert compiled(x)[0] == 2
            farmed(compiled)
        def test_variable(self, compiled, monkeypatch):
            monkeypatch.setenv("OFFSET", "5")
            assert compiled(x)[0] == 7

    @precompile(unique, (x,))
    def test_side_effects_happen_in_the_test(compiled):
        assert not calls and compiled.wait() and calls == [1]

    @precompile(broken, (x,))
    def test_broken(compiled):
        compiled(x)
    @precompile(helped, [x, x])
    def test_wrong_spec(compiled): pass
    @precompile(helped, (x,), workers=3)
    def test_wrong_option(compiled): pass
    def test_no_marker(compiled): pass

    def test_the_farm(compile_farm):
        assert compile_farm.compile_all(abs, (x,))(-x)[0] == 1
"""


def test_markers(box):
    box.write("helpers.py", "def gain(a): return a * 2")
    box.write("test_it.py", HEADER + MARKED)
    box.write("pytest.ini", "[pytest]\ncompilefarm_workers = 1\ncompilefarm_cache = ours")
    for route, order in ("worker", [3, 1, 2]), ("cached", []):
        output = box.run("-k", "not unselected", "--strict-markers", python=PYTEST, status=1, ROUTE=route).stdout
        assert "1 failed, 11 passed, 1 skipped, 1 deselected, 3 errors" in output, output
        assert re.search(r">\s+return a.no_such_thing  # The user's line", output)
        assert all(text in output for text in ("could mean two things", "argument 'workers'", "has no such marker"))
        assert box.take("order") == order
    assert list(box.home.glob("ours/v1/programs/*/*")) and not box.cache.exists()


def test_xdist_compiles_each_program_once_on_a_shared_budget_and_sums_up_once(box):
    box.write("conftest.py", "import os\nos.environ['JAX_ENABLE_X64'] = '1'\nimport xla_log")
    box.write("pyproject.toml", "[tool.pytest.ini_options]\ncompilefarm_workers = 2")
    box.write(
        "test_it.py",
        HEADER
        + """
    def times(k):
        def function(a):
            sign()
            return a * k
        return function

    @pytest.mark.parametrize("again", range(2))
    @pytest.mark.parametrize("k", [pytest.param(k, marks=precompile(times(k), (x,))) for k in range(2, 8)])
    def test_marked(compiled, k, again):
        assert compiled(x)[0] == k
        farmed(compiled)

    @pytest.mark.parametrize("again", range(4))
    @pytest.mark.parametrize("size", [2, 3])
    def test_plain(size, again):
        assert jax.jit(lambda a: a + 1)(np.ones(size)).dtype == "float64"

    def test_workers(compile_farm):
        assert compile_farm._pool.workers == 1
    """.replace("compiled(x)[0]", "np.asarray(compiled(x))[0]"),
    )
    for compiles, traces, headline in (2, 6, r"\d+ hits, [2-8] compiles"), (0, 0, "20 hits, 0 compiles"):
        output = box.run("--compilefarm", "-n2", python=PYTEST).stdout
        assert (len(box.take("compilers")), len(box.take("tracers"))) == (compiles, traces), output
        assert len(re.findall(f"^compilefarm: {headline}", output, re.MULTILINE)) == 1, output
        assert len(re.findall(r"loaded  test_it.py::test_", output)) == 10


STUCK = """
    def stuck(a):
        sign()
        time.sleep(600)
    def test_first():
        while not signers():
            time.sleep(0.02)
        sign("started")
        assert os.environ["ENDING"] != "fail"
    @precompile(stuck, (x,))
    def test_stuck(compiled):
        compiled(x)
"""


@pytest.mark.parametrize("ending", ["fail", "interrupt"])
def test_ending_early_leaves_nothing_running(box, ending):
    box.write("test_it.py", HEADER + STUCK)
    process = box.start("-x", python=PYTEST, ENDING=ending)
    until((box.home / "started").exists)
    if ending == "interrupt":
        os.kill(process.pid, signal.SIGINT)
    finished(process, status=1 if ending == "fail" else 2)
    workers = box.take("tracers")
    assert len(workers) == 1 and not is_running(workers[0])


def test_collecting_starts_nothing_and_a_wrong_setting_is_named(box):
    box.write("test_it.py", HEADER + STUCK)
    box.write("conftest.py", "import psutil\ndef pytest_terminal_summary(): assert not psutil.Process().children()")
    box.run("--collect-only", "--compilefarm", python=PYTEST)
    assert not box.cache.exists()
    assert "compilefarm_workers must be" in box.run("-o", "compilefarm_workers=many", python=PYTEST, status=4).stderr


def test_a_job_built_ahead_is_credited_though_it_is_still_ending(box):
    box.write("test_it.py", HEADER + """
    import threading
    from compilefarm._driver import history
    stored = threading.Event()
    history.remember = lambda *_: stored.set() or time.sleep(1)  # It is called just after the entry is stored.
    @precompile(lambda a: a * 2, (x,))
    def test_it(compiled):
        assert stored.wait(200)
        went(compiled, "worker")
    """)  # fmt: skip
    box.run(python=PYTEST)
