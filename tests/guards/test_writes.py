"""What a trace writes, or warns of, happens in the caller as it would under jit, on a miss and on a hit."""

import functools
import time
import types
import warnings

import jax
import pytest
from checks import routes, went, x
from clusters import install

import compilefarm as cf
from compilefarm._driver import history


def test_jobs_see_what_earlier_ones_wrote(farm):
    for expected in ["worker"] * 3, ["cached"] * 3:
        seen = []
        functions = farm.compile_all(
            [lambda a, k=k, seen=seen: seen.append(k) or a * sum(seen) for k in (2, 3, 4)], (x,)
        )
        assert [function(x)[0] for function in functions] == [2, 5, 9] and seen == [2, 3, 4]
        assert [routes(function)[0].replace("retraced", "worker") for function in functions] == expected, [
            function.reports for function in functions
        ]


def test_a_job_that_is_slow_to_be_stored_still_writes_first(farm, monkeypatch):
    monkeypatch.setattr(history, "remember", lambda store, name, label, build: time.sleep(2 * (label == "first")))
    seen = []
    functions = {name: lambda a, name=name: seen.append(name) or a for name in ("first", "second")}
    farm.compile_all(functions, (x,))
    assert seen == ["first", "second"]


@pytest.mark.parametrize("options", [{}, {"maxsize": None}, {"typed": True}])
def test_an_lru_cache_is_filled(farm, options):
    def make():
        held = [2]
        gain = functools.lru_cache(**options)(lambda n, m=0, extra=0: held[0] + n + m + extra)
        return held, gain, lambda a: a * (gain(0) + gain(1, 2) + gain(3, extra=4))

    for route in "worker", "cached":
        held, gain, function = make()
        went(farm.compile_all(function, (x,)), route)
        held[0] = 100
        assert [gain(0), gain(1, 2), gain(3, extra=4), gain(9)] == [2, 5, 9, 109]
        assert farm.compile_all(function, (x,))(x)[0] == 16


def test_a_memoised_function_writes_only_once(farm):
    calls = []
    gain = functools.cache(lambda: calls.append(1) or 2)
    for offset in 1, 2:
        assert farm.compile_all(lambda a, offset=offset: a * gain() + offset, (x,))(x)[0] == 2 + offset
    assert calls == [1]


def test_a_stored_tracer_means_local_and_that_is_remembered(farm):
    for phases in {"unused"}, set():
        kept = types.SimpleNamespace()
        function = farm.compile_all(lambda a, kept=kept: setattr(kept, "last", a) or a + 1, (x,))
        assert isinstance(kept.last, jax.core.Tracer) and function.reports[0].code == "side_effects"
        assert function.reports[0].seconds.keys() & {"unused"} == phases


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda a: jax.lax.cond(a[0] > 9, f, f, a)])
def test_an_inner_function_that_writes_does_so_once_for_all_its_calls(farm, wrap):
    def outcome(jit):
        counts = {"traces": 0}

        @wrap
        def inner(a):
            counts["traces"] += 1
            return a * counts["traces"]

        return jit(lambda a: inner(a) + 1)(x).tolist(), inner(x).tolist(), counts

    for _ in range(2):
        assert outcome(lambda f: farm.compile_all(f, (x,))) == outcome(jax.jit)


def test_an_inner_jit_is_no_obstacle_to_another_write(farm):
    for route in "worker", "cached":
        seen, inner = [], jax.jit(lambda a: a * 2)
        went(farm.compile_all(lambda a, seen=seen, inner=inner: seen.append(1) or inner(a), (x,)), route)
        assert seen == [1]


class Dated(UserWarning):
    pass


def test_warnings_are_raised_again_under_the_callers_filters(farm):
    def dated(a):
        warnings.warn("old", Dated, stacklevel=1)
        return a + 1

    for route in "worker", "cached":
        with pytest.warns(Dated, match="old") as caught:
            went(farm.compile_all(dated, (x,)), route)
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"), pytest.raises(cf.CompileError, match="Dated: old"):
        farm.compile_all(dated, (x,))


@pytest.mark.parametrize("deed", ["warnings.warn('inner')", "print('inner')"])
def test_a_trace_shared_with_an_earlier_job_hides_nothing_that_it_says(box, deed):
    install(box.home / "site-packages", "lib", "1", f"import jax, warnings\ninner = jax.jit(lambda a: {deed} or a)")
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        first, second = lambda a: lib.inner(a) + 1, lambda a: lib.inner(a) + 2
        if sys.argv[1:]:
            cf.enable(retrace="auto")
            jax.jit(second)(x)
        else:
            went(cf.compile_all([first, second], (x,), workers=1)[1], "worker")
    """).run()
    later = box.run("later")
    assert "inner" in later.stdout + later.stderr


def test_only_the_fields_that_are_read_count(farm):
    for folder, rate, route in ("a", 2, "worker"), ("b", 2, "cached"), ("b", 3, "worker"):
        options = types.SimpleNamespace(folder=folder, rate=rate)
        function = farm.compile_all((lambda given: lambda a: a * given.rate)(options), (x,))
        assert function(x)[0] == rate and routes(function) == [route]
