"""Several processes share one small cache while they are killed and its files are damaged. No answer may be wrong."""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

HANG_SECONDS = 180
WRONG_ANSWER = 7


def client(seed):
    import numpy as np

    import compilefarm as cf

    rng, x = random.Random(seed), np.arange(1, 4, dtype=np.float32)
    print("started", flush=True)
    with cf.Farm(workers=1) as farm:
        for _ in range(3):
            gains, offset = rng.sample(range(12), 5), rng.randrange(2)
            os.environ["OFFSET"] = str(offset)
            functions = farm.compile_all([lambda a, k=k: a * k + int(os.environ["OFFSET"]) for k in gains], (x,))
            for gain, function in zip(gains, functions, strict=True):
                if not np.array_equal(function(x), x * gain + offset):
                    sys.exit(WRONG_ANSWER)
                print(function.reports[0].route, flush=True)


def damage(rng, cache):
    with contextlib.suppress(OSError, IndexError):
        path = rng.choice(sorted(path for path in cache.rglob("*") if path.is_file()))
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data) or 1)] ^= 1
        path.write_bytes(rng.choice([data, data[: len(data) // 2], b""]))
        return 1
    return 0


def one_round(rng, cache, count, tally):
    environment = os.environ | {"COMPILEFARM_CACHE": str(cache), "COMPILEFARM_CACHE_SIZE": "200kB"}
    commands = [[sys.executable, __file__, "--client", str(rng.getrandbits(32))] for _ in range(count)]
    clients = [psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    victim, deadline = rng.choice(clients), time.monotonic() + HANG_SECONDS
    # Waiting for output first makes the kill land while the cache is in use, however slow the machine is.
    for _ in range(rng.choice([1, 2, 7])):
        victim.stdout.readline()
    for _ in range(4):
        time.sleep(rng.uniform(0, 0.03))
        tally["damaged files"] += damage(rng, cache)
    with contextlib.suppress(psutil.Error):
        rng.choice([victim, *victim.children(recursive=True)]).kill()
        tally["kills"] += 1
    for process in clients:
        try:
            tally.update(
                process.communicate(timeout=max(deadline - time.monotonic(), 1))[0].replace("started", "").split()
            )
        except subprocess.TimeoutExpired:
            process.kill()
            tally["hangs"] += 1
        else:
            tally["wrong answers"] += process.returncode == WRONG_ANSWER
            tally["errors"] += process.returncode not in (0, WRONG_ANSWER, *[-9] * (process is victim))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--client", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client is not None:
        return client(options.client)
    rng, tally = random.Random(options.seed), Counter(dict.fromkeys(["wrong answers", "hangs", "errors"], 0))
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(options.rounds):
            one_round(rng, Path(cache), options.processes, tally)
    print(f"{options.rounds} rounds:", ", ".join(f"{count} {name}" for name, count in tally.items()))
    return bool(tally["wrong answers"] or tally["hangs"] or tally["errors"])


if __name__ == "__main__":
    sys.exit(main())
