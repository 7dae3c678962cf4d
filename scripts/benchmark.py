"""Times compilefarm against its peers. Every run is a fresh process, and its results must have jit's bits.

cold  Nothing cached. The whole process is timed, start-up and exit included.
warm  Everything cached. Timed from having the jobs to having every first result.
call  The cost of one call of a function that is ready.
cli   The command line's start-up, and how a build's cost grows with its size.
scale A hit in a large cache, a large captured array, and an idle worker's memory.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import psutil
from workloads import NAMES

HERE = Path(__file__).parent
COLD = ("serial_jit", "thread_pool", "threaded_compile", "compilefarm", "early_farm")
WARM = ("jax_cache", "compilefarm", "bare_loading")
CORE_WORKLOADS = ("likelihoods", "jacobians", "samplers", "slices", "transformer")
CLI = ("-m", "compilefarm")
TINY = """
import numpy as np
signal = np.ones({count} + 10, np.float32)
jobs = {{f"slice_{{i}}": (lambda a, i=i: a[i : i + 10], (signal,)) for i in range({count})}}
"""


def memory_of(process):
    """The proportional set size of a process and its descendants, which counts shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                info = member.memory_full_info()
                total += getattr(info, "pss", info.uss)
    return total


def run(contender, workload, folder, watch_memory=False):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    if workload == "spectra":
        environment["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    command = [sys.executable, str(HERE / "contenders.py"), contender, workload, folder]
    peak, ended = 0, threading.Event()

    def watch():
        nonlocal peak
        while watch_memory and not ended.wait(0.5):
            peak = max(peak, memory_of(process))

    started = time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    threading.Thread(target=watch, daemon=True).start()
    output = process.communicate()[0]
    seconds = time.perf_counter() - started
    ended.set()
    if process.returncode:
        sys.exit(f"{contender} failed on {workload}")
    return json.loads(output.splitlines()[-1]) | {"whole": seconds, "memory": peak}


def check(result, expected, contender, workload, routes):
    if result["checksum"] != expected:
        sys.exit(f"{contender} and jit disagree on {workload}")
    if not set(result["routes"]) <= routes:
        sys.exit(f"{contender} took the routes {result['routes']} on {workload}")


def cold(workload, repeats):
    runs = defaultdict(list)
    for repeat in range(repeats):
        for contender in COLD[1:] if repeat else COLD:  # Serial jit is in no ratio, so once will do.
            with tempfile.TemporaryDirectory() as folder:
                runs[contender].append(run(contender, workload, folder, watch_memory=repeat == 0))
            check(runs[contender][-1], runs["serial_jit"][0]["checksum"], contender, workload, {"worker", "retraced"})
    seconds = {contender: median(run["whole"] for run in runs[contender]) for contender in COLD}
    cells = [f"{seconds[c]:.1f} s, {max(run['memory'] for run in runs[c]) / 1e6:.0f} MB" for c in COLD]
    peer = min(seconds["thread_pool"], seconds["threaded_compile"])
    return cells, [peer / seconds["compilefarm"], peer / seconds["early_farm"]]


def warm(workload, repeats):
    # JAX's own serializer takes no callbacks, and its executables take no static arguments.
    runs, contenders = defaultdict(list), WARM if workload in CORE_WORKLOADS else WARM[:2]
    with tempfile.TemporaryDirectory() as root:
        # JAX's cache is empty on its first run, so that run is plain jit.
        expected = {contender: run(contender, workload, f"{root}/{contender}") for contender in contenders}["jax_cache"]
        for _ in range(repeats):
            for contender in contenders:
                runs[contender].append(run(contender, workload, f"{root}/{contender}"))
                check(runs[contender][-1], expected["checksum"], contender, workload, {"cached"})
    seconds = {contender: median(run["ready"] for run in runs[contender]) for contender in contenders}
    cells = [f"{seconds[contender]:.2f} s" if contender in seconds else "" for contender in WARM]
    return cells, [seconds["jax_cache"] / seconds[contender] for contender in contenders[1:]]


def calls():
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


def commands():
    """Whole processes: the quick commands beside importing JAX, and builds of 500 and 5,000 tiny jobs."""

    def timed(folder, *arguments):
        environment, started, peak = os.environ | {"COMPILEFARM_CACHE": f"{folder}/cache"}, time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        ended = threading.Thread(target=process.communicate)
        ended.start()
        while ended.is_alive():
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            ended.join(0.1)
        if process.returncode:
            sys.exit(f"{arguments} failed")
        return time.perf_counter() - started, peak

    with tempfile.TemporaryDirectory() as folder:
        quick = {"import jax": ["-c", "import jax"], "--help": [*CLI, "--help"], "cache info": [*CLI, "cache", "info"]}
        rounds = [[timed(folder, *arguments)[0] for arguments in quick.values()] for _ in range(5)]
        medians = list(map(median, zip(*rounds, strict=True)))
        row(["command", "time", "over importing JAX"], heading=True)
        for name, seconds in zip(quick, medians, strict=True):
            row([f"`{name}`", f"{seconds:.3f} s", f"{seconds / medians[0]:.2f}"])
    print()
    row(["jobs", "cold, per job", "parent's peak", "warm, per job", "parent's peak"], heading=True)
    for count in 500, 5000:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tiny.py").write_text(TINY.format(count=count))
            runs = [timed(folder, *CLI, "build", "tiny.py") for _ in range(2)]
            row(
                [
                    str(count),
                    *(cell for s, peak in runs for cell in (f"{s / count * 1e3:.1f} ms", f"{peak / 1e6:.0f} MB")),
                ]
            )


def scale():
    """In this process: a hit in a small and a large cache, a large captured array, and an idle worker."""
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


def row(cells, heading=False):
    print("|", " | ".join(cells), "|" + ("\n" + "|---" * len(cells) + "|") * heading, flush=True)


OTHER_MODES = {"call": calls, "cli": commands, "scale": scale}
MODES = {
    "cold": (cold, [*COLD, "speed over the faster thread pool", "with an early farm"]),
    "warm": (warm, [*WARM, "speed over JAX's cache", "bare loading's"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=[*MODES, *OTHER_MODES])
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved; the median is shown")
    options = parser.parse_args()
    if options.mode in OTHER_MODES:
        return OTHER_MODES[options.mode]()
    measure, headings = MODES[options.mode]
    row(["workload", *(heading.replace("_", " ") for heading in headings)], heading=True)
    ratios = {}
    for workload in options.workloads:
        cells, ratios[workload] = measure(workload, options.repeats)
        row([workload, *cells, *(f"{ratio:.2f}" for ratio in ratios[workload])])
    if set(CORE_WORKLOADS) <= set(ratios):
        means = map(geometric_mean, zip(*(ratios[name] for name in CORE_WORKLOADS), strict=True))
        row(["geometric mean of the first five", *[""] * len(cells), *(f"{mean:.2f}" for mean in means)])


if __name__ == "__main__":
    main()
