"""A Function in the place of jax.jit."""

import copy
import functools
import gc
import inspect
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import farmed, identical, no_jax_compiles, routes, sign, signers, went, x
from hypothesis import given, settings
from hypothesis import strategies as st
from sandbox import ROOT

import compilefarm as cf
from compilefarm._jax import capabilities
from compilefarm._jax.signature import Signature

leaves = st.sampled_from(
    [1, 2.5, True, 1j, np.float16(2), np.int64(3), x, x[:2], x.astype(np.float64), x.astype(np.int8), np.zeros((0, 3))]
) | st.sampled_from([jnp.asarray, jax.device_put, lambda v: jax.device_put(v, jax.devices()[0])]).flatmap(
    lambda make: st.sampled_from([2.0, x]).map(make)
)
trees = leaves | st.none() | st.lists(leaves, max_size=2) | st.dictionaries(st.sampled_from("pq"), leaves)
anything = trees | st.sampled_from(["text", (1, 2), 2**70])
options = st.sampled_from(
    [
        {},
        {"static_argnums": 1},
        {"static_argnums": -1},
        {"static_argnames": "c"},
        {"static_argnames": ("b", "extra")},
        {"keep_unused": True},
        {"inline": True},
    ]
)
calls = st.tuples(
    st.lists(anything, min_size=1, max_size=3), st.dictionaries(st.sampled_from(["b", "c", "extra"]), anything)
)


def mixer(a, b=1, *rest, c=None, **more):
    numbers = [leaf for leaf in jax.tree.leaves((a, b, rest, c, more)) if not isinstance(leaf, str)]
    return {"same": a, "sums": [jnp.sum(numbers[0]) * number for number in numbers[1:]], "count": len(more)}


def outcome(function, args, kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


@pytest.mark.slow
@settings(max_examples=60)
@given(options, st.lists(calls, min_size=1, max_size=3))
def test_generated_calls_give_what_jit_gives(options, calls):
    ours, theirs = cf.jit(mixer, **options), jax.jit(mixer, **options)
    for args, kwargs in calls * 2:
        identical(outcome(ours, args, kwargs), answer := outcome(theirs, args, kwargs))
        if not isinstance(answer, type):
            farmed(ours)


def test_it_decorates_functions_and_methods_and_looks_like_what_it_wraps(farm):
    @jax.tree_util.register_static
    class Model:
        @cf.jit(static_argnames="power", salt="s")
        def raised(self, a, *, power: int = 2):
            """To a power."""
            return a**power * Model.raised.gain

    function = Model.raised
    function.gain = 10
    assert Model().raised(x, power=3).tolist() == [10, 80, 270]
    assert routes(function) == ["worker"]
    assert (function.__name__, function.__doc__, function.__module__) == ("raised", "To a power.", __name__)
    assert list(inspect.signature(function).parameters) == ["self", "a", "power"]
    assert copy.deepcopy(function) is function
    with pytest.raises(TypeError, match="static_argnum"):
        cf.jit(abs, static_argnum=0)


def test_stages_and_transformations_are_plain_jits(farm):
    def f(a):
        return jnp.tanh(a).prod()

    ours, theirs = cf.jit(f), jax.jit(f)
    for transform in jax.grad, jax.vmap, jax.jit, jax.checkpoint, lambda g: functools.partial(jax.lax.map, g):
        identical(transform(ours)(x), transform(theirs)(x))
    identical(jax.jit(lambda: ours(x))(), jax.jit(lambda: theirs(x))())
    with jax.disable_jit():
        assert cf.jit(lambda a: a if a[0] else -a)(x)[0] == 1
    assert ours.lower(x).as_text() == theirs.lower(x).as_text()
    assert str(ours.trace(x).jaxpr) == str(theirs.trace(x).jaxpr)
    assert ours.eval_shape(x) == theirs.eval_shape(x)
    assert ours.reports == []


def test_debug_nans_works_before_and_after_the_fast_path_is_set(farm):
    function = cf.jit(lambda a: jnp.log(a))
    for _ in range(2):
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            function(-x)
        function(x), function(x)
    assert routes(function) == ["worker"]


def test_the_context_of_the_call_picks_the_executable(farm):
    def f(a):
        return jax.random.uniform(jax.random.key(0), a.shape)

    function = cf.jit(f)
    for context in [jax.threefry_partitionable(False), jax.enable_x64(True), jax.enable_x64(False)] * 2:
        with context:
            identical(function(x), jax.jit(f)(x))
    assert len(function.reports) == 3


def test_a_failure_is_raised_as_it_is_and_clear_cache_looks_again(farm):
    table = {}
    function = cf.jit(lambda a: a * table["k"])
    with pytest.raises(KeyError):
        function(x)
    table["k"] = 2
    assert function(x)[0] == 2
    table["k"] = 3
    assert function(x)[0] == 2
    function.clear_cache()
    assert function(x)[0] == 3


def test_threads_compile_each_signature_once(farm):
    function = cf.jit(lambda a: sign() or a.sum(), cache=False)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: function(x[: n % 2 + 1]).item(), range(16))) == [1, 3] * 8
    assert len(signers()) == len(function.reports) == 2


@pytest.mark.parametrize("fast", [True, False])
def test_repeated_calls_stay_in_cpp_if_it_is_there(farm, monkeypatch, fast):
    monkeypatch.setattr(
        capabilities, "why_not", lambda name: "taken away" if name == "fast_call" and not fast else None
    )
    weights = np.arange(3000.0)

    def f(tree, key, unused):
        return (tree["a"][0] * weights).sum() * tree["b"], jax.random.split(key)

    args = {"a": x, "b": 2.0}, jax.random.key(0), x
    function, expected, looks = farm.compile_all(f, args), jax.jit(f)(*args), []
    jax.eval_shape(function, *args), function(*args)
    monkeypatch.setattr(Signature, "of", lambda *args, of=Signature.of: looks.append(1) or of(*args))
    for _ in range(3):
        identical(function(*args), expected)
    assert len(looks) == (0 if fast else 3)


def test_a_function_keeps_no_spec_alive_and_is_collected(farm):
    example = jnp.ones(5)
    function = farm.compile_all(lambda a: a + 1, (example,))
    function(x[:1].repeat(5))
    references = weakref.ref(example), weakref.ref(function)
    del example
    gc.collect()
    assert references[0]() is None
    del function
    gc.collect()
    assert references[1]() is None


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (cf.Spec({"w": x[:2]}, 2.0, mode="a"), r"`params\['w'\]` is float32\[2\], and was float32\[3\]"),
        (cf.Spec({"w": x}, np.float32(2), mode="a"), r"`rate` is float32\[\], and was weak float32\[\]"),
        (cf.Spec({"v": x}, 2.0, mode="a"), r"`params\['v'\]` is float32\[3\], and was not given"),
        (cf.Spec({"w": x}, 2.0, mode="b"), "`mode` is 'b', and was 'a'"),
        (cf.Spec({"w": x}, rate=2.0, mode="a"), "`rate` .* is passed another way"),
    ],
)
def test_an_unexpected_call_is_named_once_and_can_be_forbidden(farm, call, words):
    plain = jax.jit(lambda params, rate, mode: sum(params.values()) * rate * len(mode), static_argnames="mode")
    function = farm.compile_all(plain, [cf.Spec({"w": x}, 2.0, mode="a"), cf.Spec({"u": 1}, 1, mode="z")], salt=words)
    with cf.no_compile(), warnings.catch_warnings(action="error"):
        function({"w": x}, 3.0, mode="a")
        with pytest.raises(cf.CompileError, match=words):
            function(*call.args, **call.kwargs)
    with pytest.warns(UserWarning, match=words) as caught:
        function(*call.args, **call.kwargs)
        function({"w": x[:1]}, 1, mode="c")
    assert [warning.filename for warning in caught] == [__file__]


def test_no_compile_allows_the_cache_and_names_a_context(farm):
    def f(a):
        return a * 2.5

    farm.compile_all(f, (x,))
    function = cf.jit(f)
    with cf.no_compile():
        with no_jax_compiles():
            function(x)
        with jax.enable_x64(True), pytest.raises(cf.CompileError, match=r"`a` is float64.*jax_enable_x64 is True"):
            function(x.astype(np.float64))
        with pytest.raises(cf.CompileError, match="no_compile"):
            farm.compile_all(jnp.sinh, (x,))
        other_thread = threading.Thread(target=function, args=[x[:1]])
        other_thread.start(), other_thread.join()
    assert routes(function) == ["cached", "worker"]


def test_a_fork_gets_an_error_whatever_it_calls(box):
    box.script("""
        import pickle, signal
        function = cf.compile_all(lambda a: a * 2, (x,))
        function(x), function(x)
        packed = pickle.dumps(function)
        if not os.fork():
            signal.alarm(60)
            for use in lambda: function(x), lambda: cf.jit(abs)(x), lambda: cf.compile_all(abs, (x,)), lambda: pickle.loads(packed):
                with raises(RuntimeError, match="forked.*spawn"):
                    use()
            sys.modules["compilefarm._executors.pool"]._close_all()  # As at exit, where JAX itself would crash.
            os._exit(5)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 5
        went(cf.compile_all(jnp.cos, (x,)), "worker")
    """).run()


@pytest.mark.slow
def test_static_types_keep_the_wrapped_signature(tmp_path):
    (tmp_path / "typed.py").write_text("""\
import compilefarm as cf
@cf.jit
def plain(a: int, *, b: str = "") -> float: return 1.0
class Model:
    @cf.jit(static_argnums=0)
    def method(self, a: int) -> bytes: return b""
one: float = plain(1, b="")
two: bytes = Model().method(1)
cf.compile_all({"f": plain}, (1,))["f"].wait().reports[0].reason.upper()
plain("wrong")
Model().method(1, 2)
""")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--no-site-packages",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ]
    source = str(ROOT / "src")
    result = subprocess.run(
        [*command, "typed.py"], cwd=tmp_path, capture_output=True, text=True, env={"MYPYPATH": source}
    )
    assert [line.split(":")[1] for line in result.stdout.splitlines() if "error:" in line] == ["10", "11"], (
        result.stdout
    )


def test_it_goes_on_after_its_farm_has_closed(tmp_path):
    with cf.Farm(cache=tmp_path / "cache") as farm:
        function = farm.compile_all(lambda a: a - 4, [])
    assert function(x)[0] == -3
    went(function, "worker")
    with pytest.raises(RuntimeError, match="closed"):
        farm.compile_all(abs, (x,))
