"""The program's own process: its signals, its memory, its mocks and its exit."""

import shutil
import threading

import pytest
from checks import x
from sandbox import PYTEST, finished, until

import compilefarm as cf
from compilefarm._driver.dispatch import Dispatch
from compilefarm._executors.host import Host

AUTO = ("-m", "compilefarm", "run", "--retrace", "auto", "main.py")


@pytest.mark.parametrize("jit", ["jax.jit", "cf.jit"])
@pytest.mark.parametrize("where", ["_fingerprint.graph:Graph._array", "_storage.entry:Entry.decode"])
def test_what_a_signal_handler_raises_reaches_the_program(box, jit, where):
    box.script(f"""
        import pkgutil, signal
        def alarm(*_): raise TimeoutError("the alarm")
        signal.signal(signal.SIGALRM, alarm)
        {jit}(lambda a: a * x)(x)
        owner, _, name = "compilefarm.{where}".rpartition(".")
        owner = pkgutil.resolve_name(owner)
        original = vars(owner)[name]
        def interrupted(*_):
            setattr(owner, name, original)
            signal.raise_signal(signal.SIGALRM)
        if sys.argv[1:]:
            setattr(owner, name, interrupted)
            with raises(TimeoutError, match="the alarm"): {jit}(lambda a: a * x)(x)
            assert signal.getsignal(signal.SIGALRM) is alarm and {jit}(lambda a: a * x)(x)[2] == 9
    """)
    box.run(python=AUTO), box.run("interrupt", python=AUTO)


@pytest.mark.parametrize("table", ["TABLE", "np.full(12_500_000, n, 'f')"], ids=["shared", "one each"])
def test_the_queue_of_jobs_is_bounded_in_bytes(box, table):
    box.script(f"""
        import resource
        TABLE = np.ones(50_000_000, "f")
        def scaled(table): return jax.jit(lambda a: a * table[:4].sum())
        for n in range(1, 21): scaled({table})(np.ones(n, "f"))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, flush=True)
        os._exit(0)
    """)
    assert int(box.run(python=AUTO).stdout) < int(box.run().stdout) + 300


MOCKING = """
    import os, subprocess, time
    from unittest import mock
    import freezegun, jax, numpy as np, pytest
    import compilefarm as cf
    x = np.ones(2, "f")
    jax.jit(jax.numpy.sin).lower(x)  # JAX cannot import its lowering twice, as pyfakefs would have it do.

    def work(k):
        assert jax.jit(lambda a: jax.numpy.sin(a) * 0 + k)(x)[0] == k and cf.jit(lambda a: a * k)(x)[0] == k

    def read_gain(a): return a * float(os.getenv("GAIN", 1))

    def test_a_fake_file_system(fs):
        work(1)
        assert os.listdir("/") == ["tmp"] and not os.listdir("/tmp")

    @pytest.mark.parametrize("k, name", list(enumerate(
        ["builtins.open", "time.monotonic", "time.perf_counter", "time.sleep", "subprocess.Popen", "os.replace"], 2
    )))
    def test_a_mock(k, name):
        work(k + 100)
        with mock.patch(name, side_effect=time.time if name in ("time.monotonic", "time.perf_counter") else None) as fake:
            work(k)
        assert name.startswith("time.") or not fake.called

    def test_a_frozen_clock():
        with freezegun.freeze_time("2001-01-01"): work(20)

    def test_another_environment():
        assert cf.jit(read_gain)(x)[0] == 1
        with mock.patch("os.environ", {"GAIN": "3"}): assert cf.jit(read_gain)(x)[0] == 3
        with mock.patch.dict(os.environ, clear=True): assert jax.jit(lambda a: a * 21)(x)[0] == 21
"""


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_a_suites_mocks_move_nothing(box, mode):
    box.write("test_it.py", MOCKING)
    for _ in range(2):
        run = box.run("--compilefarm-retrace", mode, "-Werror::pytest.PytestWarning", python=PYTEST)
        assert "cannot" not in run.stdout
    assert " 0 compiles" in run.stdout
    box.run(python=("-m", "compilefarm", "cache", "verify"))


@pytest.mark.parametrize(("owner", "method"), [(Host, "free_memory"), (Dispatch, "attempt")])
def test_a_thread_that_dies_fails_its_jobs(monkeypatch, owner, method):
    def die(*_):
        assert threading.current_thread() is not threading.main_thread()
        raise SystemExit

    monkeypatch.setattr(owner, method, die)
    with pytest.raises(cf.CompileError, match="a thread of compilefarm's died") as caught:
        cf.compile_all([lambda a: a + 1, lambda a: a + 2], (x,), cache=False, workers=1)
    assert len(caught.value.failures) == 2


STUCK = """
    import tracers
    caller = os.getpid()
    def f(a):
        if tracers.pid() != caller: time.sleep(600)
        return a + 1
    print(jax.jit(f)(x)[0], flush=True)
"""


def test_exit_says_what_it_waits_for_and_gives_up(box):
    assert (
        "key(s) for the next run. Ctrl-C skips this."
        in box.script(STUCK).start(python=AUTO).communicate(timeout=300)[1]
    )


def test_ctrl_c_skips_the_wait_at_exit_whichever_thread_gets_it(box):
    interrupting = """
        import signal, threading
        threading.Thread(target=lambda: (os.read(0, 1), signal.raise_signal(signal.SIGINT)), daemon=True).start()
    """
    box.script("from compilefarm._driver import certifying; certifying._TO_START_A_WORKER = 600", STUCK, interrupting)
    process = box.start(python=AUTO)
    until(lambda: "finishing" in process.stderr.readline())
    assert "Traceback" not in finished(process, input="!").stderr


@pytest.mark.parametrize("python", [("main.py",), ("-m", "compilefarm", "build", "main.py:jobs")])
def test_ctrl_c_is_not_lost_in_a_garbage_collection(box, python):
    box.script("""
        import gc, signal, threading
        def interrupt(*_):
            if os.path.exists("tracing") and threading.current_thread() is threading.main_thread():
                gc.callbacks.remove(interrupt), gc.set_threshold(700), signal.raise_signal(signal.SIGINT)
        def f(a): sign("tracing"), time.sleep(600)
        jobs = {"f": (f, (x,))}
        gc.callbacks.append(interrupt), gc.set_threshold(1)
        if __name__ == "__main__":
            with raises(KeyboardInterrupt): cf.compile_all(jobs)
    """).run(python=python, status=130 * (len(python) > 1))


def test_a_cache_that_takes_nothing_is_named_and_starts_no_worker(box):
    box.script("""
        import psutil
        print(jax.jit(lambda a: a * 2)(x)[0], len(psutil.Process().children()))
    """)
    box.run(python=AUTO[:3] + AUTO[-1:])
    for kind in "history", "functions":
        shutil.rmtree(box.cache / "v1" / kind, ignore_errors=True)
        (box.cache / "v1" / kind).write_text("A file is in the way.")
    run = box.run(python=AUTO)
    assert run.stdout == "2.0 0\n" and "cannot write to the cache" in run.stderr
