"""A hit in a large cache, a large captured array, and an idle worker's memory."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import psutil

from . import row


def main(options):
    import numpy as np
    import xxhash

    import compilefarm as cf

    def best(call, repeats):
        return min(timeit.repeat(call, number=1, repeat=repeats))

    row(["measure", "figure"], heading=True)
    with tempfile.TemporaryDirectory() as root:
        hits = {count: partial(cf.compile_all, abs, (1.0,), cache=f"{root}/{count}") for count in (100, 100_000)}
        for count, hit in hits.items():
            hit()
            for number in range(count):
                key = xxhash.xxh3_128_hexdigest(str(number).encode())
                path = Path(root, str(count), "v1", ("programs", "functions")[number % 2], key[:2], key)
                path.parent.mkdir(0o700, exist_ok=True)
                path.touch(0o600)
        rounds = [[best(hit, 5) for hit in hits.values()] for _ in range(20)]
        for count, times in zip(hits, zip(*rounds, strict=True), strict=True):
            row([f"A hit in a cache of {count:,} entries", f"{min(times) * 1e3:.2f} ms"])
        weights = np.ones(250_000_000, np.float32)
        functions = [lambda a, k=k: a * weights[k] * k for k in range(8)]
        with cf.Farm(workers=1, cache=f"{root}/large") as farm:
            farm.compile_all(abs, (1.0,))
            worker = psutil.Process().children(recursive=True)[-1]
            row(["An idle worker's own memory (USS)", f"{worker.memory_full_info().uss / 1e6:.0f} MB"])
            farm.compile_all(functions, (1.0,))
            row(
                [
                    "Hits for 8 functions that share 1 GB",
                    f"{best(partial(farm.compile_all, functions, (1.0,)), 5):.3f} s",
                ]
            )
        row(["Hashing that 1 GB once", f"{best(partial(xxhash.xxh3_128, weights), 5):.3f} s"])
