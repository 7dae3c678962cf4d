"""The cost of one call of a function that is ready."""

import sys
import timeit
from functools import partial

from . import row


def main(options):
    """In this process, since start-up plays no part. Rounds alternate, and each contender's best is kept."""
    import jax
    import jax.numpy as jnp

    import compilefarm as cf

    tree = {f"leaf {number}": jnp.ones(4) for number in range(200)}
    cases = {
        "a small array and a Python scalar": (lambda a, k: a * k, (jnp.ones(4), 2.0), 2000),
        "a pytree of 200 leaves": (lambda tree: jax.tree.map(jnp.negative, tree), (tree,), 50),
    }
    row(["arguments", "jit", "compilefarm", "time over jit's"], heading=True)
    for name, (function, args, count) in cases.items():
        contenders = jax.jit(function), cf.jit(function, cache=False)
        if not jax.tree.all(jax.tree.map(jnp.array_equal, *(contender(*args) for contender in contenders))):
            sys.exit(f"compilefarm and jit disagree on {name}")
        rounds = [
            [timeit.timeit(partial(contender, *args), number=count) for contender in contenders] for _ in range(60)
        ]
        theirs, ours = (min(times) / count * 1e6 for times in zip(*rounds, strict=True))
        row([name, f"{theirs:.1f} µs", f"{ours:.1f} µs", f"{ours / theirs:.2f}"])
