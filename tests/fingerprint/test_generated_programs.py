"""Small random programs, each changed in one place, against jit."""

import random
import types

import jax
import pytest
from checks import identical, went, x

from compilefarm._fingerprint.graph import Graph
from compilefarm._fingerprint.walk import fingerprint

# Each defines `f{n}(a)` in terms of an earlier function `{g}` and a number `{k}`.
LINKS = [
    "def f{n}(a): return {g}(a) + {k}",
    "K{n} = {k}\ndef f{n}(a): return {g}(a * K{n})",
    "def f{n}(a, k={k}): return {g}(a) - k",
    "f{n} = (lambda k, g: lambda a: g(a) * k)({k}, {g})",
    "f{n} = functools.partial(lambda k, a: {g}(a + k), {k})",
    "D{n} = dict(k=[{k}], g={g})\ndef f{n}(a): return D{n}['g'](a) + D{n}['k'][0]",
    "W{n} = np.full(300, {k})\ndef f{n}(a): return {g}(a) + (a[0] * W{n})[299]",
    "class C{n}:\n k = {k}\n def __call__(self, a): return {g}(a) * self.k\nf{n} = C{n}()",
    "@dataclasses.dataclass\nclass C{n}:\n k: float\n def go(self, a): return {g}(a) - self.k\nf{n} = C{n}({k}).go",
    "class E{n}(enum.Enum): K = {k}\ndef f{n}(a): return {g}(a) + E{n}.K.value",
    "@jax.jit\ndef f{n}(a): return {g}(a) * {k}",
    "def f{n}(a): return jax.lax.fori_loop(0, 2, lambda i, b: ({g}(b) + {k}).astype(b.dtype), a)",
    "r{n} = jax.custom_jvp(lambda a: a)\nr{n}.defjvps(lambda t, *_: t * {k})\n"
    "def f{n}(a): return {g}(a) + jax.jvp(r{n}, [a], [a])[1]",
    "@functools.cache\ndef c{n}(): return {k}\ndef f{n}(a): return {g}(a) + c{n}()",
]
NUMBERS = ["0", "1", "1.0", "True", "2", "2.5", "-0.0", "0.0", "np.float16(1)"]


def load(links):
    lines = ["import dataclasses, enum, functools, jax, numpy as np", "def f0(a): return a"]
    lines += [link.format(n=n, g=f"f{callee}", k=k) for n, (link, callee, k) in enumerate(links, 1)]
    module = types.ModuleType("builtins")
    exec("\n".join(lines), vars(module))
    return getattr(module, f"f{len(links)}")


def generate(seed):
    """A program, the same with one number changed, and whether the last function reaches that number."""
    rng = random.Random(seed)
    links = [(rng.choice(LINKS), rng.randint(max(n - 1, 0), n), rng.choice(NUMBERS)) for n in range(rng.randint(2, 6))]
    reached, at = {len(links)}, rng.randrange(len(links))
    for n in range(len(links), 0, -1):
        reached |= {links[n - 1][1]} if n in reached else set()
    changed = list(links)
    changed[at] = (*links[at][:2], rng.choice([k for k in NUMBERS if k != links[at][2]]))
    return links, changed, at + 1 in reached


@pytest.mark.parametrize("seed", range(20))
def test_the_farm_agrees_with_jit_before_and_after_a_change(farm, seed):
    links, changed, is_reached = generate(seed)
    fresh = "worker", "retraced"
    for program, expected in (links, fresh), (changed, fresh if is_reached else ["cached"]), (links, ["cached"]):
        function = farm.compile_all(load(program), (x,))
        went(function, *expected)
        identical(function(x), jax.jit(load(program))(x))


def test_a_fingerprint_changes_if_and_only_if_the_change_is_reached():
    for seed in range(300):
        links, changed, is_reached = generate(seed)
        first, same, other = (fingerprint(Graph(), {"f": load(program)}).digest for program in (links, links, changed))
        assert (same == first, other != first) == (True, is_reached), seed
