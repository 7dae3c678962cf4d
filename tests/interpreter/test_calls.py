"""Programs under the interpreter: what they see is jit's, and what is hot gets an executable."""

import re

import pytest
from sandbox import FOUR_CPUS, PYTEST

# `compiles()` counts this process's calls into XLA, and `asks()` the calls that missed JAX's C++ dispatcher.
COUNTING = """
    import psutil, xla_log
    from compilefarm._driver.interpreting import Interpreter
    asked, stock = [], Interpreter.__call__
    Interpreter.__call__ = lambda self, call: asked.append(call.name) or stock(self, call)
    def compiles(): return signers("compilers").count(os.getpid())
    def until_fast(call):
        give_up = time.monotonic() + 200
        while asked.clear() or (result := call(), asked)[1]:
            assert time.monotonic() < give_up
        return result
    def long(a):
        for _ in range(60): a = jnp.sin(a) + 0.5
        return a
"""
NO_RACE = {"COMPILEFARM_WORKERS": "1"}  # On a busy machine, a second worker might win with XLA's fast preset.


def under(box, mode, *options, **variables):
    return box.run(python=("-m", "compilefarm", "run", "--interpret", mode, *options, "main.py"), **variables)


@pytest.mark.parametrize("retrace", ["always", "auto"])
def test_what_is_only_interpreted_gets_no_compile_entry_or_worker(box, retrace):
    box.script(COUNTING, """
        data = jnp.arange(50.0)
        print([data[n : n + 2].tolist() for n in range(9)], jax.random.key_data(jax.random.split(jax.random.key(1))))
        print(jax.jit(lambda a: a[::-1] * 2)(data)[0], jax.random.bits(jax.random.key(2), (3,)))
        print(compiles(), len(psutil.Process().children()), file=sys.stderr)
    """)  # fmt: skip
    expected = box.run().stdout
    box.take("compilers")
    for _ in range(2):
        run = under(box, "exact", "--retrace", retrace)
        assert run.stdout == expected and re.match(
            r"0 0\ncompilefarm: 0 hits, 0 compiles.* \d+ interpreted", run.stderr
        )
    assert not box.entries("programs") and not box.entries("functions")


def test_under_auto_what_is_compiled_skips_its_trace_in_the_next_run(box):
    box.script("""
        def slow(a): time.sleep(0.2); return a + 1
        print(jnp.exp(x)[1:], jax.jit(lambda a: a * a + a)(x), jax.jit(slow)(x))
    """)
    first, second = (under(box, "exact", "--retrace", "auto") for _ in range(2))
    assert first.stdout == second.stdout == box.run().stdout
    assert "3 compiles" in first.stderr and "3 traces skipped" in second.stderr


ARRAYS = """
    import warnings
    warnings.simplefilter("error"), np.seterr(all="raise")
    def show(*arrays): print([(jax.typeof(a), a.committed, a.sharding, np.asarray(a).tobytes().hex()) for a in arrays])
    def fails(call):
        try: call()
        except Exception as error: print(type(error).__name__, str(error)[:40])
        else: print("passes")
    here, far, farther = (jax.device_put(x, device) for device in jax.devices()[:3])
    show(far + 1, here + x, jnp.asarray(2) * 2, jax.jit(lambda a, b: b[0])(far, x), jax.jit(lambda a, b: a[0])(far, farther))
    with jax.default_device(jax.devices()[3]): show(jnp.zeros(2), jnp.flip(x))
    show(jax.jit(jnp.flip, out_shardings=far.sharding)(x), jax.jit(lambda a: jax.device_put(a, farther.sharding))(x))
    show(jax.jit(jnp.flip)(jax.device_put(np.ones(4), jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P()))))
    show(jnp.int32(2**31 - 1) + 1, jnp.float32(3e38) * 10, jax.jit(lambda a: a)(np.float64(1e-3)))
    fails(lambda: far + farther)
    fails(lambda: jax.jit(lambda a: a[0])(np.array([1e300])))
    with jax.transfer_guard_device_to_device("disallow"): fails(lambda: far * jnp.asarray(x))
    given = jnp.arange(3.0)
    show(jax.jit(jnp.flip, donate_argnums=0)(given))
    fails(lambda: given + 1)
    fails(lambda: jax.jit(jnp.max, donate_argnums=0)(jnp.arange(3.0)))
    with jax.transfer_guard("disallow"): fails(lambda: jax.jit(jnp.negative)(x))
    with jax.debug_nans(): fails(lambda: jnp.sqrt(-here))
    buffer = np.zeros(1 << 14, "f")
    same = jax.jit(lambda a: a.reshape(2, -1))(buffer).block_until_ready()
    buffer[:] = 1
    print(same.max(), np.geterr())
    from jax.extend.core import Primitive
    from jax.interpreters import mlir
    namesake = Primitive("neg")
    namesake.def_abstract_eval(lambda a: a)
    for primitive in namesake, jax.lax.floor_p:
        mlir.register_lowering(primitive, mlir.lower_fun(lambda a: a + a, multiple_results=False))
        show(jax.jit(primitive.bind)(x))
"""


@pytest.mark.parametrize("mode", ["exact", "all"])
def test_arrays_and_errors_are_jits(box, mode):
    run = under(box.script(ARRAYS), mode, **FOUR_CPUS)
    assert run.stdout == box.run(**FOUR_CPUS).stdout and "interpreted" in run.stderr


def test_a_hot_program_is_compiled_and_is_loaded_at_once_in_the_next_run(box):
    box.script(COUNTING, """
        a, table = jnp.asarray(x), np.arange(3.0, dtype="f")
        a[:1], a + 1
        print(compiles(), until_fast(lambda: a + 1), compiles())
        captures = jax.jit(lambda a: a + table)
        captures(a)
        table[:] = 9
        assert {tuple(captures(a).tolist()) for _ in range(1000)} == {(1, 3, 5)}
    """)  # fmt: skip
    assert under(box, "exact").stdout == "0 [2. 3. 4.] 1\n"
    assert under(box, "exact").stderr.startswith("compilefarm: 1 hit, 0 compiles")


@pytest.mark.parametrize("mode", ["exact", "all"])
def test_long_loops_and_large_values_are_left_to_xla(box, mode):
    box.script("""
        import resource
        print(jax.jit(lambda n: jax.lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 3 + s[0]), (0, 1)))(10**8))
        print(jax.jit(lambda a: ((a[:, None] ^ a) + 1)[12, 34])(np.arange(30_000)))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1_000_000)
    """)
    assert under(box, mode).stdout == box.run().stdout


def test_effects_happen_once_and_in_order(box):
    box.script("""
        import equinox as eqx
        @jax.jit
        def noisy(a):
            a = jax.lax.fori_loop(0, 3, lambda i, a: a + i, a)
            jax.lax.cond(a > 4, lambda: jax.debug.print("large {}", a, ordered=True), lambda: None)
            return a
        print([int(noisy(n)) for n in range(4)])
        checked = eqx.filter_jit(lambda a: eqx.error_if(a, a[0] < 0, "negative"))
        print(checked(x))
        with raises(eqx.EquinoxRuntimeError, match="negative"): checked(-x)
    """)
    assert under(box, "all").stdout == box.run().stdout


def test_an_argument_that_waits_for_the_caller_does_not_block_it(box):
    box.script("""
        import threading
        from jax.experimental import io_callback
        go = threading.Event()
        waiting = jax.jit(lambda a: io_callback(lambda a: (go.wait(3), a)[1], a, a) @ a)(np.ones((300, 300), "f"))
        was_ready, corner = waiting.is_ready(), waiting[:1, :1]
        print(was_ready or not waiting.is_ready(), go.set(), corner)
    """)
    assert under(box, "exact").stdout == "True None [[300.]]\n"


@pytest.mark.parametrize("jit", ["jax.jit", "cf.jit(interpret='all')"])
def test_calls_go_on_while_a_worker_compiles_for_every_mode(box, jit):
    box.script(COUNTING, f"""
        if sys.argv[1:]: cf.enable(interpret=sys.argv[1])
        step = {jit}(long) if sys.argv[1:] != ["never"] else jax.jit(long)
        first = step(x)
        last = until_fast(lambda: step(x))
        np.testing.assert_allclose(first, last, rtol=1e-5)
        print(compiles(), np.asarray(last).tobytes().hex())
        print(cf.summary(), file=sys.stderr)
    """)  # fmt: skip
    run = box.run(*["all"] * (jit == "jax.jit"), **NO_RACE)
    assert re.match(r"compilefarm: 0 hits, 1 compile .* 1 interpreted", run.stderr)
    assert run.stdout.startswith("0 ") and run.stdout == box.run("never").stdout


def test_what_is_hot_under_all_comes_to_skip_its_trace(box):
    box.script(COUNTING, "step = jax.jit(long)\nuntil_fast(lambda: step(x))")
    summaries = [under(box, "all", "--retrace", "auto", **NO_RACE).stderr for _ in range(3)]
    assert ["1 trace skipped" in summary for summary in summaries] == [False, False, True], summaries


def test_a_worker_that_is_slow_to_start_is_not_raced(box):
    box.script(COUNTING, """
        from compilefarm._executors.host import HostSlot
        tasks = []
        HostSlot.run = lambda slot, task, on_stage: tasks.append(task) or time.sleep(3.5)  # It then gives up.
        step = jax.jit(long)
        until_fast(lambda: step(x))
        assert len(tasks) == 1
    """)  # fmt: skip
    assert "unfinished" not in under(box, "all", COMPILEFARM_WORKERS="2").stderr


BLOWS_UP = """
    from giants.integrator import job
    function, args = job(40)
    step = jax.jit(function)
    def workers(): return [each for server in psutil.Process().children() for each in server.children()]
    def compiling(): return [each for each in workers() if each.cpu_times().user > 1]
"""


def test_exit_drops_a_compile_that_never_ends(box):
    run = under(box.script(COUNTING, BLOWS_UP, "while not compiling(): step(*args)"), "all")
    assert "1 interpreted, 1 compile unfinished" in run.stderr


def test_a_worker_that_dies_leaves_its_function_interpreted(box):
    box.script(COUNTING, BLOWS_UP, """
        while not compiling(): expected = step(*args)
        compiling()[0].kill()
        while "stays" not in cf.summary(): step(*args)
        identical(step(*args), expected)
        assert not compiles()
    """)  # fmt: skip
    assert under(box, "all").stderr.count("stays interpreted, since the worker that was compiling it was killed") == 1


def test_a_compile_that_overruns_is_raced_with_the_fast_preset(box):
    box.script(COUNTING, BLOWS_UP, """
        from compilefarm._jax.compiling import _FAST_PRESET
        try: jax.jit(abs).lower(x).compile(dict([_FAST_PRESET]))
        except jax.errors.JaxRuntimeError: sys.exit(print("no preset"))
        function, args = job(16)
        step = jax.jit(function)
        np.testing.assert_allclose(step(*args)[1], until_fast(lambda: step(*args))[1], rtol=1e-3)
    """)  # fmt: skip
    if under(box, "all", COMPILEFARM_WORKERS="2").stdout:
        pytest.skip("this XLA has no fast preset")


def test_a_background_request_answers_before_its_worker_and_writes_once(box):
    box.script("""
        import tracers
        caller, traces, GAIN = os.getpid(), [], 2
        def held_up(a):
            while tracers.pid() != caller and not tracers.exists("go"): time.sleep(0.05)
            traces.append(print("tracing"))
            return a * 2
        function, edited = cf.compile_all([held_up, lambda a: a * GAIN], (x,), wait=False, interpret="all")
        GAIN = 3
        assert function(x)[0] == 2 and not function.ready
        open("go", "w").close()
        assert function.wait()(x)[0] == edited(x)[0] == 2 and len(traces) == 1
        went(function, "worker", "retraced")
    """)
    assert box.run().stdout == "tracing\n"


def test_a_background_request_does_not_answer_from_a_trace_that_predates_an_edit(box):
    box.script("""
        GAIN = 2
        inner = jax.jit(lambda a: a * GAIN)
        inner(x)
        GAIN = 3
        print(cf.compile_all(lambda a: inner(a), (x,), wait=False, interpret="all")(x)[0])
    """)
    assert box.run().stdout == "3.0\n"


def test_an_interpreted_function_is_compiled_when_it_is_waited_for_or_saved(box):
    box.script("""
        function = cf.jit(lambda a: jnp.sin(a), interpret="all")
        function(x)
        print(routes(function))
        cf.save({"f": function}, "bundle")
        identical(cf.load("bundle")["f"](x), jax.jit(jnp.sin)(x))
    """)
    assert [box.run().stdout for _ in range(2)] == ["[]\n", "['cached']\n"]


def test_the_plugin_takes_a_mode(box):
    box.write("test_it.py", "import jax.numpy as jnp\ndef test_it(): assert jnp.exp(jnp.zeros(2)).sum() == 2")
    assert re.search(r"0 compiles .* interpreted", box.run("--compilefarm-interpret", "all", python=PYTEST).stdout)
    assert re.search(
        r"2 compiles .* interpreted", box.run("--compilefarm", python=PYTEST, COMPILEFARM_INTERPRET="").stdout
    )


def test_on_another_cpu_a_probe_decides(box):
    box.script("""
        from compilefarm._interpreter import probe
        from compilefarm._jax import capabilities
        capabilities.TESTED_CPUS, probe._agrees = (), lambda: print("probing")
        print(jnp.arange(3)[1:])
    """)
    runs = [under(box, "exact") for _ in range(2)]
    assert [run.stdout for run in runs] == ["probing\n[1 2]\n", "[1 2]\n"]
    assert all("did not give XLA's bits" in run.stderr and "interpreted" not in run.stderr for run in runs)
