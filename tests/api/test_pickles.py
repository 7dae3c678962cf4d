"""A pickled Function, always opened in another process."""

import pickle
import sqlite3

import pytest
from checks import x

import compilefarm as cf

MODEL = """
    import typing, jax, numpy as np, compilefarm as cf
    from checks import sign
    GAIN, WEIGHTS, NAMES, seen = 2, np.ones(50_000), {"p", "q", "r"}, []
    class State(typing.NamedTuple):
        value: jax.Array
    @cf.jit(cache=False)
    def step(state):
        sign()
        jax.debug.callback(seen.append, state.value[0])
        return State(state.value * GAIN * (state.value[0] * WEIGHTS)[:1] * len(NAMES) / 3)
"""
DUMP = """
    import model, pickle
    model.GAIN = int(sys.argv[1])
    model.step(model.State(x)), jax.effects_barrier(), model.seen.clear()
    pickle.dump(model.step, open("step.pickle", "wb"))
    os.remove("tracers")
"""
LOAD = """
    import pickle
    step = pickle.load(open("step.pickle", "rb"))
"""


def test_it_arrives_warm_in_a_spawned_process(box):
    box.script("""
        import collections, concurrent.futures, multiprocessing
        Out = collections.namedtuple("Out", "value")
        def use(function):
            with no_jax_compiles():
                out = function(x, power=2)
            return type(out) is Out, out.value.tolist(), routes(function), function(x[:1], power=3).value.tolist()
        if __name__ == "__main__":
            def make(gain):
                return jax.jit(lambda a, power: Out(jnp.linalg.inv(jnp.eye(1))[0] * gain * a**power), static_argnames="power")
            function = cf.compile_all(make(5), cf.Spec(x, power=2), cache=False, wait=False)
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                assert pool.submit(use, function).result() == (True, [5, 20, 45], ["cached"], [5])
    """).run()


def test_the_receivers_own_definitions_serve_when_they_are_the_same(box):
    box.write("model.py", MODEL)
    box.script(DUMP).run(2, PYTHONHASHSEED="1")
    box.script(
        LOAD,
        """
        import model
        out = step(model.State(x))
        jax.effects_barrier()
        assert (type(out), out.value[0], model.seen, routes(step), signers()) == (model.State, 2, [1], ["cached"], [])
    """,
    ).run(PYTHONHASHSEED="1")


def test_the_senders_state_wins_and_the_receivers_classes_stay(box):
    box.write("model.py", MODEL)
    box.script(DUMP).run(7, PYTHONHASHSEED="1")
    box.script(
        LOAD,
        """
        import model
        out = step(model.State(x))
        assert (type(out), out.value[0], model.GAIN, routes(step), signers()) == (model.State, 7, 2, ["cached"], [])
    """,
    ).run(PYTHONHASHSEED="2")


@pytest.mark.parametrize("difference", ["target", "class"])
def test_it_compiles_again_where_its_executables_do_not_hold(box, difference):
    box.write("model.py", MODEL)
    box.script(DUMP).run(7)
    if difference == "class":
        box.write("model.py", MODEL.replace("value: jax.Array", "value: jax.Array = None"))
    box.script(
        LOAD,
        """
        import model
        assert step.reports == []
        assert step(model.State(x)).value[0] == 7 and routes(step) == ["worker"]
    """,
    ).run(XLA_FLAGS="--xla_cpu_prefer_vector_width=128" * (difference == "target"))


def test_what_cannot_be_pickled_is_named():
    database = sqlite3.connect(":memory:")
    with pytest.raises(pickle.PicklingError, match=r"`database`.*sqlite3\.Connection"):
        pickle.dumps(cf.jit(lambda a: a * bool(database)))


@pytest.mark.parametrize(("field", "value", "words"), [("python", [3, 8], "Python 3.8"), ("format", 99, "later")])
@pytest.mark.slow
def test_a_pickle_that_cannot_run_here_says_so(field, value, words):
    restore, (state,) = cf.jit(abs).__reduce__()
    assert restore(state)(-x)[0] == 1
    with pytest.raises(pickle.UnpicklingError, match=words):
        restore(state | {field: value})
