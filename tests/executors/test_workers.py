"""Workers see what the parent sees, start from any parent, and never outlive it."""

import importlib
import os
import random
import signal
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from checks import farmed, identical, no_jax_compiles, routes, sign, signers, went, x
from sandbox import FOUR_CPUS, PRELUDE, finished, is_running, until

import compilefarm as cf
from compilefarm._executors import host, launch

SMOKE = """
    class Model:
        gain = 2
        def __call__(self, a):
            sign()
            return jnp.linalg.solve(jnp.diag(a), a) * self.gain
    jnp.ones(3).sum().block_until_ready()
    function = cf.compile_all(Model(), (x,))
    assert routes(function) == ["worker"] and function(x).tolist() == [2, 2, 2]
    assert signers() and os.getpid() not in signers()
    print("finished")
"""


def program(text):
    return PRELUDE + textwrap.dedent(text)


def test_a_script_without_a_main_guard(box):
    result = box.script(SMOKE, "import psutil; assert not psutil.Process().children()").run()
    assert (result.stdout, result.stderr) == ("finished\n", "")


def test_python_dash_c(box):
    assert box.run(python=["-c", program(SMOKE)]).stdout == "finished\n"


def test_a_daemon_process_and_a_thread_that_has_ended(box):
    box.write("smoke.py", program(SMOKE))
    box.script("""
        import importlib, multiprocessing, threading
        if __name__ == "__main__":
            daemon = multiprocessing.get_context("spawn").Process(target=importlib.import_module, args=["smoke"], daemon=True)
            daemon.start()
            farm = cf.Farm()
            opener = threading.Thread(target=farm.__enter__)
            opener.start(); opener.join()
            farmed(farm.compile_all(jnp.sin, (x,)))
            daemon.join()
    """)
    assert box.run().stdout == "finished\n"


def test_a_jupyter_kernel(box):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(ip="127.0.0.1", connection_file=str(box.home / "kernel.json"))
    manager.start_kernel(cwd=str(box.home), env=box.environment(IPYTHONDIR=str(box.home / "ipython")))
    client, output = manager.client(), []
    cells = [
        program(SMOKE),
        "K = 2\ndef f(a):\n    time.sleep(1.2)\n    return a * K\nassert cf.compile_all(f, (x,))(x)[0] == 2",
        "K = 3\nfunction = cf.compile_all(f, (x,))\nwent(function, 'worker')\nassert function(x)[0] == 3",
        "K = 2\nwent(cf.compile_all(f, (x,)), 'cached')",
    ]
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=200, output_hook=output.append)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "1/1 done" in "".join(message["content"].get("text", "") for message in output)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("likelihoods", 1),
        ("jacobians", 1),
        ("samplers", 1),
        ("slices", 9),
        ("transformer", 1),
        ("odes", 1),
        ("spectra", 2),
    ],
)
def test_the_workloads_cold_and_then_warm(box, name, count):
    box.script(f"""
        import pickle, psutil
        from workloads.{name} import jobs
        jobs = dict(list(jobs().items())[:{count}])
        with no_jax_compiles():
            functions = cf.compile_all(jobs)
            answers = [functions[name](*args) for name, (_, args) in jobs.items()]
        for function in functions.values():
            went(function, *sys.argv[1:])
        if sys.argv[1] == "cached":
            assert "compilefarm._executors.host" not in sys.modules
            identical(answers, [(f if hasattr(f, "lower") else jax.jit(f))(*args) for f, args in jobs.values()])
    """)
    box.run("worker", "retraced", **FOUR_CPUS)
    box.run("cached", **FOUR_CPUS)


@pytest.mark.parametrize(
    "context",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: importlib.import_module("jax.experimental.xla_metadata").set_xla_metadata(tag="t", other="u"),
    ],
)
def test_a_job_carries_the_callers_context_and_leaves_none_behind(farm, context):
    def f(a):
        return jax.random.normal(jax.random.key(0), (3, 3)).astype(a.dtype) @ a, jnp.asarray(1.5)

    with context():
        inside = farm.compile_all(f, (x,))
        identical(inside(x), jax.jit(lambda a: f(a))(x))
        assert ("tag" in inside.reports[0].compiled.as_text()) == ("tag" in jax.jit(lambda a: f(a)).lower(x).as_text())
    outside = farm.compile_all(f, (x,))
    farmed(inside)
    went(outside, "worker", "retraced")
    identical(outside(x), jax.jit(lambda a: f(a))(x))


def test_a_context_that_cannot_be_set_elsewhere_keeps_the_job_here(box):
    box.script("""
        mode = jax.make_user_context()
        with mode("on"):
            function = cf.compile_all(jnp.sin, (x,))
        assert routes(function) == ["local"] and "user context" in function.reports[0].reason
    """).run()


def test_flags_set_after_the_backend_started_do_not_reach_the_executable(box):
    box.script("""
        jax.devices()
        os.environ["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=true"
        function = cf.compile_all(jnp.sin, (x,))
        assert routes(function) == ["local"] and "XLA_FLAGS" in function.reports[0].reason
    """).run()


def test_random_draws_follow_the_order_of_the_request(farm):
    def drawing(draw):
        return lambda a: a * 0 + draw()

    draws = [np.random.random, random.random, np.random.random, random.random]
    random.seed(1), np.random.seed(1)
    expected = [np.float32(draw()) for draw in draws]
    random.seed(1), np.random.seed(1)
    functions = farm.compile_all(list(map(drawing, draws)), (x,))
    assert [function(x)[0] for function in functions] == expected


def test_reseeding_is_noticed_every_time(farm):
    def f(a):
        np.random.seed(0)
        return a * np.random.random()

    assert all("numpy.random" in report.reason for report in farm.compile_all(f, [(x,), (x[:1],), (x[:2],)]).reports)


def test_a_set_is_iterated_in_the_parents_order(farm):
    names = {f"name {i}" for i in range(20)}
    kept = farm.compile_all(lambda: jnp.array([int(name[5:]) for name in names]), ())
    made = farm.compile_all(lambda: jnp.array([int(name[5:]) for name in set(sorted(names))]), ())  # noqa: C414
    farmed(kept)
    assert kept().tolist() == [int(name[5:]) for name in names]
    assert made().tolist() == [int(name[5:]) for name in set(sorted(names))]  # noqa: C414


def test_equal_programs_compile_once_and_keep_their_own_convention(farm):
    def first(a, b):
        return a * 2

    def second(a, b):
        return {"b": b * 2}["b"]

    functions = farm.compile_all([first, second], (x, x))
    assert sorted(route for function in functions for route in routes(function)) == ["retraced", "worker"]
    assert [function(x, -x)[0] for function in functions] == [2, -2]


def test_warnings_from_tracing_reach_the_caller(farm):
    with pytest.warns(UserWarning, match="float64"):
        farmed(farm.compile_all(lambda a: a + jnp.zeros(3, "float64"), (x,)))


def test_no_workers_means_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPILEFARM_WORKERS", "0")
    with pytest.warns(UserWarning, match="timeout cannot be enforced"):
        function = cf.compile_all(lambda a: sign() or a + 1, (x,), cache=False, timeout=5)
    assert (routes(function), function.reports[0].reason, signers()) == (["local"], "workers is 0", [os.getpid()])
    with no_jax_compiles():
        assert function(x).tolist() == [2, 3, 4]


def test_the_local_route_disturbs_no_other_jit():
    other = jax.jit(lambda a: a - 7)
    other(x)
    cf.compile_all(lambda a: other(a), (x,), workers=0, cache=False)
    with no_jax_compiles():
        other(x)


def signing(k):
    return lambda a: sign() or a * k


def test_a_farm_keeps_small_workers_and_replaces_large_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cf.Farm(workers=1, cache=False) as farm:
        for k in 1, 2:
            farm.compile_all(signing(k), (x,))
        (worker,) = set(signers())
        assert psutil.Process(worker).memory_full_info().uss < 150e6
        farm.compile_all(lambda a: (vars(importlib.import_module("wave")).update(w=np.ones(25_000_000)), a)[1], (x,))
        until(lambda: not is_running(worker))
        monkeypatch.setattr(host, "_RECYCLE_ABOVE", 0)
        farm.compile_all([signing(k) for k in (3, 4)], (x,))
        assert len(set(signers())) == 3


def test_a_worker_or_fork_server_killed_while_idle_costs_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cf.Farm(workers=1, cache=False) as farm:
        for k, victim in enumerate([lambda worker: worker, psutil.Process.parent, None]):
            went(farm.compile_all(signing(k), (x,)), "worker")
            if victim:
                victim(psutil.Process(signers()[-1])).kill()
                until(lambda: not is_running(signers()[-1]))


def test_a_fork_server_that_is_slow_to_be_seen_dead_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cf.Farm(workers=1, cache=False) as farm:
        server = farm._pool._host._fork_server.process
        server.kill()
        server.wait()
        monkeypatch.setattr(server, "poll", lambda: None)
        went(farm.compile_all(signing(1), (x,)), "worker")


def test_a_fork_server_that_cannot_start_is_not_tried_for_every_job(tmp_path, monkeypatch):
    log = tmp_path / "starts"
    with cf.Farm(workers=1, cache=False) as farm:
        with monkeypatch.context() as patch:
            patch.setattr(launch, "_BOOTSTRAP", f"open({str(log)!r}, 'a').write('.')")
            farm._pool._host.stop()
            function = farm.compile_all(abs, [(np.ones(size, np.float32),) for size in range(20)])
        assert {report.code for report in function.reports} == {"worker_failed"}
        assert len(log.read_text()) < 20
        identical(function(-x), jax.jit(abs)(-x))
        went(farm.compile_all(abs, (x,)), "worker")


def test_workers_are_fresh_interpreters_once_the_fork_server_has_a_backend(box):
    box.write("site-packages/eager.py", "import jax.numpy as jnp\nONE = jnp.ones(())\ndef one(): return ONE")
    box.script("""
        sys.path.append("site-packages")
        import eager
        function = cf.compile_all(lambda a: a + eager.one(), (x,))
        assert routes(function) == ["worker"] and function(x)[0] == 2
    """).run()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_parent_not_even_with_a_fork_of_it_alive(box, how):
    box.script("""
        import tracers
        def forever(a):
            tracers.start("sleep", "600")
            sign()
            time.sleep(600)
        with cf.Farm() as farm:
            if os.fork() == 0:
                sign("forks"); os.closerange(1, 3); time.sleep(600)
            farm.compile_all(forever, (x,))
    """)
    parent = box.start()
    until(lambda: signers(box.home / "tracers") and signers(box.home / "forks"))
    (fork,) = signers(box.home / "forks")
    family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True) if child.pid != fork]
    try:
        parent.send_signal(how)
        finished(parent, -how)
        assert len(family) == 3
        until(lambda: not any(map(is_running, family)), 10)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_an_interactive_process_keeps_its_fork_server_and_no_worker(box):
    box.script("""
        import importlib, psutil, colorsys
        from sandbox import until

        def server(gain):
            went(cf.compile_all(lambda a: a * gain, (x,)), "worker")
            until(lambda: len(psutil.Process().children(recursive=True)) == 1)
            return psutil.Process().children()[0].pid

        sys.ps1 = ">>> "
        first = server(2)
        assert server(3) == first
        os.environ["READ_ON_IMPORT"] = "1"
        second = server(4)
        importlib.reload(colorsys)
        third = server(5)
        os.kill(third, 9)
        print(first, second, third, server(6))
    """)
    servers = set(map(int, box.run().stdout.split()))
    assert len(servers) == 4
    until(lambda: not any(map(is_running, servers)))
