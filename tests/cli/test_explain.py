"""`explain` names the cause of a slow compile, and the edit that it advises removes that cause."""

import functools
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mended import MENDED
from sandbox import ROOT

import compilefarm as cf
from compilefarm._diagnosis import advice, causes
from compilefarm._steps import survey

MODULE = ["-m", "compilefarm"]
x = np.linspace(0.1, 0.9, 4, dtype=np.float32)


def surveyed(function, *args, **seconds):
    return survey.of_jaxpr(jax.jit(function).trace(*args).jaxpr, seconds)


def said(function, *args, **seconds):
    return causes.advice(surveyed(function, *args, **seconds))


def rows(function, *args):
    """How often each shown line is in the program, by its source."""
    lines = advice.on_job("", surveyed(function, *args))
    return {found[2]: int(found[1]) for line in lines if (found := re.match(r" +\d+% +(\d+) +\S+:\d+  (.*)", line))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("arm", 8, "jacobians.py:15 is unrolled: its 8 steps"),
        ("branches", 14, "Conds are nested 14 deep"),
        ("copula", 5, "likelihoods.py:14 is unrolled: its 5 steps"),
        ("decoder", 4, "decoder.py:15 is unrolled: its 4 steps"),
        ("integrator", 4, "integrator.py:14 is unrolled: its 4 steps"),
        ("ising", 4, "ising.py:25 is unrolled: its 4 steps"),
        ("kinetics", 24, "kinetics.py:17 generates 24 steps that differ"),
        ("leaves", 12, "each of 12 leaves"),
        ("recursion", 10, "inlines the jit `legendre` 177 times"),
        ("stencil", 4, "stencil.py:9 is unrolled: its 4 steps"),
    ],
)
def test_the_first_advice_on_a_giant_shrinks_it_and_keeps_its_result(name, size, cause):
    function, args = importlib.import_module(f"giants.{name}").job(size)
    mended, mended_args, as_before = MENDED[name](size)
    before, after = surveyed(function, *args), surveyed(mended, *mended_args)
    assert cause in causes.advice(before)[0]
    assert before.census.kinds.total() >= 3 * after.census.kinds.total()
    assert not any(cause[-20:] in line for line in causes.advice(after))
    at_once = functools.partial(cf.jit, cache=False, interpret="all")  # Even small, a giant can compile for minutes.
    results = as_before(at_once(mended)(*mended_args)), at_once(function)(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-4)


def nested_loops(a):
    with jax.named_scope("before"):
        a = a + 1
    step = 0
    while step < 12:
        step += 1
        for _ in range(2):
            a = jnp.sin(a) * jnp.cos(a) + 1
        try:
            a = jnp.tanh(a) / 2
        except TypeError:
            continue
    return a.sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jacfwd, jax.checkpoint, jax.vmap])
def test_each_line_has_its_true_count_and_the_outer_loop_is_blamed(transform):
    counts = rows(transform(nested_loops), x)
    assert counts["for _ in range(2):"] == counts["a = jnp.sin(a) * jnp.cos(a) + 1"] == 24
    assert counts["a = jnp.tanh(a) / 2"] == 12
    (first,) = said(transform(nested_loops), x)
    assert "its 12 steps" in first


def test_a_loop_of_one_operation_is_counted():
    def chain(a):
        for _ in range(150):
            a = jnp.sin(a)
        return a

    assert rows(chain, x) == {"for _ in range(150):": 150, "a = jnp.sin(a)": 150}


def gate(a, angle):
    return jnp.sin(a) * angle + jnp.cos(a)


def basis(a, depth):
    if not depth:
        return jnp.sin(a)
    return sum(basis(a + side, depth - 1) for side in (0, 1)) * a


def rule(gain):
    return lambda a: jnp.sin(a * gain) + jnp.cos(a) * 2


def scanned(unroll):
    return lambda a: jax.lax.scan(lambda b, angle: (gate(b, angle), None), a, np.arange(70.0), unroll=unroll)[0]


ANGLES = np.arange(40, dtype=np.float32)
VALUES = list(map(float, range(150)))
# A function that has no Python loop, what is said of it, and the same function after that edit.
UNROLLED = {
    "reduce": (lambda a: functools.reduce(gate, ANGLES, a), "the 40 calls", lambda a: jax.lax.scan(lambda b, angle: (gate(b, angle), None), a, ANGLES)[0]),
    "map": (lambda a: jnp.stack(list(map(functools.partial(gate, a), ANGLES))), "the 40 calls", lambda a: jax.vmap(gate, (None, 0))(a, ANGLES)),
    "sum": (lambda a: sum([a] * 150, a), "150 separate values", lambda a: jnp.broadcast_to(a, (151, 4)).sum(0)),
    "a list": (lambda a: jnp.array([a[0], *VALUES]), "151 separate values", lambda a: jnp.append(a[0], np.array(VALUES))),
    "unroll": (scanned(32), "the loop's body 38 times", scanned(1)),
    "unroll it all": (scanned(True), "the loop's body 70 times", scanned(1)),
    "switch": (lambda a: jax.lax.switch(3, [rule(gain) for gain in ANGLES], a), "40 branches", lambda a: rule(jnp.array(ANGLES)[3])(a)),
    "recursion": (lambda a: basis(a, 6), "compiled 64 times", None),
}  # fmt: skip


@pytest.mark.parametrize("name", UNROLLED)
def test_repeats_that_are_no_python_loop_are_named(name):
    function, cause, mended = UNROLLED[name]
    (only,) = said(function, x)
    assert cause in only and "test_explain.py" in only
    if mended:
        assert surveyed(function, x).census.kinds.total() >= 3 * surveyed(mended, x).census.kinds.total()
        at_once = functools.partial(cf.jit, cache=False, interpret="all")
        np.testing.assert_allclose(at_once(mended)(x), at_once(function)(x), rtol=2e-3)


def test_a_recursive_function_has_one_row_for_each_line():
    assert rows(lambda a: basis(a, 6), x)["return jnp.sin(a)"] == 64


def test_deep_derivatives_come_before_a_short_loop():
    def layers(a):
        for _ in range(4):
            a = jnp.tanh(a * 2)
        return a

    first, second = said(functools.reduce(lambda f, _: jax.grad(f), range(4), layers), 1.0)
    assert "nested 4 deep" in first and "its 4 steps" in second


def test_a_short_function_of_large_calls_is_not_generated_code():
    def short(a):
        return jax.scipy.linalg.expm(jnp.diag(a)) + jax.random.binomial(jax.random.key(0), 20, a) + jnp.quantile(a, 0.3)

    assert said(short, x)[0].startswith("No known cause")


def straight(name, shape, length):
    space = {"jnp": jnp}
    exec(compile("def f(a):\n" + " a = jnp.sin(a) * a\n" * length + " return a", name, "exec"), space)
    return space["f"], np.ones(shape, np.float32)


def test_a_loop_with_a_small_share_gets_no_advice():
    long, a = straight("long.py", (32, 32), 300)

    def mostly_straight(a):
        for _ in range(20):
            a = jnp.sin(a)
        return long(a)

    (only,) = said(mostly_straight, a)
    assert only.startswith("No known cause")


def test_tiny_arrays_spread_over_many_functions_are_not_generated_code():
    parts = [straight(f"part{number}.py", (), 130)[0] for number in range(4)]

    def whole(a):
        def one(a):
            return parts[0](a)

        def two(a):
            return parts[1](a)

        def three(a):
            return parts[2](a)

        return parts[3](one(two(three(a))))

    assert said(whole, 1.0)[0].startswith("No known cause")


def test_generated_code_and_nested_derivatives():
    assert "such as a generator writes" in said(*straight("generated.py", (), 150))[0]
    fourth = functools.reduce(lambda f, _: jax.grad(f), range(4), lambda a: jnp.tanh(jnp.sin(a) * a))
    assert "Derivatives are nested" in said(fourth, 1.0)[0]
    long, a = straight("once.py", (32, 32), 60)
    rolled = jax.grad(lambda a: jax.lax.scan(jax.checkpoint(lambda b, _: (jax.jit(long)(b), 0)), a, length=9)[0].sum())
    assert said(rolled, a)[0].startswith("No known cause")


def test_the_time_is_assigned_and_a_blow_up_is_told_by_it():
    function, a = straight("timed.py", (32, 32), 60)
    slow_compile, slow_trace = (surveyed(function, a, trace=trace, lower=0.1, compile=9) for trace in (0.1, 20))
    assert "usually fusion" in causes.advice(slow_compile)[0]
    assert "fusion" not in said(function, a, compile=0.2)[0]
    assert re.search("goes to XLA.*would answer", "".join(advice.on_time(slow_compile)))
    assert re.search("goes to tracing.*would help little", "".join(advice.on_time(slow_trace)))
    huge = surveyed(function, jax.ShapeDtypeStruct((9000, 9000), np.float32), compile=1)
    assert "would not help" in "".join(advice.on_time(huge))


SCRIPT = """\
    import sys, jax, jax.numpy as jnp
    def chain(a):
        for _ in range(200):  # <img src=x>
            a = jnp.sin(a) * 1.01
        return a
    jobs = {"chain": (chain, (jnp.ones(3),))}
    if __name__ == "__main__":
        print("given", sys.argv[1:], jax.jit(chain)(jnp.ones(3)).shape)
        jax.jit(chain)(jax.device_put(jnp.ones(3), jax.devices()[0]))
        sys.exit(3)
"""


@pytest.mark.parametrize("subject", ["script.py", "--run script.py -k --run"])
def test_a_script_and_a_target_are_timed_and_drawn(box, subject):
    box.write("script.py", SCRIPT)
    is_run = subject.startswith("--run")
    result = box.run("explain", "--report", "flames.html", *subject.split(), python=MODULE, status=3 * is_run)
    assert re.search(r"400 operations: tracing \S+ s, lowering \S+ s, XLA (over )?\S+ s", result.stdout)
    assert "script.py:3 is unrolled: its 200 steps" in result.stdout and not box.entries()
    assert ("given ['-k', '--run'] (3,)" in result.stderr) == is_run and "given" not in result.stdout
    assert ("chain: compiled twice" in result.stdout) == ("chain, called at script.py:8" in result.stdout) == is_run
    page = (box.home / "flames.html").read_text()
    assert re.search(r'width:100.00%"><span class="loop".*&lt;img', page) and "<img" not in page


def test_a_compile_that_is_cut_short_says_so(box):
    giant = f"import sys; sys.path.append({str(ROOT / 'scripts')!r}); from giants.ising import job"
    box.write("script.py", giant + "; jobs = {'slow': job()}")
    box.script("""
        from compilefarm import _cli
        from compilefarm._diagnosis import causes
        causes.usual_limit = lambda operations: 0.001
        _cli.main(["explain", "script.py"])
    """)
    assert re.search(r"(?s)XLA over 0.00 s.*usually fusion", box.run().stdout)


def test_a_compile_that_ends_at_once_is_timed_too(box):
    box.write("quick.py", """
        import numpy as np
        def reshapes(gain):
            def function(a):
                for step in range(120): a = a.reshape(*[1] * (step % 2 + 1), -1)
                return a * gain
            return function
        jobs = {f"f{gain}": (reshapes(gain), (np.ones(4, "f"),)) for gain in range(4)}
    """)  # fmt: skip
    assert len(re.findall(r", XLA \S+ s", box.run("explain", "-j1", "quick.py", python=MODULE).stdout)) == 4
