"""Several processes share one small cache while they are killed or suspended and its files are damaged.

In each round every client requests five functions at once. Meanwhile files are damaged, and one client, fork server
or worker gets a SIGKILL. A client that died is replaced. In every fourth round the signal is SIGSTOP instead, and the
others must finish before it is let go on. No answer may be wrong.

The clients also behave as programs do. Each has a library that empties a log as it is imported, and the log must keep
the lines that the client adds. Each makes one plain jit call under `auto`, with `open` mocked or an alarm set that
raises, and must see neither a call to the mock nor the alarm lost.
"""

import argparse
import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

HANG_SECONDS = 180
FAULTS = ("wrong answers", "hangs", "errors", "lost files", "lost signals", "moved mocks")
LIBRARY = """import os
open(os.environ["LOG"], "w").close()
def scale(a, k): return a * k
"""


def client():
    import compilefarm as cf

    with cf.Farm(workers=1) as farm:
        import numpy as np
        import soak_library

        x = np.arange(1, 4, dtype=np.float32)
        farm.compile_all(abs, (x,))
        cf.enable(retrace="auto")
        signal.signal(signal.SIGALRM, ring)
        print("ready", flush=True)
        for rounds, seed in enumerate(sys.stdin, 1):
            rng = random.Random(seed)
            gains, offset = rng.sample(range(12), 5), rng.randrange(2)
            os.environ["OFFSET"] = str(offset)
            functions = farm.compile_all(
                [lambda a, k=k: soak_library.scale(a, k) + int(os.environ["OFFSET"]) for k in gains], (x,)
            )
            right = [np.array_equal(function(x), x * k + offset) for k, function in zip(gains, functions, strict=True)]
            words = [f.reports[0].route if ok else "wrong_answers" for f, ok in zip(functions, right, strict=True)]
            with open(os.environ["LOG"], "a+") as log:
                log.write("\n"), log.seek(0)
                words += ["lost_files"] * (len(log.read()) != rounds)
            print(*words, *disturbed_call(rng, x), flush=True)


excused = []  # Python drops what is raised in a finalizer, and JAX has some broad catches of its own.


def ring(_, frame):
    packages = (each.f_globals.get("__package__") or "" for each, _ in traceback.walk_stack(frame))
    innermost = next((name for name in packages if name.startswith(("jax", "compilefarm"))), "")
    if innermost.startswith("jax") and signal.getsignal(signal.SIGALRM) is ring:  # Our code wraps the handler.
        excused.append(frame)
    raise TimeoutError


def disturbed_call(rng, x):
    """The words for what became of one plain jit call."""
    import jax

    k = rng.randrange(12)
    function = jax.jit(lambda a: a - k)
    if rng.randrange(2):
        with mock.patch("builtins.open") as fake:
            return ["mocks"] + ["wrong_answers"] * (float(function(x)[0]) != 1 - k) + ["moved_mocks"] * fake.called
    excused.clear()
    with mock.patch("sys.unraisablehook", excused.append), contextlib.suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.01))
        function(x), time.sleep(0.5)
        return [] if excused else ["lost_signals"]
    return ["signals"]


def start_client(cache):
    environment = os.environ | {"COMPILEFARM_CACHE": str(cache), "COMPILEFARM_CACHE_SIZE": "120kB"}
    site = cache.with_name("site-packages")
    environment |= {"LOG": str(site.with_name(f"{time.time_ns()}.log")), "PYTHONPATH": str(site)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return psutil.Popen([sys.executable, __file__, "--client"], env=environment, **pipes)


def answer(process, tally):
    """The words of a client's next line. There are none if it died or hung."""
    if not select.select([process.stdout], [], [], HANG_SECONDS)[0]:
        tally["hangs"] += 1
        process.kill()
    return process.stdout.readline().decode().split()


def damage(rng, cache, tally):
    with contextlib.suppress(OSError, IndexError):
        path = rng.choice(sorted(path for path in cache.rglob("*") if path.is_file()))
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data) or 1)] ^= 1
        path.write_bytes(rng.choice([data, data[: len(data) // 2], b""]))
        tally["damaged files"] += 1


def one_round(rng, cache, clients, tally, suspends):
    """Returns the clients that are still alive."""
    for process in clients:
        process.stdin.write(b"%d\n" % rng.getrandbits(32))
    for _ in range(3):
        time.sleep(rng.uniform(0, 0.03))
        damage(rng, cache, tally)
    family = rng.choice(clients)
    victim = rng.choice([family, *family.children(recursive=True)])
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.suspend() if suspends else victim.kill()
        tally["suspensions" if suspends else "kills"] += 1
    alive = []
    for process in sorted(clients, key=lambda process: process is victim):
        if suspends and process is victim:
            victim.resume()
        words = answer(process, tally)
        tally.update(word.replace("_", " ") for word in words)
        if words and (suspends or process is not victim):
            alive.append(process)
        else:
            process.communicate()
            tally["errors"] += process.returncode != -signal.SIGKILL
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.resume()
    return alive


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--client", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client:
        return client()
    rng, tally, clients = random.Random(options.seed), Counter(dict.fromkeys(FAULTS, 0)), []
    with tempfile.TemporaryDirectory() as folder:
        cache, library = Path(folder, "cache"), Path(folder, "site-packages", "soak_library.py")
        library.parent.mkdir()
        library.write_text(LIBRARY)
        for number in range(options.rounds):
            new = [start_client(cache) for _ in range(options.processes - len(clients))]
            tally["errors"] += sum(answer(process, tally) != ["ready"] for process in new)
            clients = one_round(rng, cache, clients + new, tally, suspends=number % 4 == 3)
        for process in clients:
            process.communicate()
    print(f"{options.rounds} rounds:", ", ".join(f"{count} {name}" for name, count in tally.items()))
    return any(tally[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
