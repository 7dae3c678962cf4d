"""Random bits and keys, by Threefry-2x32 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

import functools
import math
from typing import Any

import numpy as np

from ..._jax.jaxprs import as_keys, as_words, has_partitionable_threefry
from ..table import Exact, NoRule, rule

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA

integers = functools.partial(rule, exact=Exact.INTEGERS)


@integers("threefry2x32")
def _threefry(key0: Any, key1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    schedule = key0, key1, key0 ^ key1 ^ _PARITY
    x, y = x + key0, y + key1
    for step in range(1, 6):
        for distance in _ROTATIONS[1 - step % 2]:
            x = x + y
            y = (y << distance | y >> 32 - distance) ^ x
        x, y = x + schedule[step % 3], y + schedule[(step + 1) % 3] + step
    return x, y


def _counted(keys: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Each key's hashes of a row of counters, along a new last axis."""
    words = as_words(keys)
    return _threefry(words[..., :1], words[..., 1:], x, y)


def _pairs(keys: Any, count: int) -> tuple[Any, Any]:
    """As JAX draws when `jax_threefry_partitionable` is on."""
    return _counted(keys, np.uint32(0), np.arange(count, dtype=np.uint32))


def _stream(keys: Any, count: int) -> Any:
    """As JAX draws when it is off."""
    counters = np.arange(count + count % 2, dtype=np.uint32)
    counters[count:] = 0
    return np.concatenate(_counted(keys, *np.split(counters, 2)), -1)[..., :count]


@integers("iota_2x32_shape")
def _counters(*, shape: Any) -> tuple[Any, Any]:
    """The high and the low words of each item's flat index."""
    return np.zeros(shape, np.uint32), np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


integers("random_wrap", ignores="impl")(as_keys)
integers("random_unwrap")(as_words)


@integers("random_seed", ignores="impl")
def _seed(seed: Any) -> Any:
    high = seed >> 32 if seed.dtype.itemsize == 8 else np.zeros_like(seed)
    return as_keys(np.stack([high, seed], -1).astype(np.uint32))


@integers("random_fold_in")
def _fold_in(keys: Any, data: Any) -> Any:
    return as_keys(np.concatenate(_counted(keys, np.uint32(0), np.asarray(data, np.uint32)[..., None]), -1))


@integers("random_split")
def _split(keys: Any, *, shape: Any, equation: Any, out: Any) -> Any:
    count = math.prod(shape)
    words = np.stack(_pairs(keys, count), -1) if has_partitionable_threefry(equation) else _stream(keys, 2 * count)
    return as_keys(words.reshape(*out.shape, 2))


@integers("random_bits")
def _bits(keys: Any, *, bit_width: int, shape: Any, equation: Any, out: Any, num_streams: int = 1) -> Any:
    if num_streams != 1:
        raise NoRule("it draws several streams")
    count, is_partitionable = math.prod(shape), has_partitionable_threefry(equation)
    if bit_width == 64:
        high, low = _pairs(keys, count) if is_partitionable else np.split(_stream(keys, 2 * count), 2, -1)
        bits = high.astype(np.uint64) << 32 | low
    elif is_partitionable:
        bits = np.bitwise_xor(*_pairs(keys, count)).astype(out.dtype)
    else:
        bits = np.ascontiguousarray(_stream(keys, -(-count * bit_width // 32))).view(out.dtype)[..., :count]
    return [bits.reshape(out.shape)] if equation.primitive.multiple_results else bits.reshape(out.shape)
