"""The interpreter's rules against XLA: bit for bit where they claim to be exact, and to within rounding elsewhere."""

import contextlib
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from compilefarm._interpreter import plan, probe
from compilefarm._interpreter.table import RULES, Doubt, Exact, NoRule
from compilefarm._jax import jaxprs

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


@pytest.fixture(autouse=True)
def surroundings():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


def interpreter(function, *args, is_exact):
    jaxpr = jax.jit(function).trace(*args).jaxpr
    return plan.Planner(jaxpr, is_exact).plan


def by_xla(function, *args):
    return [jaxprs.to_numpy(leaf, jax.typeof(leaf)) for leaf in jax.tree.leaves(jax.jit(function)(*args))]


def edges(name):
    dtype = jnp.dtype(name)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 7, -1, -7, limits.bits - 1, limits.bits, limits.bits + 1, limits.max, limits.max // 3]
        return np.array([limits.min, *(value for value in values if value >= limits.min)], dtype)
    limits = jnp.finfo(dtype)
    tiny, huge = float(limits.tiny), float(limits.max)
    sizes = [0, tiny / 4, tiny, tiny * 3, tiny**0.5, 0.1, 0.5, 1, 2.5, 255.9, 2.0**31, 3e9, huge, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)]).astype(dtype)


NAMES = "add sub mul div rem max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor shift_left"
PAIRWISE = {name: getattr(lax, name) for name in f"{NAMES} shift_right_logical shift_right_arithmetic".split()}
NAMES = "neg abs sign floor ceil round is_finite sqrt square bitwise_not clz population_count"
PAIRWISE |= {name: lambda x, y, name=name: getattr(lax, name)(x) for name in NAMES.split()}
PAIRWISE |= {name: lambda x, y, name=name: lax.convert_element_type(x, name) for name in [*FLOATS, *INTEGERS, "bool"]}
PAIRWISE |= {
    f"{name} with {constant}": lambda x, y, name=name, constant=constant: getattr(lax, name)(x, x.dtype.type(constant))
    for name, constant in itertools.product(["add", "sub", "mul", "div", "rem", "max"], [0, 1, 3])
}
PAIRWISE |= {
    "zero minus": lambda x, y: x.dtype.type(0) - x,
    "minus itself": lambda x, y: x - x,
    "masked": lambda x, y: x * (y > 0),
    "rint": lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "clamp": lambda x, y: lax.clamp(y, x, x.dtype.type(2)),
    "cube": lambda x, y: x**3,
    "select": lambda x, y: lax.select(x < y, x, y),
    "select among three": lambda x, y: lax.select_n(lax.rem(abs(x), x.dtype.type(3)), x, y, -y),
}


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_elementwise_rules_give_xlas_bits_or_say_that_they_may_not(dtype):
    x, y = map(np.ravel, np.meshgrid(edges(dtype), edges(dtype)))
    plans = {}
    for name, function in PAIRWISE.items():
        with contextlib.suppress(TypeError, NoRule):  # The operation does not take this type, or is not exact on it.
            plans[name] = interpreter(function, x[0], y[0], is_exact=True)
    expected = by_xla(lambda x, y: [PAIRWISE[name](x, y) for name in plans], x, y)
    assert len(plans) > 20
    for (name, interpret), results in zip(plans.items(), expected, strict=True):
        answered = 0
        for one, other, result in zip(x, y, results, strict=True):
            with contextlib.suppress(Doubt):
                assert interpret(one, other)[0].tobytes() == result.tobytes(), (name, one, other, result)
                answered += 1
        assert answered or name in ("div with 0", "rem with 0"), name


def awkward(dtype, generator, shape):
    values = edges(dtype)
    if generator.random() < 0.7 and values.dtype.kind not in "iub":
        values = values[[0, 5, 6, 7, 8, 9, 13, 20, 21, 22, 23]]
    return values[generator.integers(len(values), size=shape)]


MODES = ["clip", "fill", "promise_in_bounds"]
ON_ARRAYS = {
    "moves": lambda x, i: [x.T[::-1, 1:], x.reshape(2, -1), jnp.tile(x, (2, 1)), jnp.stack([x, x], 1), x[:, None, ::2]],
    "pieces": lambda x, i: [*jnp.split(x, [1, 1]), *jnp.unstack(x, axis=1), jnp.concatenate([x[:0], x]), jnp.empty(2)],
    "pads": lambda x, i: [
        lax.pad(x, x[0, 0], [(1, -2, 1), (-1, 3, 0)]),
        lax.pad(x[:0], x[0, 0], [(1, 1, 2), (0, 0, 0)]),
    ],
    "dynamic": lambda x, i: [lax.dynamic_slice(x, i[:2], (2, 2)), lax.dynamic_update_slice(x, x[1:, 2:], i[1:3])],
    "gathers": lambda x, i: [x.at[at].get(mode=m, fill_value=1) for m in MODES for at in (i, (i, i), (..., i), i[:0])],
    "batched": lambda x, i: [jax.vmap(lambda row, n: row[n])(x, i), jax.vmap(lambda row, n: row.at[n].set(1))(x, i)],
    "sets": lambda x, i: [x.at[i[0]].set(x[0], mode=mode) for mode in ("clip", "drop")] + [x.at[:, 1::2].set(x[:, :1])],
    "sets twice": lambda x, i: x.at[i].set(x),
    "updates": lambda x, i: [getattr(x.at[i], how)(x) for how in ("add", "multiply", "min", "max")],
    "extremes": lambda x, i: [x.max(), x.min(0), x.argmax(1), x.argmin(), lax.cummax(x, 1, True), lax.cummin(x)],
    "totals": lambda x, i: [x.sum(), x.prod(0), x.cumsum(1), x.cumprod(), x[:0].sum(0), x.all(), x.any(1), x @ x.T],
    "empty extremes": lambda x, i: [lax.reduce_max(x[:0], [0]), lax.reduce_min(x[:0], [0])],
    "sorts": lambda x, i: [jnp.sort(x, 0), jnp.argsort(x), *lax.sort((x, x[::-1], x.T.reshape(4, 3)), num_keys=2)],
    "top": lambda x, i: lax.top_k(x, 2),
    "pools": lambda x, i: lax.reduce_window(
        x, x.dtype.type(0), lax.add, (2, 2), (1, 2), ((1, 0), (1, 1)), (2, 1), (1, 2)
    ),
    "bits": lambda x, i: [x.view(np.uint8), x.view(np.uint8).view(x.dtype)],
    "control": lambda x, i: [
        lax.switch(i[0], [lambda: x, lambda: x[::-1]]),
        lax.scan(lambda most, row: (lax.max(most, row), most), x[0], x, reverse=True),
        jax.vmap(lambda n: lax.while_loop(lambda m: m < 5, lambda m: m + 2, n % 7))(i),
        jax.checkpoint(jax.nn.relu)(x),
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8"])
def test_rules_on_arrays_give_xlas_bits_or_say_that_they_may_not(dtype):
    generator, plans = np.random.default_rng(0), {}
    samples = [(awkward(dtype, generator, (4, 3)), generator.integers(-6, 7, 4, np.int32)) for _ in range(30)]
    samples.append((samples[0][0], np.array([2**31 - 1, -(2**31), 1, 2], np.int32)))
    for name, function in ON_ARRAYS.items():
        with contextlib.suppress(NoRule):
            plans[name] = interpreter(function, *samples[0], is_exact=True)
    assert ON_ARRAYS.keys() - plans.keys() == ({"updates", "totals", "pools"} if "float" in dtype else set())
    compiled, answered = jax.jit(lambda x, i: {name: ON_ARRAYS[name](x, i) for name in plans}), set()
    for sample in samples:
        for name, expected in compiled(*sample).items():
            with contextlib.suppress(Doubt):
                for ours, theirs in zip(plans[name](*sample), jax.tree.leaves(expected), strict=True):
                    assert ours.tobytes() == np.asarray(theirs).tobytes(), (name, sample, ours, theirs)
                answered.add(name)
    assert answered == plans.keys()


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_xlas(is_partitionable):
    def draw(seeds):
        keys = jax.vmap(lambda seed: jax.random.split(jax.random.fold_in(jax.random.key(seed), seed), (1, 3)))(seeds)
        bits = [jax.random.bits(keys[1, 0, 2], shape, f"uint{n}") for n in (8, 16, 32, 64) for shape in [(3, 1), ()]]
        old = jax.random.split(jax.random.PRNGKey(seeds[0].astype(np.int32)))
        return keys, bits, old, jax.vmap(jax.random.bits)(keys[:, 0, 0]), jax.random.randint(old[0], (5,), -3, 9)

    seeds = np.array([-5, 2**40 + 3])
    with jax.threefry_partitionable(is_partitionable):
        ours, theirs = interpreter(draw, seeds, is_exact=True)(seeds), by_xla(draw, seeds)
    assert [each.tobytes() for each in ours] == [each.tobytes() for each in theirs]


STEPS = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda x, y: jnp.where(x < y, x, y), lambda x, y: x[::-1]),
    *(lambda x, y: x + 0.1, lambda x, y: x * 0.3, lambda x, y: -x, lambda x, y: jnp.sqrt(abs(x)), lambda x, y: x / y),
    *(lambda x, y: x.astype(jnp.bfloat16), lambda x, y: x.astype(np.float32), lambda x, y: x.astype(np.float64)),
    *(lambda x, y: jax.jit(lambda x: x * x)(x), lambda x, y: x.astype(np.int32), lambda x, y: x * (x > y)),
]


def test_a_generated_program_that_counts_as_exact_is():
    choices, values = random.Random(0), np.random.default_rng(0).uniform(1, 300, (3, 256)).astype(np.float32)
    accepted = refused = 0
    while accepted < 60:
        steps = [(choices.choice(STEPS), choices.randrange(3 + n)) for n in range(choices.randint(2, 4))]

        def program(*known, steps=steps):
            for step, other in steps:
                known = *known, step(known[-1], known[other])
            return known[-1]

        try:
            (ours,) = interpreter(program, *values, is_exact=True)(*values)
        except NoRule:
            refused += 1
        else:
            accepted += 1
            assert ours.tobytes() == by_xla(program, *values)[0].tobytes(), jax.make_jaxpr(program)(*values)
    assert refused > 10


def test_the_probe_passes_and_tries_every_exact_rule_that_computes(monkeypatch):
    tried, step = set(), plan.Planner._step
    monkeypatch.setattr(plan.Planner, "_step", lambda self, each: tried.add(each.primitive.name) or step(self, each))
    probe.check()
    computing = {name for name, rule in RULES.items() if rule.exact in (Exact.INTEGERS, Exact.CHOOSES, Exact.ROUNDS)}
    untried = {
        "add_any",
        "iota_2x32_shape",
        "threefry2x32",
        "random_wrap",
        "platform_index",
        "reduce_window_max",
        "reduce_window_min",
    }
    assert computing - tried <= untried
    monkeypatch.setitem(RULES, "floor", RULES["floor"]._replace(function=lambda x: np.floor(x) + 1))
    with pytest.raises(AssertionError, match="XLA's bits"):
        probe.check()


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (2, 1), "SAME").sum()


def convolved(x, **options):
    images, kernel = x.reshape(2, 3, 3, 2), x.reshape(-1)[: 2 * 2 * 4 * 2 // options.get("feature_group_count", 1)]
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images, kernel.reshape(2, 2, -1, 4), (1, 2), ((1, 2), (0, 1)), (2, 1), (1, 2), numbers, **options
    )


def symmetric(x):
    return x @ x.T + jnp.eye(6, dtype=x.dtype)


UNARY = "exp exp2 expm1 log log1p cbrt sin cos tan sinh cosh tanh asin acos atan asinh atanh rsqrt logistic erf erfc"
ROUNDED = {
    "elementwise": lambda x: [
        getattr(lax, name)(x) for name in f"{UNARY} erf_inv lgamma digamma bessel_i0e bessel_i1e".split()
    ],
    "binary": lambda x: [
        f(x + 1, x.T + 1)
        for f in (lax.pow, lax.atan2, lax.rem, lax.div, lax.igamma, lax.igammac, lax.zeta, lax.nextafter)
    ],
    "others": lambda x: [
        x**-3,
        jnp.polyval(x[0], x),
        lax.reduce_precision(x * 40, 4, 3),
        jax.grad(lambda x: jnp.tanh(x).sum())(x),
    ],
    "complex": lambda x: [
        jnp.exp(z := lax.complex(x, x.T)),
        z.conj() * z,
        abs(z),
        z.imag,
        jnp.fft.ifft2(z),
        jnp.fft.irfft(jnp.fft.rfft(x)),
    ],
    "reductions": lambda x: [
        x.sum(0),
        x.prod(),
        x.cumsum(1),
        lax.cumlogsumexp(x, reverse=True),
        lax.reduce((x, x), (x.dtype.type(0), x.dtype.type(1)), lambda p, q: (p[0] + q[0], p[1] * q[1]), (1,)),
    ],
    "products": lambda x: [jnp.einsum("abc,cbd->bda", x.reshape(2, 3, 6), x.reshape(6, 3, 2)), x[0] @ x[1]],
    "convolutions": lambda x: [
        convolved(x),
        convolved(x, batch_group_count=2),
        jax.grad(lambda x: convolved(x, feature_group_count=2).sum())(x),
    ],
    "windows": lambda x: [
        jax.grad(pooled)(x),
        jax.jvp(pooled, [x], [x.T]),
        lax.reduce_window(x, x.dtype.type(1), lax.mul, (2, 2), (1, 1), "SAME"),
    ],
    "scatters": lambda x: [x.at[np.array([1, 1, 9])].add(x[:3]), x.at[2].subtract(1)],
    "solves": lambda x: [
        jnp.linalg.cholesky(symmetric(x)),
        jnp.linalg.cholesky(-symmetric(x)),
        jax.grad(lambda x: jnp.linalg.solve(symmetric(x), x).sum())(x),
        lax.linalg.lu(jnp.stack([x, x.T])[:, 1:]),
    ],
    "decompositions": lambda x: [
        jnp.linalg.qr(x[1:].T),
        jnp.linalg.svd(x[1:]),
        jnp.linalg.eigh(symmetric(x)),
        jnp.linalg.eigvals(x),
    ],
    "random": lambda x: jax.random.normal(jax.random.key(1), (500,), x.dtype),
    "an equation with no rule": lambda x: lax.linalg.hessenberg(sum(jnp.roll(x, n) for n in range(30)))[0],
}
SINGLE_OR_MORE = {"complex", "solves", "decompositions", "an equation with no rule", "random", "binary"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ROUNDED for dtype in ("float32", "float64" if name in SINGLE_OR_MORE else "bfloat16")],
)
def test_the_other_rules_are_close(name, dtype):
    x = np.random.default_rng(0).uniform(0.1, 0.9, (6, 6)).astype(jnp.dtype(dtype))
    tolerance = {"float64": 1e-9, "float32": 2e-4, "bfloat16": 5e-2}[dtype]
    results = zip(interpreter(ROUNDED[name], x, is_exact=False)(x), by_xla(ROUNDED[name], x), strict=True)
    for number, (ours, theirs) in enumerate(results):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(
            ours.astype(complex), theirs.astype(complex), tolerance, tolerance, err_msg=str(number)
        )


def test_a_parameter_or_a_type_that_surprises_a_rule_leaves_it_out(monkeypatch):
    x = np.ones(3, np.int32)
    monkeypatch.setitem(RULES, "rev", RULES["rev"]._replace(takes=frozenset()))
    with pytest.raises(NoRule, match="no rule for its parameters"):
        interpreter(jnp.flip, x, is_exact=True)
    monkeypatch.setitem(RULES, "neg", RULES["neg"]._replace(function=np.sin))
    with pytest.raises(NoRule, match="did not give"):
        interpreter(lax.neg, x, is_exact=True)(x)
