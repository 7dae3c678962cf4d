"""Nothing that can change, or that is equal only to itself, comes back from a worker as a copy."""

import collections
import functools

import jax
import numpy as np
import pytest
from checks import routes, x
from clusters import install

import compilefarm as cf


@jax.tree_util.register_static
class Rule:
    """Equal only to itself."""


@pytest.mark.parametrize("retrace", ["auto", "always"])
def test_a_result_with_a_new_object_matches_eval_shapes(farm, retrace):
    traces = []

    def init(a):
        traces.append(1)
        return a, Rule()

    for _ in range(2):
        function = farm.compile_all(init, (x,), retrace=retrace)
        assert jax.tree.structure(function(x)) == jax.tree.structure(jax.eval_shape(init, x))
    assert routes(function) == ["retraced"] and traces == [1]


@pytest.mark.parametrize("retrace", ["auto", "always"])
@pytest.mark.parametrize("edited", ["scale", "inner", "rate"])
def test_a_result_with_a_new_object_follows_an_edit_that_jaxs_own_trace_predates(farm, retrace, edited):
    settings = {"scale": 1.0, "inner": 1.0, "rate": 1.0}
    inner = jax.jit(lambda a: a * settings["inner"])

    def init(a):
        rule = Rule()
        rule.rate = settings["rate"]
        return inner(a) * settings["scale"], rule

    jax.eval_shape(inner if edited == "inner" else init, x)
    for settings[edited] in 2.0, 3.0:
        result, rule = farm.compile_all(init, (x,), retrace=retrace)(x)
        assert (result * rule.rate).tolist() == (x * settings[edited]).tolist()


@pytest.mark.parametrize("retrace", ["auto", "always"])
def test_a_new_optimizer_matches_that_of_an_earlier_eval_shape(farm, retrace):
    optax = pytest.importorskip("optax")
    states = pytest.importorskip("flax.training.train_state", exc_type=ImportError)

    def init(a):
        return states.TrainState.create(apply_fn=None, params={"w": a}, tx=optax.adamw(optax.linear_schedule(1, 0, 9)))

    expected = jax.tree.structure(jax.eval_shape(init, x))
    assert jax.tree.structure(farm.compile_all(init, (x,), retrace=retrace)(x)) == expected


def test_the_next_job_is_not_blamed_for_what_a_refused_one_read(tmp_path):
    optax = pytest.importorskip("optax")  # Its schedules name absl's logging, whose flags cannot be fingerprinted.
    with cf.Farm(workers=1, cache=tmp_path) as farm:
        refused = farm.compile_all(lambda a: (optax.linear_schedule(1, 0, 9)(a), Rule()), (x,))
        inner = jax.jit(lambda a: a * 2)
        assert routes(refused) + routes(farm.compile_all(lambda a: inner(a), (x,))) == ["local", "worker"]


def global_draws():
    np.random.seed(0)
    return lambda: np.random.random()


def own_draws():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


def generated_items():
    items = (float(item) for item in range(1, 9))
    return lambda: next(items)


@pytest.mark.parametrize("retrace", ["auto", "always"])
@pytest.mark.parametrize("source", [global_draws, own_draws, generated_items])
def test_a_trace_with_a_new_object_takes_each_number_once(farm, source, retrace):
    def outcome(jit):
        take, seen = source(), []
        result, _ = jit(lambda a: (seen.append(1) or a + take(), Rule()))(x)
        return result.tolist(), take(), seen

    assert outcome(lambda f: farm.compile_all(f, (x,), retrace=retrace)) == outcome(jax.jit)


def test_a_callback_reads_a_view_of_the_callers_array(farm):
    table = np.zeros((2, 3), np.float32)

    def f(a):
        row = table[1]
        return a + jax.pure_callback(lambda: row, a)

    function = farm.compile_all(f, (x,))
    table += 5
    assert function(x)[0] == 6 and function.reports[0].code == "cannot_return"


def test_a_callback_writes_to_what_an_lru_cache_holds(farm):
    history = functools.cache(list)
    function = farm.compile_all(lambda a: jax.debug.callback(history().append, a[0]), (x,))
    function(x), jax.effects_barrier()
    assert history() == [1]


def test_a_callback_may_keep_what_its_trace_made(farm):
    def f(a):
        counts = collections.Counter()
        return jax.experimental.io_callback(lambda: np.float32(counts.update("n") or counts["n"]), a[0])

    farm.compile_all(f, (x,))
    function = farm.compile_all(f, (x,))
    assert (function(x), function(x), routes(function)) == (1, 2, ["cached"])


def test_a_memoised_value_that_tracing_changes_is_state(farm):
    counts = functools.cache(lambda: {"traces": 0})

    def f(a):
        counts()["traces"] += 1
        return a * counts()["traces"]

    assert [cf.jit(f)(x)[0] for _ in range(2)] == [1, 2]


def test_a_callback_writes_to_an_installed_list(box):
    source = "import jax\nSEEN = {'all': []}\ndef watch(a): jax.debug.callback(SEEN['all'].append, a[0])"
    install(box.home / "site-packages", "watcher", "1", source)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import watcher
        function = cf.compile_all(watcher.watch, (x,))
        function(x), jax.effects_barrier()
        assert watcher.SEEN == {"all": [1]} and "watcher.SEEN" in function.reports[0].reason, function.reports
    """).run()
