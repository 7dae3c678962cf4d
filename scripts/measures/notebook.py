"""A tiny edit in an interactive process, once its workers have gone."""

import sys
import tempfile
import time
from statistics import median

import psutil

from . import row


def main(options):
    import jax
    import jax.numpy as jnp
    import numpy as np

    import compilefarm as cf

    def first_call(jit, gain):
        started = time.perf_counter()
        result = np.asarray(jit(lambda a: jnp.sin(a) * gain)(np.ones(8, np.float32)))
        return time.perf_counter() - started, result.tobytes()

    sys.ps1, rounds = ">>> ", []
    with tempfile.TemporaryDirectory() as cache:
        for gain in range(2, options.repeats + 3):
            while len(psutil.Process().children(recursive=True)) > 1:
                time.sleep(1)
            theirs, expected = first_call(jax.jit, gain)
            ours, result = first_call(lambda function: cf.jit(function, cache=cache), gain)
            if result != expected:
                sys.exit("compilefarm and jit disagree")
            at_once, _ = first_call(lambda function: cf.jit(function, cache=False, interpret="all"), gain)
            rounds.append((theirs, ours, at_once))
    del sys.ps1
    row(["edit", "jit", "`cf.jit`", '`interpret="all"`', "speed of `cf.jit`", 'of `interpret="all"`'], heading=True)
    for name, chosen in ("the first", rounds[:1]), ("a later one", rounds[1:]):
        theirs, *ours = map(median, zip(*chosen, strict=True))
        row([name, *(f"{each:.3f} s" for each in (theirs, *ours)), *(f"{theirs / each:.2f}" for each in ours)])
