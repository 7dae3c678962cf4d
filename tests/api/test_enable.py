"""Plain JAX through the cache: `enable()` and `compilefarm run`."""

import json
import re
import signal

import pytest
from sandbox import FOUR_CPUS, finished

RUN = ("-m", "compilefarm", "run")
EVERY_KIND = """
    import pickle, xla_log
    from concurrent.futures import ThreadPoolExecutor
    from jax.experimental import serialize_executable as aot
    if sys.argv[1] == "on":
        jax.config.update("jax_compilation_cache_dir", "jax-cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        cf.enable()
        cf.enable()
    seen, traces = [], []
    def traced(a):
        traces.append(1)
        return a * 3
    def reporting(label):
        return jax.jit(lambda a: jax.debug.callback(lambda v: seen.append((label, float(v))), a.sum()))
    mesh = jax.make_mesh((4,), ("i",))
    results = [
        jnp.cos(x) + 1,
        jax.jit(traced)(x),
        jnp.linalg.inv(np.eye(3, dtype=np.float32) * 4),
        jax.jit(lambda a, b: a * 2)(x, -x),
        jax.jit(lambda a, b: b * 2)(x, -x),
        jax.jit(lambda a: jax.pure_callback(np.flip, a, a))(x),
        jax.jit(lambda a: jax.pure_callback(np.negative, a, a))(x),
        jnp.sin(jax.device_put(x, jax.devices()[2])),
        jnp.sin(jax.device_put(x, jax.devices()[1])),
        jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("i"))).sum(),
        *ThreadPoolExecutor(8).map(lambda k: jax.jit(lambda a: a - k % 2)(x), range(8)),
    ]
    reporting("a")(x), reporting("b")(x), jax.effects_barrier()
    if os.path.exists("aot"):
        results.append(aot.deserialize_and_load(*pickle.load(open("aot", "rb")), execution_devices=jax.devices()[:1])(x))
    else:
        results.append(jnp.tan(x))
    pickle.dump(aot.serialize(jax.jit(lambda a: jnp.tan(a)).lower(x).compile()), open("aot", "wb"))
    print([(np.asarray(r).tobytes(), str(jax.typeof(r)), str(r.sharding)) for r in results], seen, traces)
"""


def test_enable_changes_no_result_and_compiles_each_program_once(box):
    expected = box.script(EVERY_KIND).run("off", **FOUR_CPUS).stdout
    plain = len(box.take("compilers"))
    assert box.run("on", **FOUR_CPUS).stdout == expected
    assert 0 < len(box.take("compilers")) == len(box.entries("programs")) < plain
    # The second of these loads what the first serialized from a hit.
    for _ in range(2):
        result = box.run("on", **FOUR_CPUS)
        assert (result.stdout, result.stderr, box.take("compilers")) == (expected, "", [])
    assert not list(box.home.glob("jax-cache/*"))


@pytest.mark.parametrize("first", ["cf.no_compile", "import compilefarm._api.pickling"])
def test_enable_holds_when_it_is_our_own_module_that_imports_jax(box, first):
    lines = ["import compilefarm as cf", "cf.enable(retrace='auto')", first, "import jax", "jax.numpy.arange(3) + 1"]
    assert box.run(python=("-c", "\n".join(lines))).stderr == ""
    assert box.entries("programs") and box.entries("functions")


def test_enable_shares_programs_with_the_farm_and_can_be_moved_or_stopped(box):
    box.write(
        "main.py",
        """
        import importlib.util, os, sys, pytest, compilefarm as cf
        cf.enable()
        assert importlib.util.find_spec("jax").origin and "jax" not in sys.modules
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax, xla_log
        from checks import *
        assert type(jax.__loader__).__name__ == "SourceFileLoader" and jax.__spec__.loader is jax.__loader__

        def compiles(function):
            before = len(signers("compilers"))
            assert jax.jit(lambda a: function(a))(1.0).dtype == "float64"
            return len(signers("compilers")) - before

        cf.compile_all(lambda a: a * 5, (1.0,))
        assert (compiles(lambda a: a * 5), compiles(abs), compiles(abs)) == (0, 1, 0)
        went(cf.compile_all(abs, (1.0,), workers=0), "retraced")

        jax.config.update("jax_dump_ir_to", "dumps")
        assert compiles(abs) == 1 and os.listdir("dumps")
        jax.config.update("jax_dump_ir_to", "")

        def named(a): return abs(a)
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        assert "jit_named" in jax.jit(named).lower(1.0).compile().as_text()
        jax.config.update("jax_compilation_cache_include_metadata_in_key", False)

        cf.enable("elsewhere"), cf.enable()
        assert (compiles(abs), compiles(abs)) == (1, 0)
        cf.enable(False)
        assert compiles(abs) == 1
        os.chmod("elsewhere", 0o777)
        with pytest.warns(UserWarning, match="another user"):
            cf.enable("elsewhere")
        assert compiles(abs) == 1
        with pytest.raises(TypeError, match="not a folder"):
            cf.enable(3)
        """,
    )
    box.run()


def test_run_names_storms_keeps_the_cap_and_lets_the_program_configure_jax(box):
    box.write(
        "model.py",
        """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        import jax, numpy as np, xla_log
        signal = jax.device_put(np.arange(99.0))
        for start in range(12):
            jax.lax.slice(signal, (start,), (start + 2,), (1,))
            jax.jit(lambda a: a + 1)(signal)
        print(jax.device_count())
        """,
    )
    cold, warm = (box.run("model.py", python=RUN) for _ in range(2))
    assert cold.stdout == warm.stdout == "3\n" and len(box.take("compilers")) == 13
    assert re.match(r"compilefarm: 11 hits, 13 compiles in [\d.]+ s, -?[\d.]+ s saved\n", cold.stderr)
    assert "  12 compiles of slice from model.py:7: jit the caller, or use dynamic_slice\n" in cold.stderr
    assert "from model.py:8: they repeat" in cold.stderr
    assert warm.stderr.startswith("compilefarm: 24 hits, 0 compiles") and "slice" not in warm.stderr
    box.run("--cache", "small", "model.py", python=RUN, COMPILEFARM_CACHE_SIZE="10kB")
    assert 0 < sum(path.stat().st_size for path in box.home.glob("small/v1/programs/*/*")) <= 10_000


SEES = """
    import __main__, atexit, json, os, signal, sys, traceback
    atexit.register(lambda: print("at exit", sys.modules["__main__"] is __main__, file=sys.stderr))
    print(json.dumps([
        sys.argv, sys.path, __name__, __file__, __package__, sorted(vars(__main__)), input(),
        os.environ["PYTHONPATH"], os.environ.get("CUSTOMIZED"), sys.flags.optimize, sys.stdout.errors,
        [str(signal.getsignal(number)) for number in range(1, 16)], len(traceback.extract_stack()), "jax" in sys.modules,
    ]), flush=True)
    if "raise" in sys.argv:
        raise ValueError("mine")
    if "interrupt" in sys.argv:
        signal.raise_signal(signal.SIGINT)
    sys.exit(7)
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [
        (["app/tool.py", "--cache", "x", "--", "-m", "-h", ""], 7),
        (["-m", "app.tool", "--help", "raise"], 1),
        (["-mapp", "--cache"], 7),
        (["app", "interrupt"], -signal.SIGINT),
    ],
)
def test_a_program_sees_what_python_would_give_it(box, program, status):
    box.write("app/tool.py", SEES), box.write("app/__main__.py", SEES)
    box.write("site/sitecustomize.py", "import os; os.environ['CUSTOMIZED'] = 'yes'")
    path = f"{box.home / 'site'}:{box.environment()['PYTHONPATH']}"
    theirs, ours = (
        finished(box.start(*program, python=("-O", *python), PYTHONPATH=path), status, input="typed\n")
        for python in ((), (*RUN, "--cache", "folder"))
    )
    assert json.loads(ours.stdout) == json.loads(theirs.stdout) and "yes" in json.loads(ours.stdout)
    assert ours.stderr == theirs.stderr + "compilefarm: 0 hits, 0 compiles in 0.0 s, 0.0 s saved\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "nothing to run"), (["-m"], "nothing to run"), (["absent.py"], "no such script"), (["--x", "a"], "--x")],
)
def test_run_refuses_wrong_usage(box, arguments, message):
    assert message in box.run(*arguments, python=RUN, status=2).stderr


def test_the_processes_that_a_program_starts_share_its_cache_and_its_hash_seed(box):
    box.script("""
        import multiprocessing, xla_log
        def work(_): return hash("text"), float(jax.jit(jnp.cumsum)(x)[2])
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool: print(*{work(0), *pool.map(work, range(2))})
    """)
    first, second = (box.run("main.py", python=RUN) for _ in range(2))
    assert first.stdout == second.stdout and first.stdout.count("6.0") == 1 == first.stderr.count("compilefarm:")
    assert len(set(box.take("compilers"))) == 1


def test_an_executable_that_does_not_load_is_tried_once(box):
    box.script("""
        from compilefarm._jax.compiling import Program
        def fail(*_): raise RuntimeError(print("loading"))
        Program.load = fail
        print(jax.jit(abs)(-2))
    """)
    assert [box.run("main.py", python=RUN).stdout for _ in range(3)] == ["2\n", "loading\n2\n", "2\n"]


@pytest.mark.parametrize("option", ["EXPECT_PGLE", "INCLUDE_METADATA_IN_KEY"])
def test_no_trace_is_skipped_under_the_options_of_jaxs_cache(box, option):
    box.script("print(jax.jit(jnp.sin)(x))")
    runs = [
        box.run("--retrace", "auto", "main.py", python=RUN, **{f"JAX_COMPILATION_CACHE_{option}": on}) for on in "01"
    ]
    assert box.entries("functions") and "skipped" not in runs[1].stderr


def test_custom_partitioning_keeps_jaxs_own_cache(box):
    box.script("""
        import xla_log
        from jax.experimental.custom_partitioning import custom_partitioning
        double = custom_partitioning(lambda a: a * 2)
        double.def_partition(lambda mesh, given, result: (mesh, lambda a: a * 2, result.sharding, (given[0].sharding,)), sharding_rule="i -> i")
        spread = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.P("i"))
        print(np.asarray(jax.jit(double)(jax.device_put(np.ones(4), spread))))
    """)
    theirs = {"JAX_COMPILATION_CACHE_DIR": "theirs", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for compiles in 1, 0:
        box.run("main.py", python=RUN, JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1", **theirs, **FOUR_CPUS)
        assert len(box.take("compilers")) == compiles
