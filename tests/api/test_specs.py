"""Every spelling of functions and specs, and the errors for what is unclear."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import farmed, identical, no_jax_compiles, routes, x

import compilefarm as cf

shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
Pair = collections.namedtuple("Pair", "left right")


def double(a):
    return a * 2


def negate(a):
    return -a


@pytest.mark.parametrize(
    ("functions", "specs"),
    [
        ({"d": double, "n": negate}, {"n": (x,), "d": cf.Spec(shape)}),
        ({"d": double, "n": negate}, {"n": x, "d": [(shape,)]}),
        ({"d": double, "n": negate}, (x,)),
        ({"d": double, "n": negate}, cf.Spec(x)),
        ({"d": double, "n": negate}, shape),
        ({"d": (double, x), "n": (jax.jit(negate), [cf.Spec(x)])}, None),
        ([double, negate], [x, (shape,)]),
        ([double, negate], (x,)),
        ((double, negate), cf.Spec(x)),
        ((double, negate), x),
    ],
)
def test_several_functions(farm, functions, specs):
    with no_jax_compiles():
        made = farm.compile_all(functions, specs)
        assert type(made) is (dict if isinstance(functions, dict) else list)
        first, second = made.values() if isinstance(made, dict) else made
        answers = first(x), second(x)
    assert len(first.reports) == len(second.reports) == 1
    identical(answers, (jax.jit(double)(x), jax.jit(negate)(x)))


def test_one_function_with_several_signatures(farm):
    def scale(a, by=2, **rest):
        return jax.tree.map(lambda leaf: leaf * by, (a, rest))

    calls = [cf.Spec(x), cf.Spec(x, 3.0), cf.Spec(Pair(x, None), by=x), cf.Spec(a=[x, 1], self=True)]
    function = farm.compile_all(scale, [*calls, (shape,)])
    assert routes(function) == ["worker"] * 4
    for call in calls:
        identical(function(*call.args, **call.kwargs), jax.jit(scale)(*call.args, **call.kwargs))
    assert len(function.reports) == 4


def test_no_arguments_no_signatures_and_no_functions(farm):
    assert farm.compile_all(lambda: jnp.arange(2), ())().tolist() == [0, 1]
    assert farm.compile_all(double, []).reports == []
    assert farm.compile_all([], []) == []
    assert farm.compile_all({}) == {}


def test_a_jit_object_keeps_its_options(farm):
    def power(a, n, *, negative):
        return -(a**n) if negative else a**n

    plain = jax.jit(power, static_argnums=1, static_argnames="negative", donate_argnums=0)
    function = farm.compile_all(plain, [cf.Spec(x, 2, negative=True), cf.Spec(x, 2.0, negative=False)])
    given = jnp.array(x)
    identical(function(given, 2, negative=True), plain(jnp.array(x), 2, negative=True))
    identical(function(x, 2.0, negative=False), plain(x, 2.0, negative=False))
    assert given.is_deleted()
    assert routes(function) == ["worker", "worker"]


def test_spec_data_stays_in_the_parent(farm, monkeypatch):
    from compilefarm._executors import host

    sizes, send = [], host.send

    def measured(connection, message):
        if parcel := getattr(message, "parcel", None):
            sizes.append(len(parcel.data) + sum(len(buffer.raw()) for buffer in parcel.buffers))
        send(connection, message)

    monkeypatch.setattr(host, "send", measured)
    big = np.ones(5_000_000, np.float32)
    farmed(farm.compile_all(lambda a, b: a + b["w"], (big, {"w": jnp.asarray(big)})))
    assert 0 < max(sizes) < 20_000


@pytest.mark.parametrize(
    ("functions", "specs", "error", "words"),
    [
        (jnp.add, [x, x], TypeError, r"\(a, b\).*\[\(a,\), \(b,\)\]"),
        ([double, negate], ((x,), (x,)), TypeError, r"\[a, b\].*Spec\(a, b\)"),
        ([double, negate], (cf.Spec(x), cf.Spec(x)), TypeError, "two things"),
        (double, Pair(x, x), TypeError, r"Pair.*\(value,\)"),
        (double, {"a": x}, TypeError, "Spec\\(name=value\\)"),
        (double, None, TypeError, "specs is missing"),
        ([double], None, TypeError, "specs is missing"),
        ({"d": double}, None, TypeError, "'d' has no spec"),
        ({"d": double}, [(x,)], TypeError, "have names"),
        ([double], {"d": x}, TypeError, "specs is a dict"),
        ({"d": 3}, (x,), TypeError, "'d' is a int, not a function"),
        (iter([double]), (x,), TypeError, "functions is a list_iterator"),
        ([double, negate], [(x,)], ValueError, "2 functions and 1 specs"),
        ({"d": double}, {"n": x}, ValueError, "'d' has no spec; 'n' has a spec but no function"),
    ],
)
def test_what_is_unclear_is_refused(functions, specs, error, words):
    with pytest.raises(error, match=words):
        cf.compile_all(functions, specs)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("workers", value) for value in (-1, 1.5, "2", True)],
        *[("timeout", value) for value in (0, -1, "5", float("nan"))],
        *[("cache", value) for value in (3, "")],
        ("errors", "ignore"),
        ("retrace", True),
        ("salt", 3),
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises((TypeError, ValueError), match=f"^{option}: "):
        cf.compile_all(double, (x,), **{option: value})


@pytest.mark.parametrize("variable", ["COMPILEFARM_WORKERS", "COMPILEFARM_CACHE_SIZE"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(ValueError, match=f"^{variable}: 'many'"):
        cf.compile_all(double, (x,))


def test_an_argument_that_jit_refuses_fails_its_job(farm):
    with pytest.raises(cf.CompileError, match="abstract array") as caught:
        farm.compile_all([double, negate], [("text",), (x,)])
    assert list(caught.value.failures) == [0]
