"""A reason is true, short, and in the user's words."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import pytest
from checks import x
from hypothesis import given
from hypothesis import strategies as st

import compilefarm as cf
from compilefarm._reasons import Code, Reason

DEGREES = 4.0


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    note: str = "long " * 30


SETTINGS = Settings(1.0)


def student(p):
    return jnp.log1p(p**2 / DEGREES).sum()


def reason(farm, function, *arguments):
    return farm.compile_all(function, arguments).reports[0].reason


@pytest.mark.slow
def test_each_derivative_has_a_history_of_its_own(farm, monkeypatch):
    derivatives = [student, *(derive(student) for derive in (jax.grad, jax.value_and_grad, jax.hessian, jax.jacfwd))]
    derivatives += [jax.jacrev(student), jax.jacfwd(jax.grad(student))]
    assert {reason(farm, each, x) for each in derivatives} == {"it has not been built before"}
    monkeypatch.setitem(globals(), "DEGREES", 5.0)
    assert {reason(farm, each, x) for each in derivatives} == {"`test_reasons.DEGREES` changed"}


def test_a_namesake_in_another_file_is_new(farm):
    for file, gain in ("one.py", 2), ("other.py", 3):
        exec(f"def f(a): return a * {gain}", script := {"__name__": "__main__", "__file__": file})
        assert reason(farm, script["f"], x) == "it has not been built before"


def test_arrays_that_are_now_committed(farm):
    weights = {f"layer{number}": x for number in range(40)}
    reason(farm, abs_of_all := lambda tree: jax.tree.map(abs, tree), weights)
    assert reason(farm, abs_of_all, jax.device_put(weights, jax.devices()[0])).endswith(
        "38 more are now committed to cpu:0"
    )


def test_the_field_or_the_variable_is_named(farm, monkeypatch):
    def whole(a):
        return a * dataclasses.asdict(SETTINGS)["rate"]

    def copies(a):
        return a * float(dict(os.environ)["GAIN"])

    static = jax.jit(lambda a, settings: a * settings.rate, static_argnums=1)
    for rate in 1.0, 2.0:
        monkeypatch.setitem(globals(), "SETTINGS", Settings(rate))
        monkeypatch.setenv("GAIN", str(rate))
        found = [reason(farm, whole, x), reason(farm, static, x, SETTINGS), reason(farm, copies, x)]
    assert found == [
        "`test_reasons.SETTINGS.rate` changed",
        "argument `settings.rate` changed",
        "the environment variable GAIN changed",
    ]


@given(st.sampled_from(Code), st.integers(0, 900), st.integers(0, 900), st.booleans())
def test_a_reason_is_short(code, subject, detail, has_missed):
    missed = Reason(Code.CHANGED, "c" * detail) if has_missed else None
    assert len(str(Reason(code, "s" * subject, "d" * detail, missed))) <= (260 if has_missed else 205)


def test_no_compile_catches_a_transformation_from_outside():
    function = cf.jit(lambda a: (a * 3.25).sum())
    with cf.no_compile():
        for transform in jax.grad, jax.vmap:
            with pytest.raises(cf.CompileError, match=r"jit\(grad\(f\)\)"):
                transform(function)(x)
        assert jax.eval_shape(function, x).shape == ()
    assert jax.grad(function)(x)[0] == 3.25
