"""Several machines, played by `dask worker` processes that have neither the tests' folder nor their source."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import time
import warnings
from pathlib import Path

import distributed
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from checks import identical, no_jax_compiles, routes, sign, signers, went, x
from clusters import DaskProcesses, install
from sandbox import is_running, until

import compilefarm as cf
from compilefarm._executors import tasks
from compilefarm._executors.cluster import membership
from compilefarm._guards import outside

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPILEFARM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with contextlib.closing(DaskProcesses(tmp_path_factory.mktemp("machines"))) as dask:
        for name, version in ("a", "1.0"), ("b", "2.0"):
            install(dask.root / name / "site", "gainlib", version, f"def gain(a): return a * {version}")
            (dask.root / name / "same.txt").write_text("3")
            (dask.root / name / "differs.txt").write_text("100")
            dask.add(name, SAME="3", DIFFERS="100")
        with distributed.Client(dask.address, set_as_default=False) as dask.client:
            dask.client.wait_for_workers(2, timeout=90)
            yield dask


@pytest.fixture(scope="module")
def far(pair):
    with cf.Farm(workers=0, cluster=pair.client) as farm:
        yield farm
    assert pair.client.status == "running"
    until(lambda: not any(pair.processes[name].children() for name in "ab"))


@pytest.fixture
def farm(far, tmp_path, monkeypatch):
    monkeypatch.setattr(far, "_cache", str(tmp_path / "cache"))
    return far


def times(factor, log, gate=None):
    def function(a):
        sign(log)
        while gate and not os.path.exists(gate):
            time.sleep(0.02)
        return a * factor

    return function


def test_machines_fill_the_callers_cache_and_take_its_routes(pair, farm, tmp_path):
    log, seen = str(tmp_path / "log"), []
    functions = [times(k, log) for k in range(2, 6)]
    functions.append(lambda a: (jax.debug.callback(seen.append, a[0]), jnp.linalg.inv(jnp.diag(a)))[1])
    with no_jax_compiles():
        built = farm.compile_all(functions, (x,))
    assert [routes(function) for function in built] == [["worker"]] * 5
    assert set(built[0].reports[0].seconds) == {"key", "unpack", "trace", "lower", "compile", "load"}
    # Our own workers did the work, on both machines, and left nothing there.
    owners = {psutil.Process(pid).parents()[1].pid for pid in signers(log)}
    assert owners == {pair.processes[name].pid for name in "ab"}
    assert not any(pair.client.run(eval, "'jax' in __import__('sys').modules").values())
    assert not list(pair.root.glob("*/cache"))
    for ours, plain in zip(built, functions, strict=True):
        identical(ours(x), jax.jit(plain)(x))
    jax.effects_barrier()
    assert seen == [1, 1]
    seen.clear()
    assert {routes(f)[0] for f in farm.compile_all(functions, (x,), salt="new")} == {"retraced"}
    assert {routes(f)[0] for f in cf.compile_all(functions, (x,), workers=0)} == {"cached"}
    twins = farm.compile_all([lambda a: jnp.tanh(a), lambda b: jnp.tanh(b)], (x,))
    assert sorted(routes(twin)[0] for twin in twins) == ["retraced", "worker"]


def test_importing_dask_changes_no_key(farm):
    error = ValueError(3)  # Dask has exceptions pickled another way.
    went(farm.compile_all(lambda a: a * error.args[0], (x,)), "worker")


def test_a_crash_a_timeout_and_an_error_cost_their_jobs_and_no_dask_worker(pair, farm):
    functions = {
        "crash": lambda a: os.kill(os.getpid(), signal.SIGSEGV),
        "slow": lambda a: time.sleep(600),
        "wrong": lambda a: a.missing,
        "good": lambda a: a + 1,
    }
    with pytest.raises(cf.CompileError) as caught:
        farm.compile_all(functions, (x,), timeout=3)
    kinds = {name: type(error) for name, error in caught.value.failures.items()}
    assert kinds == {"crash": RuntimeError, "slow": TimeoutError, "wrong": AttributeError}
    assert "killed by SIGSEGV" in str(caught.value.failures["crash"])
    assert set(pair.client.run(os.getpid).values()) == {pair.processes[name].pid for name in "ab"}


def test_what_tracing_reads_there_must_be_the_callers(pair, farm, monkeypatch, tmp_path):
    for name, value in ("same", "3"), ("differs", "5"):
        Path(f"{name}.txt").write_text(value)
        monkeypatch.setenv(name.upper(), value)
    Path("only_here.txt").write_text("5")
    Path("lazy_gain.py").write_text("GAIN = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lazy_gain", raising=False)

    monkeypatch.setitem(outside.QUERIES, "os.cpu_count", lambda: 999)

    def exits(a):
        return a * 5 if os.path.exists("only_here.txt") else sys.exit("no file")

    same = [lambda a: a * int(Path("same.txt").read_text()), lambda a: a + 2 * int(os.environ["SAME"]) / 3]
    different = {
        "file differs.txt": lambda a: a * int(Path("differs.txt").read_text()),
        "environment variable DIFFERS": lambda a: a * int(os.environ["DIFFERS"]),
        "file only_here.txt": lambda a: a * int(Path("only_here.txt").read_text()),
        "existence of only_here.txt": exits,
        "answer of os.cpu_count": lambda a: a * 5 + 0 * os.cpu_count(),
        "module lazy_gain": lambda a: a * importlib.import_module("lazy_gain").GAIN,
    }
    for function in farm.compile_all(same, (x,)):
        assert (function(x)[0], routes(function)) == (3, ["worker"])
    for read, function in farm.compile_all(different, (x,)).items():
        assert function(x)[0] == 5
        assert f"the {read} is not the same on tcp://127.0.0.1" in function.reports[0].reason
    # With a worker of its own, this machine uses it.
    with cf.Farm(workers=1, cluster=pair.client) as mixed:
        functions = mixed.compile_all([lambda a, k=k: a * int(os.environ["DIFFERS"]) + k for k in (1, 2, 3, 4)], (x,))
    assert [(function(x)[0], *routes(function)) for function in functions] == [(k, "worker") for k in (6, 7, 8, 9)]
    assert any("DIFFERS is not the same" in function.reports[0].reason for function in functions)


def test_large_arrays_go_once_to_each_machine_and_the_environment_never(pair, farm, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    sent = []
    for method in "scatter", "submit":
        stock = getattr(pair.client, method)
        monkeypatch.setattr(pair.client, method, lambda *a, stock=stock, **k: (sent.append(a), stock(*a, **k))[1])
    base = np.arange(500_000, dtype=np.float32)
    arrays = [base, base[::2], base.astype(jnp.bfloat16).reshape(500, -1).T]
    functions = [lambda a, k=k: a * sum(float(array.flat[k]) for array in arrays) for k in range(1, 7)]
    for ours, plain in zip(farm.compile_all(functions, (x,)), functions, strict=True):
        identical(ours(x), jax.jit(plain)(x))
        went(ours, "worker")
    blobs = [bytes(call[0][0]) for call in sent if isinstance(call[0], list)]
    messages = [call[2] for call in sent if callable(call[0])]
    assert len(messages) == 12 and 4_000_000 <= sum(map(len, blobs + messages)) < 2 * 4_000_000 + 300_000
    assert not any(b"hunter2" in data for data in blobs + messages)


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_a_machine_with_other_packages_is_named_once_and_gets_the_other_jobs(pair, box, version):
    install(box.home / "site", "gainlib", version, f"def gain(a): return a * {version}")
    box.write(
        "model.py",
        """
        import sys
        sys.path.append("site")
        import gainlib
        jobs = {f"job{k}": (lambda a, k=k: gainlib.gain(a) + k, (1.0,)) for k in range(4)} | {"plain": (abs, (1.0,))}
        """,
    )
    result = box.run("build", "model.py", "--cluster", pair.address, "-j0", "--json", python=["-m", "compilefarm"])
    found = [job["route"] for job in json.loads(result.stdout)["jobs"]]
    assert found == ["worker" if version == "2.0" else "local"] * 4 + ["worker"]
    assert result.stderr.count("gainlib is 1.0 (build") == 1 and f"there and {version} (build" in result.stderr
    assert result.stderr.count("gainlib is 2.0") == result.stderr.count("No machine of the") == (version == "3.0")


def test_a_machine_with_another_target_takes_nothing(pair, monkeypatch):
    ours = tasks.target()
    monkeypatch.setattr(tasks, "target", lambda: ours | {"the CPU": "another", "the device kind": "H100"})
    with cf.Farm(workers=0, cluster=pair.client) as farm, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        functions = [farm.compile_all(lambda a, k=k: a * k, (x,)) for k in (2, 3)]
    text = " ".join(str(warning.message) for warning in caught)
    assert [text.count(address) for address in pair.client.nthreads()] == [1, 1]
    assert "the device kind is cpu there and H100 here" in text and "and another here" in text
    assert {function.reports[0].reason for function in functions} == {"no machine of the cluster matches this one"}


def test_a_killed_caller_leaves_no_job_running(pair, box):
    log = str(box.home / "log")
    box.script(f"cf.Farm(0, cluster={pair.address!r}).compile_all(lambda a: (sign({log!r}), time.sleep(600)), (x,))")
    caller = box.start()
    (worker,) = until(lambda: signers(log))
    caller.kill()
    caller.communicate()
    until(lambda: not is_running(worker))


def test_machines_that_join_late_or_are_lost_and_a_lost_scheduler_lose_no_job(tmp_path, monkeypatch):
    (tmp_path / "dask").mkdir()
    log, gates = str(tmp_path / "log"), [str(tmp_path / f"gate{number}") for number in range(2)]
    with (
        contextlib.closing(DaskProcesses(tmp_path / "dask")) as dask,
        cf.Farm(workers=0, cluster=dask.address) as farm,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with monkeypatch.context() as patch:
            patch.setattr(membership, "PATIENCE", 0.1)
            assert farm.compile_all(abs, (x,)).reports[0].reason == "the cluster has no machine"
        monkeypatch.setattr(membership, "PATIENCE", 300)
        dask.add("first")
        until(farm._pool._cluster.machines)

        functions = farm.compile_all([times(k, log, gates[0]) for k in (2, 3)], (x,), wait=False)
        (victim,) = until(lambda: signers(log))
        dask.kill("first")
        until(lambda: not is_running(victim))
        Path(gates[0]).touch()
        # This one's compilefarm is of another build.
        site = dask.root / "other" / "site" / "compilefarm"
        shutil.copytree(Path(cf.__file__).parent, site)
        (site / "_new.py").write_text("# Not in ours.")
        dask.add("second")
        assert [(function(x)[0], *routes(function)) for function in functions] == [(2, "worker"), (3, "worker")]
        dask.add("other")
        until(lambda: len(farm._pool._cluster.machines()) == 2)

        os.unlink(log)
        functions = farm.compile_all([times(k, log, gates[1]) for k in (4, 5)], (x,), wait=False)
        until(lambda: signers(log))
        dask.kill("scheduler")
        Path(gates[1]).touch()
        assert [function(x)[0] for function in functions] == [4, 5]
        assert {function.reports[0].reason for function in functions} == {"the cluster's scheduler was lost"}
    text = " ".join(str(warning.message) for warning in caught)
    assert [text.count(words) for words in ("has had no machine", "compilefarm is build", "was lost")] == [1, 1, 1]


def test_a_wrong_cluster_is_refused_with_a_remedy(box):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        result = box.run("build", "model.py", "--cluster", address, python=["-m", "compilefarm"], status=2)
    assert result.stderr.startswith(f"compilefarm: cluster: no Dask scheduler answers at {address}")
    with pytest.raises(TypeError, match="Give a Dask Client"):
        cf.Farm(cluster=8786)
    program = "import sys, compilefarm; sys.modules['distributed'] = None; compilefarm.Farm(cluster='x')"
    assert "pip install '.[dask]'" in box.run(python=["-c", program], status=1).stderr


def local_cluster(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return distributed.LocalCluster(threads_per_worker=1, memory_limit=0, **loopback, **options)


@pytest.mark.slow
def test_a_paused_machine_is_passed_over(pair):
    def set_status(name, dask_worker):
        dask_worker.status = distributed.Status[name]

    paused = [min(pair.client.nthreads())]
    with cf.Farm(cluster=pair.client, workers=0) as farm:
        pair.client.run(set_status, "paused", workers=paused)
        try:
            functions = farm.compile_all([lambda a, k=k: a * k + 0.125 for k in range(3)], (x,), timeout=20)
        finally:
            pair.client.run(set_status, "running", workers=paused)
    assert [(function(x)[0], *routes(function)) for function in functions] == [(k + 0.125, "worker") for k in range(3)]


@pytest.mark.slow
def test_an_adaptive_cluster_sees_the_queue():
    with local_cluster(n_workers=0) as cluster:
        with cf.Farm(cluster=cluster.scheduler_address, workers=0) as farm:
            farm.compile_all([lambda a, k=k: a * k for k in range(50)], (x,), wait=False)
            until(lambda: cluster.scheduler.adaptive_target() >= 5, 20)
        until(lambda: not cluster.scheduler.tasks, 20)
