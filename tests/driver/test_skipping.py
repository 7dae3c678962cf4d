"""Unmodified programs under `--retrace auto`: the second run skips their traces, and nothing else about them changes."""

import re
import signal

import psutil
import pytest
from clusters import install
from sandbox import FOUR_CPUS, PYTEST, finished, is_running, until

from compilefarm._driver.last_run import LastRun
from compilefarm._storage.store import Store

AUTO = ("-m", "compilefarm", "run", "--retrace", "auto", "main.py")
# JAX itself says which functions it lowered.
WATCHED = """
    import atexit, os, sys
    import jax, jax.numpy as jnp, numpy as np
    x, lowered = np.array([1, 2, 3], np.float32), []
    def note(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"): lowered.append(fun_name.removeprefix("jit(").rstrip(")"))
    jax.monitoring.register_event_duration_secs_listener(note)
    atexit.register(lambda: print("lowered:", *lowered, file=sys.stderr))
"""


def program(box, text):
    box.write("main.py", WATCHED + text.replace("\n        ", "\n    "))
    return box


def lowered(run):
    return re.search("^lowered:(.*)", run.stderr, re.M)[1].split()


def like_plain_jax(box, runs=2, **variables):
    """The last of these runs."""
    plain, *ours = box.run(**variables), *(box.run(python=AUTO, **variables) for _ in range(runs))
    assert [run.stdout for run in ours] == [plain.stdout] * runs
    assert plain.stdout and lowered(plain) == lowered(ours[0])
    return ours[-1]


def test_state_that_one_function_reads_costs_the_others_one_run(box):
    site = box.home / "site-packages"
    install(site, "tuned", "1", "GAIN = 2\ndef gain(a): return a * GAIN")
    install(site, "front", "1", "import tuned\ndef gain(a): return tuned.gain(a)\ndef add(a, k): return a + k")
    program(box, """
        sys.path.append(os.path.abspath("site-packages"))
        import front, tuned
        tuned.GAIN = 3
        def configured(a): return front.gain(a)
        def other(a, k): return front.add(a, k)
        print(jax.jit(configured)(x), [jax.jit(other, static_argnums=1)(x, k) for k in range(4)])
    """)  # fmt: skip
    assert lowered(like_plain_jax(box, runs=3)) == ["configured"]


def test_users_libraries_and_eager_operations_all_skip(box):
    program(box, """
        import equinox as eqx, functools
        @functools.partial(jax.jit, static_argnames="power", donate_argnums=0)
        def mine(a, power): return {"a": a**power, "weak": 1.5}
        @eqx.filter_jit
        def theirs(a, words): return a * len(words), words
        def solve(a): return jnp.linalg.solve(jnp.diag(a), a)
        def report(a): jax.debug.callback(lambda value: seen.append(float(value)), a.sum())
        given, seen = jnp.arange(3.0), []
        spread = jax.device_put(np.arange(4), jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P("i")))
        jax.jit(report)(x), jax.effects_barrier()
        results = mine(given, power=2), mine(x, 3), theirs(x, "abc"), jax.jit(solve)(x), jnp.sin(x)[1:], spread * 2
        print(results, given.is_deleted(), seen, results[-1].sharding, jax.random.normal(jax.random.key(0)))
    """)  # fmt: skip
    warm = like_plain_jax(box, **FOUR_CPUS)
    assert lowered(warm) == []
    assert re.search(r"0 compiles .* \d\d traces skipped", warm.stderr)


def test_what_a_trace_says_and_writes_happens_once_in_every_run(box):
    program(box, """
        import logging, warnings
        logging.basicConfig(stream=sys.stdout)
        calls = []
        def prints(a): print("tracing"); return a + 1
        def logs(a): logging.warning("logged"); return a + 2
        def warns(a): warnings.warn("careful"); return a + 3
        def counts(a): calls.append(1); return a + 4
        def saves(a):
            with open("notes", "a") as file: file.write("x")
            return a + 5
        with warnings.catch_warnings(record=True) as caught:
            print([jax.jit(f)(x)[0] for f in (prints, logs, warns, counts, saves) for _ in range(2)])
        print([str(each.message) for each in caught], calls, open("notes").read())
        os.remove("notes")
    """)  # fmt: skip
    names = lowered(like_plain_jax(box))
    assert {"prints", "logs", "saves"} <= set(names) and not {"warns", "counts"} & set(names)


def test_a_skipped_trace_warns_as_often_as_jax_would(box):
    program(box, """
        import warnings
        class Coded(UserWarning):
            def __init__(self, code):
                super().__init__(f"code {code}")
                self.code = code
        def careful(): warnings.warn("careful")
        def thrice(a): careful(), careful(), careful(); return a + 1
        def skipped(a): careful(); return a + 2
        def traced(a): print("tracing"); careful(); return a + 3
        def coded(a): warnings.warn(Coded(7)); return a + 4
        def unheard(a): warnings.warn(Coded(7)); return a + 5
        def outside(a): warnings.warn("far", stacklevel=1000); return a + 6
        def catches(a):
            warnings.warn("first", FutureWarning)
            try: warnings.warn("second")
            except UserWarning: return a + 7
            return a + 8
        for action, *functions in [
            ("always", thrice), ("default", skipped, traced), ("always", coded), ("ignore", unheard), ("always", outside),
            ("error", catches),
        ]:
            with warnings.catch_warnings(record=True, action=action, category=UserWarning) as caught:
                print([jax.jit(f)(x)[0] for f in functions])
            print([(str(each.message), vars(each.message), each.filename, each.lineno) for each in caught])
    """)  # fmt: skip
    names = set(lowered(like_plain_jax(box)))
    assert {"traced", "coded", "catches"} <= names and not {"thrice", "skipped", "unheard"} & names


def test_an_edit_is_seen_and_a_slow_trace_is_named(box):
    program(box, """
        import time
        GAIN = 2
        def slow(a):
            time.sleep(0.2)
            return a * GAIN * float(open("gain").read())
        print(jax.jit(slow)(x)[0])
    """).write("gain", "1")  # fmt: skip
    assert "slow" not in lowered(like_plain_jax(box))
    box.write("gain", "5")
    changed = box.run(python=AUTO)
    assert changed.stdout == "10.0\n"
    assert re.search(r"slow was traced for .* s: .*gain.* changed", changed.stderr)
    box.write("main.py", (box.home / "main.py").read_text().replace("GAIN = 2", "GAIN = 3"))
    edited = box.run(python=AUTO)
    assert edited.stdout == "15.0\n" and re.search(r"slow was traced for .* s: .*GAIN.* changed", edited.stderr)


def test_a_program_that_relies_on_jaxs_old_trace_gets_it(box):
    program(box, """
        GAIN = 2
        @jax.jit
        def inner(a): return a * GAIN
        print(inner(x))
        GAIN = 3
        print(inner(x), jax.jit(lambda a: inner(a) + 1)(x))
        inner.clear_cache()
        print(inner(x))
        GAIN = 4
        jax.clear_caches()
        print(inner(x))
    """)  # fmt: skip
    like_plain_jax(box, runs=3)


def test_errors_are_jaxs_own(box):
    program(box, """
        import traceback
        for call in lambda: jax.jit(lambda a: a.nothing)(x), lambda: jax.jit(abs)("text"), lambda: jnp.ones(2) + x:
            try: call()
            except Exception as error: print(traceback.format_exception(error))
    """)  # fmt: skip
    assert "compilefarm" not in like_plain_jax(box).stdout


def test_a_call_that_compiles_nothing_starts_no_worker_in_a_later_run(box):
    program(box, """
        import psutil
        def fails(a): raise ValueError("no")
        for call in lambda: jax.jit(fails)(x), lambda: jnp.add(x, x[:2]):
            try: call()
            except (TypeError, ValueError) as error: print(type(error).__name__)
        print(jnp.sin(x))
        print("children:", len(psutil.Process().children()), file=sys.stderr)
    """)  # fmt: skip
    first, second = box.run(python=AUTO), box.run(python=AUTO)
    assert first.stdout == second.stdout == box.run().stdout
    assert "children: 1" in first.stderr and "children: 0" in second.stderr


def test_a_costly_key_is_left_out_only_while_the_trace_is_quicker(box):
    """The clock moves only as this says: a key takes 2 s, and a trace takes TRACE."""
    program(box, """
        from compilefarm._driver import skipping
        from compilefarm._unmocked import time
        now, key = [0.0], skipping.key
        def spend(seconds): now[0] += seconds
        def lowering(event, *_, **__): spend(float(os.environ["TRACE"]) * event.endswith("mlir_module_duration"))
        time.perf_counter, skipping.key = lambda: now[0], lambda *args: spend(2) or key(*args)
        jax.monitoring.register_event_duration_secs_listener(lowering)
        print(jax.jit(lambda a: a * 2)(x))
    """)  # fmt: skip
    box.run(python=AUTO, TRACE="1")
    assert "its key takes longer than its trace" in box.run(python=AUTO, TRACE="8").stderr
    assert "its key takes longer than its trace" not in box.run(python=AUTO, TRACE="8").stderr


def test_a_call_whose_key_never_comes_round_rests_until_it_does(box):
    runs = []
    for key in [*range(9), 8, 8]:
        run = LastRun(Store(str(box.cache)))
        runs.append(run.deserves_a_worker("step", str(key)))
        run.save()
    assert [number for number, is_tried in enumerate(runs) if is_tried] == [0, 1, 3, 6, 9]


def test_a_hit_that_loses_time_gets_no_key_in_the_next_run(box):
    """The clock moves only as this says: checking a key's guards takes 50 s."""
    program(box, """
        from compilefarm._driver import skipping
        from compilefarm._unmocked import time
        ahead, clock, look_up = [], time.perf_counter, skipping.look_up
        time.perf_counter = lambda: clock() + sum(ahead)
        skipping.look_up = lambda *args, **options: ahead.append(50) or look_up(*args, **options)
        print(jax.jit(lambda a: a * 2)(x))
    """)  # fmt: skip
    _, losing, resting = (box.run(python=AUTO) for _ in range(3))
    assert re.search(r"1 trace skipped, -[45]\d\.\d s saved", losing.stderr)
    assert "1 hit" in resting.stderr and not re.search(r"skipped|-\d\d", resting.stderr)


def test_patches_that_an_import_makes_and_memo_tables_cost_no_run(box):
    site = box.home / "site-packages"
    install(site, "extras", "1", "import pathlib\npathlib.Path.ls = lambda self: list(self.iterdir())")
    install(
        site, "physics", "1", "import enum\nBits = enum.IntFlag('Bits', 'A B')\ndef gain(n): return int(n & Bits.A)"
    )
    program(box, """
        sys.path.append(os.path.abspath("site-packages"))
        import extras, pathlib, physics, time
        physics.Bits(3)
        def step(a): return a * physics.gain(1) * pathlib.Path("main.py").exists()
        print(jax.jit(step)(x))
        jax.jit(lambda a: time.sleep(0.2)).lower(x)
    """)  # fmt: skip
    warm = like_plain_jax(box)
    assert "step" not in lowered(warm) and "`.lower()` traces in every run" in warm.stderr


def test_verify_names_the_function_that_differs(box):
    box.write("outside.py", "import os\ndef gain(): return os.getpriority(os.PRIO_PROCESS, int(os.environ['WATCHED']))")
    program(box, """
        import outside
        def unseen(a): return a * (outside.gain() == 19)
        print(jax.jit(unseen)(x)[0])
    """)  # fmt: skip
    sleeper = box.start(python=("-c", "input()"))
    verify = [word.replace("auto", "verify") for word in AUTO]
    watched = {"WATCHED": str(sleeper.pid), "COMPILEFARM_TRUST": "outside"}
    assert box.run(python=AUTO, **watched).stdout == box.run(python=verify, **watched).stdout == "0.0\n"
    psutil.Process(sleeper.pid).nice(19)
    assert "RuntimeError: unseen: tracing it gives another" in box.run(python=verify, status=1, **watched).stderr
    del watched["COMPILEFARM_TRUST"]
    assert box.run(python=AUTO, **watched).stdout == "1.0\n"
    finished(sleeper, input="\n")


def test_a_build_warms_a_run_unless_the_trace_speaks(box):
    box.write("model.py", "def quiet(a): return a * 2\ndef loud(a): print('tracing'); return a * 3")
    box.script("import model\nwent(cf.compile_all(model.quiet, (x,)), sys.argv[1])\n"
               "went(cf.compile_all(model.loud, (x,)), sys.argv[1])")  # fmt: skip
    box.write("build.py", (box.home / "main.py").read_text())
    box.run("worker", python=("build.py",))
    run = program(box, """
        import model
        print(jax.jit(model.quiet)(x), jax.jit(model.loud)(x))
    """).run(python=AUTO)  # fmt: skip
    assert lowered(run) == ["loud"] and run.stdout.startswith("tracing")
    box.run("cached", python=("build.py",))


def test_a_later_enable_turns_skipping_off_only_if_it_says_so(box):
    program(box, """
        import compilefarm as cf
        def first(a): return a + 1
        def second(a): return a + 2
        cf.enable()
        print(jax.jit(first)(x))
        cf.enable(retrace="always")
        print(jax.jit(second)(x))
    """)  # fmt: skip
    assert lowered(like_plain_jax(box)) == ["second"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(3)", 3), ("os.kill(os.getpid(), 15)", -signal.SIGTERM), ("1 / 0", 1), ("raise KeyboardInterrupt", -2)],
)
def test_any_ending_leaves_no_process(box, ending, status):
    program(box, f"""
        import psutil, time
        print(jax.jit(lambda a: a * 7)(x)[0])
        while len(children := psutil.Process().children(recursive=True)) < 2: time.sleep(0.02)
        print(*(child.pid for child in children), flush=True)
        {ending}
    """)  # fmt: skip
    answer, *pids = box.run(python=AUTO, status=status).stdout.split()
    assert answer == "7.0"
    until(lambda: not any(is_running(int(pid)) for pid in pids), 10)


def test_loading_ahead_is_only_a_hint(box):
    program(box, """
        print([jnp.full(size, 2.0).sum() for size in map(int, os.environ["SIZES"].split())])
    """)  # fmt: skip
    box.run(python=AUTO, SIZES="1 2 3 4")
    box.entries("programs")[0].write_bytes(b"damaged")
    assert box.run(python=AUTO, SIZES="4 9 1 3").stdout == box.run(SIZES="4 9 1 3").stdout


SUITE = """
    import jax, numpy as np, pytest
    from test_it_helper import covered
    @pytest.mark.parametrize("size", [2, 3])
    def test_it(size):
        assert jax.jit(covered)(np.ones(size)).sum() == 2 * size
    @pytest.mark.precompile(covered, (np.ones(5),))
    def test_marked(compiled):
        assert compiled(np.ones(5)).sum() == 10
"""


def test_a_suite_skips_its_traces_except_under_coverage(box):
    box.write("test_it.py", SUITE), box.write("test_it_helper.py", "def covered(a):\n    return a * 2")
    options = "--compilefarm", "--compilefarm-retrace", "auto", "test_it.py"
    box.run(*options, python=PYTEST)
    assert re.search(r"0 compiles .* traces skipped", box.run(*options, "-n2", python=PYTEST).stdout)
    for test in "test_it", "test_marked":
        box.run(*options[:-1], f"test_it.py::{test}", python=("-m", "coverage", "run", *PYTEST))
        box.run("--include=test_it_helper.py", "--fail-under=100", python=("-m", "coverage", "report"))
