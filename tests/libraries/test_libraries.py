"""Real libraries, and the objects that go to a worker and come back."""

import dataclasses
import enum
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import identical, need_nnx, routes, x
from sandbox import ROOT

import compilefarm as cf

TYPICAL = ROOT / "tests" / "libraries" / "typical"


@pytest.mark.parametrize("name", sorted(path.stem for path in TYPICAL.glob("*.py")))
def test_a_typical_program_is_built_by_a_worker_and_then_cached(box, name):
    if "nnx" in name:
        need_nnx()
    box.script(
        (TYPICAL / f"{name}.py").read_text(),
        """
        function = cf.compile_all(step, (state,))
        went(function, sys.argv[1])
        first = function(state)
        second = function(first)
        jobs = len(function.reports)
        function(second)
        assert len(function.reports) == jobs
        if sys.argv[2] == "warm":
            went(function, sys.argv[1])
            identical(second, step(step(state)))
    """,
    )
    box.run("worker", "cold", PYTHONHASHSEED="1")
    box.run("cached", "warm", PYTHONHASHSEED="2")


class Mode(enum.Enum):
    TRAIN = 1
    TEST = 2


class Settings:
    """Equal only to itself."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    value: jax.Array
    mode: Mode = dataclasses.field(metadata={"static": True})
    extra: typing.Any = dataclasses.field(metadata={"static": True}, default=None)


class Output(typing.NamedTuple):
    tagged: Tagged

    def describe(self):
        return DESCRIPTION


DESCRIPTION, SETTINGS = "old", Settings()


@pytest.mark.parametrize("route", ["worker", "cached"])
def test_outputs_hold_the_parents_own_objects(farm, monkeypatch, route):
    def f(given, static):
        return Output(Tagged(given.value, Mode.TEST, (given.extra, SETTINGS, static, Output.describe, jnp.sin)))

    plain, mine, static = jax.jit(f, static_argnums=1), Settings(), Settings()
    before = [dict(vars(cls)) for cls in (Output, Tagged, Mode)]
    for _ in range(1 + (route == "cached")):
        function = farm.compile_all(plain, (Tagged(x, Mode.TRAIN, mine), static))
    output = function(Tagged(x, Mode.TRAIN, mine), static)
    assert routes(function) == [route]
    identical(output, plain(Tagged(x, Mode.TRAIN, mine), static))
    assert [dict(vars(cls)) for cls in (Output, Tagged, Mode)] == before
    monkeypatch.setitem(globals(), "DESCRIPTION", "new")
    assert output.describe() == "new"


def test_a_class_made_while_tracing_is_made_here(farm):
    def f(a):
        class Inner(typing.NamedTuple):
            value: jax.Array

            def description(self):
                return DESCRIPTION

        return Inner(a)

    function = farm.compile_all(f, (x,))
    assert function.reports[0].code == "new_object"
    assert (function(x).value[0], function(x).description()) == (1, "old")


def test_a_class_from_a_module_that_only_tracing_imports(box):
    box.write("late.py", "import collections\nOut = collections.namedtuple('Out', 'value')")
    box.script("""
        def f(a):
            from late import Out
            return Out(a)
        function = cf.compile_all(f, (x,))
        went(function, sys.argv[1])
        import late
        assert type(function(x)) is late.Out
    """)
    box.run("worker"), box.run("cached")


@jax.tree_util.register_pytree_node_class
class Fussy:
    def __init__(self, value):
        self.value = jnp.asarray(value)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_pytree_that_takes_only_arrays_is_left_to_jit(farm):
    function = farm.compile_all(lambda given: Fussy(given.value * 2), (Fussy(x),))
    assert routes(function) == ["local"] and "only real arrays" in function.reports[0].reason
    assert function(Fussy(x)).value.tolist() == [2, 4, 6]


def test_filter_jit_keeps_its_own_rules(farm):
    import equinox as eqx

    @eqx.filter_jit(donate="all")
    def f(a, n, *, activation):
        return activation(eqx.error_if(a, a[0] < 0, "negative")) * len(range(n)), "static"

    function = farm.compile_all(f, cf.Spec(jax.ShapeDtypeStruct((3,), np.float32), 2, activation=abs))
    given = jnp.array(x)
    answer, word = function(given, 2, activation=abs)
    assert (answer.tolist(), word, routes(function), given.is_deleted()) == ([2, 4, 6], "static", ["worker"], True)
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        function(jnp.array(-x), 2, activation=abs)


def test_flaxs_axis_rules_travel_and_count(farm):
    import flax.linen as nn

    def f(a):
        return a * len(nn.logical_to_mesh_axes(["batch"])[0] or "")

    for rules, route in ([("batch", "xy")], "worker"), ([], "worker"), ([("batch", "xy")], "cached"):
        with nn.logical_axis_rules(rules):
            function = farm.compile_all(f, (x,))
            assert (function(x)[0], routes(function)) == (2 * len(rules), [route])


def test_handlers_and_interceptors_keep_a_job_here(farm):
    import flax.linen as nn
    import numpyro

    def f(a):
        return a * numpyro.sample("k", numpyro.distributions.Normal(), rng_key=jax.random.key(0))

    farm.compile_all(f, (x,))
    with numpyro.handlers.substitute(data={"k": 7.0}):
        function = farm.compile_all(f, (x,))
    assert function(x)[0] == 7 and "NumPyro handler" in function.reports[0].reason
    with nn.intercept_methods(lambda method, args, kwargs, context: args[0] * 9):
        function = farm.compile_all(lambda a: nn.Dropout(0.0).apply({}, a, deterministic=True), (x,))
    assert function(x)[0] == 9 and "interceptor" in function.reports[0].reason


def test_numpyros_validation_switch_travels_and_counts(farm):
    import numpyro

    def f(a):
        return numpyro.distributions.Exponential(1.0).log_prob(-a)

    for enabled in True, False:
        with numpyro.validation_enabled(enabled):
            function = farm.compile_all(f, (x,))
        assert (function(x)[0], routes(function)) == (-np.inf if enabled else 1, ["worker"])


def test_equinoxs_error_shows_the_callers_stack_on_a_hit(box):
    box.script("""
        import equinox as eqx
        checked = eqx.filter_jit(lambda a: eqx.error_if(a, a[0] > 0, "positive"))
        def the_caller(): checked(-x), checked(x)
        with raises(eqx.EquinoxRuntimeError, match="in the_caller") as caught:
            the_caller()
        assert "multiprocess" not in str(caught.value)
    """)
    runs = [box.run(python=("-m", "compilefarm", "run", "--retrace", "auto", "main.py")) for _ in range(2)]
    assert "skipped" in runs[1].stderr


def test_equinoxs_error_mode_is_the_one_that_the_parent_imported(box):
    box.script("""
        import equinox as eqx
        mode = os.environ.pop("EQX_ON_ERROR")
        function = cf.compile_all(lambda a: eqx.error_if(a, a[0] > 0, "positive"), (x,))
        went(function, "worker")
        if mode == "nan":
            assert np.isnan(function(x)).all()
        else:
            with raises(Exception, match="positive"):
                function(x).block_until_ready()
    """)
    box.run(EQX_ON_ERROR="nan"), box.run(EQX_ON_ERROR="raise")
