"""A trial of every exact rule against XLA, for a JAX or a CPU that we have not tested."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import jaxprs
from .plan import Planner

_INDICES = np.array([1, -9, 3, 40], np.int32)


def _on_any(x: Any, y: Any, at: Any) -> list[Any]:
    square = x.reshape(4, 4)
    moved = [
        square.T[::-1, 1:3],
        jnp.tile(x, 2),
        jnp.stack(jnp.split(x, 2)),
        *jnp.unstack(square),
        jnp.where(x < y, x, y),
    ]
    moved += [
        lax.pad(x, y[0], [(1, -2, 1)]),
        lax.dynamic_slice(x, at[3:], [2]),
        lax.dynamic_update_slice(x, y[:2], at[:1]),
    ]
    moved += [x[at], x.at[at].get(mode="fill", fill_value=1), x.at[at].set(y[:4]), x.view(np.uint8), jnp.append(x, y)]
    chosen = [x == y, x != y, x <= y, x > y, x >= y, lax.max(x, y), lax.min(x, y), lax.clamp(y, x, y), jnp.argsort(x)]
    chosen += [x.max(), x.min(), x.argmax(), x.argmin(), lax.cummax(x), lax.cummin(x), *lax.top_k(x, 3), jnp.sign(x)]
    converted = [x.astype(dtype) for dtype in (np.float32, np.int32, np.uint8, bool)]
    return [*moved, *chosen, *converted, x + y, x - y, x * y, lax.square(x), -x, abs(x)]


def _on_floats(x: Any, y: Any, at: Any) -> list[Any]:
    whole = [lax.floor(x), lax.ceil(abs(x)), lax.round(abs(x)), jnp.rint(abs(x))]
    return [*whole, lax.sqrt(abs(x)), lax.is_finite(x), x.astype(jnp.bfloat16), jnp.arange(3, dtype=np.float32)]


def _on_integers(x: Any, y: Any, at: Any) -> list[Any]:
    shifts = [shift(x, y % 40) for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)]
    bits = [x & y, x ^ y, ~x, lax.clz(x), lax.population_count(x), lax.div(x, y | 1), lax.rem(x, y | 1), x**3, x @ y]
    reduced = [x.sum(), x.prod(), x.cumsum(), x.cumprod(), (x > y).all(), (x > y).any(), lax.reduce_xor(x, [0])]
    scattered = [getattr(x.at[at], how)(y[:4]) for how in ("add", "subtract", "multiply", "min", "max")]
    pooled = [lax.reduce_window(x, x.dtype.type(0), lax.add, [3], [2], "SAME")]
    return [*shifts, *bits, *reduced, *scattered, *pooled]


def _random(seed: Any) -> list[Any]:
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 5))
    return [jax.random.key_data(keys), *(jax.random.bits(keys[1], [3], dtype) for dtype in (np.uint8, np.uint32))]


def _everything(floats: Any, integers: Any, at: Any) -> list[Any]:
    results = [result for x, y in floats for trial in (_on_any, _on_floats) for result in trial(x, y, at)]
    results += [result for x, y in integers for trial in (_on_any, _on_integers) for result in trial(x, y, at)]
    return results + _random(at[1])


def check() -> None:
    """Raises if they differ. The floats are ordinary ones, since the exact rules accept no others."""
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu), jax.default_prng_impl("threefry2x32"), jax.numpy_dtype_promotion("standard"):
        if not _agrees():
            raise AssertionError("a rule did not give XLA's bits")


def _agrees() -> bool:
    generator = np.random.default_rng(0)
    reals = generator.normal(size=(2, 16)) * 10.0 ** generator.integers(-1, 2, (2, 16))
    floats = [tuple(reals.astype(dtype)) for dtype in (np.float32, jnp.bfloat16, np.float16)]
    integers = [tuple(generator.integers(-(2**31), 2**31, (2, 16)).astype(dtype)) for dtype in (np.int32, np.uint8)]
    traced = jax.jit(_everything).trace(floats, integers, _INDICES)
    with np.errstate(all="ignore"):
        ours = Planner(traced.jaxpr, is_exact=True).plan(*jax.tree.leaves((floats, integers, _INDICES)))
    theirs = map(jaxprs.to_numpy, traced.lower().compile()(floats, integers, _INDICES), traced.jaxpr.out_avals)
    return all(one.tobytes() == other.tobytes() for one, other in zip(ours, theirs, strict=True))
