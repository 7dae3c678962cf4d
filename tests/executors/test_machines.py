"""Other CPUs and other systems."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import types

import jax
import pytest
from checks import signers
from hypothesis import given
from hypothesis import strategies as st
from sandbox import finished, is_running, until

from compilefarm._jax import cpu, target

JOB = """
    import pickle
    def f(a): return jnp.tanh(jnp.outer(a, jnp.arange(256.0)) / 99).sum(), jnp.sort(a * 3)
    function = cf.compile_all(f, (x,), workers=int(os.environ.get("WORKERS", 1)))
    np.testing.assert_allclose(function(x)[0], np.tanh(np.outer(x, np.arange(256)) / 99).sum(), rtol=1e-5)
    print(*routes(function), *routes(pickle.loads(pickle.dumps(function))))
"""
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the baselines are x86's")


def route(box, **options):
    return box.run(**options).stdout.split()[0]


@x86
def test_a_baseline_is_a_target_of_its_own_on_any_number_of_cores(box):
    box.script(JOB)
    if cpu._native() is None:
        assert "cannot compile for another CPU" in box.run(status=1, COMPILEFARM_CPU="x86-64-v2").stderr
        return
    assert box.run(COMPILEFARM_CPU="x86-64-v2", WORKERS="0").stdout == "local cached\n"
    assert [route(box, COMPILEFARM_CPU="x86-64-v2", NPROC=count) for count in "13"] == ["retraced", "cached"]
    assert route(box) == "worker"


@x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64") or cpu._native() is None, reason="needs qemu-user and a newer JAX")
def test_a_baseline_runs_on_an_older_cpu(box):
    box.script(JOB).run(COMPILEFARM_CPU="x86-64-v3")

    def on_haswell(baseline):
        command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "main.py"]
        variables = box.environment(COMPILEFARM_CPU=baseline)
        return subprocess.run(command, cwd=box.home, env=variables, capture_output=True, text=True)

    run = on_haswell("x86-64-v3")
    assert run.stdout == "cached cached\n", run.stderr


def test_a_baseline_that_cannot_be_met_is_an_error(monkeypatch):
    monkeypatch.setattr(cpu, "_native", lambda: cpu.Machine("x86_64", "old", "+sse2,-avx2"))
    for name, words in (
        ("x86-64-v3", r"\(old\) cannot run code for x86-64-v3"),
        ("pentium", "COMPILEFARM_CPU: .* is not a choice"),
    ):
        monkeypatch.setenv("COMPILEFARM_CPU", name)
        with pytest.raises((RuntimeError, ValueError), match=words):
            cpu.baseline.__wrapped__()


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 1 << 63) | st.binary(max_size=300))))
def test_a_topologys_fields_survive(fields):
    assert cpu._fields(cpu._message(fields)) == fields


def test_xlas_thread_count_is_in_the_target(box):
    box.script(JOB)
    assert [route(box, NPROC=count) for count in "131"] == ["worker", "worker", "cached"]


def test_the_cuda_libraries_are_in_the_target(monkeypatch):
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91000, cublas_get_version=lambda: 120900)
    monkeypatch.setitem(sys.modules, "jax_cuda12_plugin._versions", versions)
    assert target.cuda_libraries() == "cudnn 91000, cublas 120900"


def test_a_gpus_target_has_ptxas_and_not_the_cpu(monkeypatch, tmp_path):
    (tmp_path / "ptxas").write_text("#!/bin/sh\necho Cuda compilation tools, release 12.9, V12.9.86")
    (tmp_path / "ptxas").chmod(0o700)
    gpu = types.SimpleNamespace(platform="gpu", client=jax.devices()[0].client, device_kind="H100")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(vars(sys.modules["jax._src.lib"]), "cuda_path", None)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert target.target()["ptxas"] == "12.9.86" and target.target().keys().isdisjoint(target.host())
    assert target.earlier_targets()[0].items() >= target.host().items()


def test_neither_pythons_patch_version_nor_etils_costs_a_compile(box):
    box.script(
        "import platform\nplatform.python_version = lambda real=platform.python_version(): os.environ.get('AS', real)",
        JOB,
    )
    assert [route(box), route(box, AS="3.99.1")] == ["worker", "retraced"]
    box.write("hidden/etils.py", "raise ImportError")
    assert route(box, PYTHONPATH=f"{box.home / 'hidden'}:{box.environment()['PYTHONPATH']}") == "cached"


AS_ON_WINDOWS = """
    from compilefarm._executors import launch
    launch.CAN_PASS_DESCRIPTORS = False
"""


def test_workers_without_a_fork_server(box):
    box.script(
        AS_ON_WINDOWS,
        """
        large = np.arange(1e6, dtype=np.float32)
        def slow(a):
            time.sleep(60)
        function = cf.compile_all(lambda a: a * large[-3:], (x,))
        print(*routes(function), function(x)[0], flush=True)
        if routes(function) == ["worker"]:
            with raises(cf.CompileError) as caught:
                cf.compile_all({"slow": slow, "fatal": lambda a: os._exit(7)}, (x,), timeout=2)
            assert "timeout" in str(caught.value) and "exited with status 7" in str(caught.value)
        """,
    )
    assert [box.run().stdout for _ in range(2)] == ["worker 999997.0\n", "cached 999997.0\n"]


def test_a_worker_without_a_fork_server_dies_with_its_parent(box):
    parent = box.script(AS_ON_WINDOWS, "cf.compile_all(lambda a: sign() or time.sleep(200), (x,))").start()
    (worker,) = until(lambda: signers(box.home / "tracers"))
    os.kill(parent.pid, signal.SIGKILL)
    finished(parent, -signal.SIGKILL)
    until(lambda: not is_running(worker), 10)
