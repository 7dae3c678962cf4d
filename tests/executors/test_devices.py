"""Placement, on four CPU devices; the set-up of GPU workers, without hardware; and GPUs, where there are any."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
import tracers
from checks import routes, went, x
from sandbox import FOUR_CPUS, Sandbox, finished

from compilefarm._driver import pipeline
from compilefarm._executors import gpus, startups
from compilefarm._executors.pool import WorkerPool
from compilefarm._guards import confinement
from compilefarm._jax.program import Lowering
from compilefarm._reasons import Code, Reason

# Each is `(context, function, arguments)`.
CASES = {
    "committed argument": "nothing(), f, (put(m, devices[2]),)",
    "uncommitted argument elsewhere": "nothing(), f, (made_on(devices[3]),)",
    "default device": "jax.default_device(devices[1]), f, (m,)",
    "committed constant": "nothing(), lambda a, c=put(m, devices[3]): a + c, (m,)",
    "device_put inside": "nothing(), lambda a: put(a, devices[2]) + 1, (m,)",
    "sharded argument": "nothing(), f, (put(m, rows(line)),)",
    "mesh in another order": "nothing(), f, (put(m, rows(shuffled)),)",
    "part of the devices": "nothing(), f, (put(m, rows(Mesh(np.array([devices[3], devices[1]]), 'i'))),)",
    "two axes": "nothing(), f, (put(m, NamedSharding(square, P('j', 'i'))),)",
    "shardings in jit's options": "nothing(), jax.jit(f, in_shardings=rows(shuffled), out_shardings=rows(shuffled)), (m,)",
    "constraint": "nothing(), lambda a: jax.lax.with_sharding_constraint(a, rows(line)) + 2, (m,)",
    "set_mesh": "jax.set_mesh(shuffled), jax.jit(f, in_shardings=P('i')), (m,)",
    "explicit axes": "jax.set_mesh(explicit), lambda a: a + jnp.ones((4, 4), out_sharding=P('i')), (put(m, rows(explicit)),)",
    "with mesh": "shuffled, lambda a: jax.lax.with_sharding_constraint(a, P('i')) * 3, (m,)",
    "shard_map": "nothing(), jax.shard_map(lambda a: jax.lax.psum(a, 'j') + jax.lax.axis_index('i'), mesh=square, "
    "in_specs=P('i', 'j'), out_specs=P('i'), axis_names={'i', 'j'}), (m,)",
    "sharded keys": "nothing(), jax.vmap(jax.random.split), (put(jax.random.split(jax.random.key(0), 4), rows(line)),)",
    "rbg keys": "nothing(), lambda k: (k, jax.random.normal(k)), (put(jax.random.key(0, impl='rbg'), devices[1]),)",
    "sharded constant": "nothing(), lambda a, c=put(np.ones((4, 4, 999), 'f'), rows(shuffled)): a + c.sum(2), (m,)",
    "callback on a mesh": "nothing(), lambda a: jax.pure_callback(np.negative, m, a), (put(m, rows(shuffled)),)",
    "counts the devices": "nothing(), lambda a: a * jax.device_count(), (m,)",
    "host memory": "nothing(), lambda a: -a, (put(m, pinned),)",
    "host memory on a mesh": "nothing(), lambda a: -a, (put(m, rows(line).with_memory_kind('pinned_host')),)",
    "host memory that its type does not name": "nothing(), f, (jax.jit(f, out_shardings=pinned)(m),)",
    "a host type in the device's memory": "nothing(), lambda a: -a, (jax.jit(abs, out_shardings=first)(put(m, pinned)),)",
    "constant in host memory": "nothing(), lambda a, c=put(m, pinned): (a, -c), (m,)",
    "constant whose type does not name it": "nothing(), lambda a, c=jax.jit(abs, out_shardings=pinned)(m): (a, -c), (m,)",
    "constant that left its mesh": "nothing(), lambda a, c=put(put(m, rows(explicit)), devices[1]): a * len(str(jax.typeof(c))), (m,)",
    "64 bits while they are off": "nothing(), lambda a: (a, a.dtype.itemsize), (wide,)",
    "layout": "nothing(), f, (put(m, Format(Layout((1, 0)), first)),)",
}
RUNNER = """
    import json, traceback, warnings
    from contextlib import nullcontext as nothing
    from jax import NamedSharding, P, device_put as put
    from jax.experimental.layout import Format, Layout
    from jax.sharding import Mesh
    devices, m = jax.devices(), np.arange(16, dtype=np.float32).reshape(4, 4)
    line, shuffled = Mesh(np.array(devices), "i"), Mesh(np.array(devices)[[2, 0, 3, 1]], "i")
    square, explicit = Mesh(np.array(devices[::-1]).reshape(2, 2), ("i", "j")), jax.make_mesh((4,), ("i",))
    rows = lambda mesh: NamedSharding(mesh, P("i"))
    first, pinned = (jax.sharding.make_single_device_sharding(devices[0], memory_kind=kind) for kind in ("device", "pinned_host"))
    with jax.enable_x64(True):
        wide = jnp.ones(3)
    def f(a): return a * 2 - a.sum(0)
    def made_on(device):
        with jax.default_device(device):
            return jnp.array(m)
    results = {}
    with cf.Farm() as farm:
        for name, case in json.load(open("cases.json")).items():
            context, function, args = eval(case)
            try:
                with context:
                    compiled = farm.compile_all(function, args)
                    answers = [compiled(*args), compiled(*args)]
                    expected = (function if hasattr(function, "lower") else jax.jit(function))(*args)
                identical(answers, [expected, expected])
                farmed(compiled)
                results[name] = routes(compiled)
            except Exception:
                results[name] = traceback.format_exc()
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("devices")).script(RUNNER)
    box.write("cases.json", json.dumps(CASES))
    return [json.loads(box.run(PYTHONHASHSEED=seed, **FOUR_CPUS).stdout) for seed in "12"]


@pytest.mark.xdist_group("devices")
@pytest.mark.parametrize("name", CASES)
def test_placement_is_jits_cold_and_warm(runs, name):
    cold, warm = (run[name] for run in runs)
    assert cold in (["worker"], ["retraced"], ["cached"]), cold
    assert warm == ["cached"], warm


def test_an_argument_in_host_memory_is_served_by_a_bundle_a_pickle_and_a_skipped_trace(box):
    box.script("""
        import pickle
        given, negated = jax.device_put(x, jax.memory.Space.Host), lambda a: -a
        expected = jax.jit(negated)(given)
        if sys.argv[1] == "first":
            function = cf.compile_all(negated, (given,))
            cf.save({"f": function}, "bundle")
            open("pickled", "wb").write(pickle.dumps(function))
        for function in cf.load("bundle")["f"], pickle.load(open("pickled", "rb")):
            identical(function(given), expected)
            assert len(function.reports) == 1
        cf.enable(retrace="auto")
        identical(jax.jit(lambda a: -a)(given), expected)
    """)
    for run in "first", "second":
        box.run(run)


def test_one_function_on_several_devices_compiles_once(box):
    box.script("""
        devices = jax.devices()
        function = cf.compile_all(jax.jit(lambda a, k: a * k, donate_argnums=0), [cf.Spec(x, 2.0).on(d) for d in devices])
        print(*sorted(routes(function)))
        for device in devices * 2:
            for k in 2.0, jax.device_put(2.0, device):
                given = jax.device_put(jnp.array(x), device)
                with no_jax_compiles():
                    answer = function(given, k)
                assert (answer.tolist(), answer.devices(), answer.committed) == ([2, 4, 6], {device}, True)
                assert given.is_deleted()
        assert len(function.reports) == 4
        unused = cf.compile_all(lambda a, b: b + 1, cf.Spec(x, x).on(devices[3]))
        args = jax.device_put(x, devices[3]), x
        identical(unused(*args), jax.jit(lambda a, b: b + 1)(*args))
        with raises(ValueError, match="incompatible devices"):
            function(jax.device_put(x, devices[0]), jax.device_put(2.0, devices[1]))
    """)
    assert box.run(**FOUR_CPUS).stdout == "retraced retraced retraced worker\n"
    assert box.run(**FOUR_CPUS).stdout == "cached cached cached cached\n"


class Gpu(NamedTuple):
    id: int
    local_hardware_id: int
    platform: str = "gpu"
    device_kind: str = "H100"


GPUS = [Gpu(0, 4), Gpu(1, 5), Gpu(2, 7)]


def test_a_gpu_worker_sees_only_its_jobs_devices_and_never_preallocates(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    some, every = startups.with_devices({GPUS[2], GPUS[1]}, GPUS, False), startups.with_devices(set(GPUS), GPUS, False)
    assert (some.options["jax_cuda_visible_devices"], some.devices) == ("5,7", (("gpu", 1), ("gpu", 2)))
    assert (every.options["jax_cuda_visible_devices"], every.devices) == ("all", None)
    assert {startup.variables["XLA_PYTHON_CLIENT_PREALLOCATE"] for startup in (some, every)} == {"false"}


def test_a_job_for_one_gpu_goes_to_any_of_its_kind():
    everything = [*GPUS, Gpu(3, 8, device_kind="T4")]
    startup = startups.with_devices({GPUS[0]}, everything, False)
    others = startups.alternatives(startup, everything)
    assert [(each.options["jax_cuda_visible_devices"], each.devices) for each in others] == [
        (number, (("gpu", 0),)) for number in "457"
    ]


def as_on_a_gpu(monkeypatch, **changes):
    """Workers have CPUs, and are told that they hold a GPU."""
    real = startups.with_devices
    monkeypatch.setattr(startups, "with_devices", lambda *args: real(*args)._replace(gpus=(0,), **changes))


def test_workers_trace_side_by_side_and_take_turns_at_a_gpu(farm, monkeypatch, tmp_path):
    def meeting(me, other):
        def f(a):
            tracers.sign(me)
            while not tracers.signers(other):
                time.sleep(0.02)
            return a + len(me)

        return f

    as_on_a_gpu(monkeypatch)
    assert [f(x)[0] for f in farm.compile_all([meeting("a", "bb"), meeting("bb", "a")], (x,), timeout=100)] == [2, 3]
    monkeypatch.setattr(confinement, "folder", str(tmp_path))
    startup = startups.with_devices((), jax.devices(), False)
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        gpus.claim(startup, first, pytest.fail)
        waits = []
        gpus.claim(startup, second, lambda word: (waits.append(word), first.close()))
    assert waits == ["waits"]


@pytest.mark.parametrize("fault", ["memory", "no CUDA"])
def test_a_job_whose_workers_gpu_fails_is_compiled_here_and_then_cached(farm, monkeypatch, fault):
    def f(a):
        if fault == "memory" and not tracers.signers():
            tracers.sign()
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2GiB")
        return a * 2

    as_on_a_gpu(monkeypatch, backend="cpu" if fault == "memory" else "gpu")
    assert farm.compile_all(f, (x,)).reports[0].code == "exclusive_device"
    went(farm.compile_all(f, (x,)), "cached")


def test_a_preallocated_gpu_is_opened_by_no_local_worker(farm, monkeypatch):
    as_on_a_gpu(monkeypatch)
    taken = Reason(Code.EXCLUSIVE_DEVICE, "a preallocated GPU")
    monkeypatch.setattr(startups, "why_compile_here", lambda has_cluster: None if has_cluster else taken)
    monkeypatch.setattr(WorkerPool, "has_cluster", True)
    monkeypatch.setattr(farm._pool, "for_the_cluster", set())
    monkeypatch.setattr(farm._pool, "_why_stranded", lambda kind: Reason(Code.CLUSTER_UNFIT))
    assert farm.compile_all(abs, (x,)).reports[0].reason == str(taken)
    (kind,) = farm._pool.for_the_cluster
    monkeypatch.setattr(farm._pool, "_why_stranded", lambda kind: None)
    assert not farm._pool._is_for_here(kind) and farm._pool._is_for_here(None)


def test_stand_ins_for_a_gpu_lower_callbacks_and_explicit_meshes_and_list_devices(box):
    """The caller's first CPU poses as a CUDA device, as a worker's does."""
    box.script("""
        from compilefarm._driver import pipeline
        from compilefarm._executors import startups
        from compilefarm._jax import devices
        from compilefarm._jax.program import Lowering
        jax.config.update("jax_num_cpu_devices", 2)
        addresses, kind = (("gpu", 0), ("cpu", 0)), jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
        real = startups.without_devices(False)
        startups.without_devices = lambda _: real._replace(devices=addresses, abstract_device=kind, platform="cuda")
        devices.stand_in_for(addresses, kind)
        modules, certified, gpu = [], pipeline.certified, jax.devices()[0]
        pipeline.certified = lambda *both: modules.append(both[0].module) or certified(*both)
        def calls_back(a): return jax.pure_callback(np.sin, a, a)
        def counts(a):
            with devices.posing() if tracers.pid() == caller else contextlib.nullcontext():
                return a * len(jax.devices("gpu")) + jax.device_count() + len(jax.devices("cpu"))
        def sharded(a): return a + jnp.ones(3, out_sharding=jax.P("i"))
        import contextlib, tracers
        caller = os.getpid()
        for function in calls_back, counts, sharded:
            with jax.set_mesh(jax.make_mesh((1,), ("i",), devices=[gpu]) if function is sharded else None):
                report = cf.compile_all(function, (x,)).reports[0]
                assert modules and modules.pop() == Lowering(jax.jit(function).trace(x), "cuda").module_digest(), report
    """).run(COMPILEFARM_COMPILE="here")


def test_a_worker_that_sees_one_device_stands_in_for_the_parents(box):
    """CPU devices play the GPUs: the worker has one, which it numbers 0, for the parent's device 2."""
    box.script("""
        from compilefarm._executors import startups
        real = startups.with_devices
        def narrowed(*arguments):
            startup = real(*arguments)
            return startup._replace(options=startup.options | {"jax_num_cpu_devices": 1}, devices=(("cpu", 2),))
        startups.with_devices = narrowed
        jax.config.update("jax_num_cpu_devices", 4)
        given = jax.device_put(x, jax.devices()[2])
        counters = [lambda a: a * jax.device_count(), lambda a: a * len(jax.local_devices())]
        plain, *counting = cf.compile_all([lambda a: a + jnp.ones(3), *counters], (given,), workers=1)
        went(plain, "worker")
        identical(plain(given), given + 1)
        for function in counting:
            assert function(given)[0] == 4 and "list of devices" in function.reports[0].reason, function.reports
    """).run()


def test_a_device_that_a_worker_cannot_open_is_compiled_for_here_and_then_cached(farm, monkeypatch):
    real = startups.with_devices
    monkeypatch.setattr(startups, "with_devices", lambda *args: real(*args)._replace(options={"jax_platforms": "rocm"}))
    function = farm.compile_all(abs, (x,))
    assert routes(function) == ["local"] and "cannot open the device" in function.reports[0].reason
    went(farm.compile_all(abs, (x,)), "cached")


def test_compiling_here_keeps_callbacks_classes_shardings_and_writes(box):
    box.script("""
        import typing, xla_log
        class Pair(typing.NamedTuple):
            first: jax.Array
            second: jax.Array
        seen, traces = [], []
        def f(a):
            jax.debug.callback(lambda value: seen.append(float(value)), a.sum())
            return Pair(jnp.linalg.inv(jnp.diag(a)), a * jax.device_count() * len(jax.default_backend()))
        spread = jax.device_put(np.arange(1, 5.0), jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[::-1]), "i"), jax.P("i")))
        function = cf.compile_all(f, [(x,), (spread,)], wait=sys.argv[2] == "wait").wait()
        went(function, sys.argv[1])
        went(cf.compile_all(lambda a: traces.append(1), (x,)), sys.argv[1])
        assert traces == [1] and set(signers("compilers")) <= {os.getpid()}
        for given in x, spread:
            identical(function(given), jax.jit(f)(given))
        jax.effects_barrier()
        assert seen == [6, 6, 10, 10]
        os.remove("compilers")
    """)
    for arguments in ("local", "no"), ("cached", "wait"):
        box.run(*arguments, COMPILEFARM_COMPILE="here", **FOUR_CPUS)


@jax.tree_util.register_static
class Tag(int):
    pass


@pytest.mark.parametrize("part", ["its output tree", "its callbacks", "its writes"])
def test_certifying_compares_more_than_the_program(farm, monkeypatch, part):
    notes = []

    def f(a):
        pid = tracers.pid()
        notes.append([pid * (part == "its writes")])
        held = pid * (part == "its callbacks")
        jax.debug.callback(lambda: held)
        return a, Tag(pid * (part == "its output tree"))

    monkeypatch.setenv("COMPILEFARM_COMPILE", "here")
    assert farm.compile_all(f, (x,)).reports[0].reason == f"a trace in a worker differs in {part}"


def test_a_trace_that_differs_in_the_worker_is_not_published(farm, monkeypatch):
    def f(a):
        return a + tracers.pid()

    monkeypatch.setenv("COMPILEFARM_COMPILE", "here")
    reports = [farm.compile_all(f, (x,)).reports[0] for _ in range(2)]
    assert [(report.route, report.code) for report in reports] == [
        ("local", "traces_differ"),
        ("retraced", "traces_differ"),
    ]
    monkeypatch.setenv("COMPILEFARM_COMPILE", "there")
    with pytest.raises(ValueError, match="COMPILEFARM_COMPILE: 'there' is not a choice"):
        farm.compile_all(abs, (x,))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_worker_lowers_for_a_platform_that_it_does_not_have(farm, monkeypatch, platform):
    def f(a):
        return jnp.linalg.cholesky(jnp.diag(jnp.cumsum(a))), jax.random.normal(jax.random.key(0))

    certificates = []
    monkeypatch.setenv("COMPILEFARM_COMPILE", "here")
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: platform)
    certified = pipeline.certified
    monkeypatch.setattr(pipeline, "certified", lambda *both: certificates.append(both[0]) or certified(*both))
    farm.compile_all(f, (x,))
    digests = [Lowering(jax.jit(f).trace(x), name).module_digest() for name in (platform, "cpu")]
    assert certificates[0].module == digests[0] != digests[1]


@pytest.mark.parametrize(
    ("backend", "preallocate", "words"),
    [("tpu", "false", "a TPU"), ("gpu", "true", "preallocated"), ("gpu", "false", "None")],
)
def test_when_compiling_here_is_chosen_by_itself(monkeypatch, backend, preallocate, words):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    assert words in str(startups.why_compile_here(has_cluster=False))


def test_two_hosts_compile_here_and_are_then_cached(box):
    box.script("""
        rank, address = int(sys.argv[1]), sys.argv[2]
        import functools, jaxlib._jax as native
        native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
        spread = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.P("i"))
        given = jax.make_array_from_process_local_data(spread, x * (rank + 1))
        double, own = cf.compile_all([lambda a: a + a.sum(), lambda a: a + jax.process_index()], [(given,), (x,)])
        print(*routes(double), double(given).addressable_data(0)[0], own(x)[0])
    """)
    for route in "local", "cached":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        hosts = [box.start(rank, address) for rank in range(2)]
        assert [finished(host).stdout.splitlines()[-1] for host in hosts] == [f"{route} 19.0 1.0", f"{route} 20.0 2.0"]


@pytest.mark.gpu
def test_on_real_gpus(box):
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if subprocess.run(probe, env=box.environment(JAX_PLATFORMS=""), capture_output=True).returncode:
        pytest.skip("needs a GPU")
    box.script("""
        from gpu_jobs import heard, jobs
        jobs = jobs()
        functions = cf.compile_all(jobs)
        answers = {name: functions[name](*args) for name, (_, args) in jobs.items()}  # Before jit initialises anything.
        for name, (function, args) in jobs.items():
            went(functions[name], *sys.argv[1:])
            for ours, theirs in zip(*map(jax.tree.leaves, (answers[name], jax.jit(function)(*args))), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-2, err_msg=name)  # Autotuning may pick other kernels.
                assert (jax.typeof(ours), ours.sharding) == (jax.typeof(theirs), theirs.sharding), name
        jax.effects_barrier()
        assert len(heard) == 2
    """)
    box.run("worker", "retraced", JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    shutil.rmtree(box.cache)
    box.run("local", "retraced", JAX_PLATFORMS="")
    box.run("cached", JAX_PLATFORMS="")
