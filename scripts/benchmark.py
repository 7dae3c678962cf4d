"""Times compilefarm against its peers. Every run is a fresh process, and its results must have jit's bits.

cold  Nothing cached. The whole process is timed, start-up and exit included.
warm  Everything cached. Timed from having the jobs to having every first result.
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
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

import psutil
from workloads import NAMES

HERE = Path(__file__).parent
COLD = ("serial_jit", "thread_pool", "threaded_compile", "compilefarm")
WARM = ("jax_cache", "compilefarm")
CORE_WORKLOADS = ("likelihoods", "jacobians", "samplers", "slices", "transformer")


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
        for contender in COLD:
            with tempfile.TemporaryDirectory() as folder:
                runs[contender].append(run(contender, workload, folder, watch_memory=repeat == 0))
            check(runs[contender][-1], runs["serial_jit"][0]["checksum"], contender, workload, {"worker", "retraced"})
    seconds = {contender: median(run["whole"] for run in runs[contender]) for contender in COLD}
    cells = [f"{seconds[c]:.1f} s, {max(run['memory'] for run in runs[c]) / 1e6:.0f} MB" for c in COLD]
    return cells, min(seconds["thread_pool"], seconds["threaded_compile"]) / seconds["compilefarm"]


def warm(workload, repeats):
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        # JAX's cache is empty on its first run, so that run is plain jit.
        expected = {contender: run(contender, workload, f"{root}/{contender}") for contender in WARM}["jax_cache"]
        for _ in range(repeats):
            for contender in WARM:
                runs[contender].append(run(contender, workload, f"{root}/{contender}"))
                check(runs[contender][-1], expected["checksum"], contender, workload, {"cached"})
    seconds = {contender: median(run["ready"] for run in runs[contender]) for contender in WARM}
    return [f"{seconds[contender]:.2f} s" for contender in WARM], seconds["jax_cache"] / seconds["compilefarm"]


MODES = {"cold": (cold, COLD, "speed over the faster thread pool"), "warm": (warm, WARM, "speed over JAX's cache")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved; the median is shown")
    options = parser.parse_args()
    measure, contenders, heading = MODES[options.mode]
    print("| workload |", " | ".join(name.replace("_", " ") for name in contenders), f"| {heading} |")
    print("|---" * (len(contenders) + 2) + "|")
    ratios = {}
    for workload in options.workloads:
        cells, ratios[workload] = measure(workload, options.repeats)
        print(f"| {workload} |", " | ".join(cells), f"| {ratios[workload]:.2f} |", flush=True)
    if set(CORE_WORKLOADS) <= set(ratios):
        print(f"\nGeometric mean of the first five: {geometric_mean(ratios[name] for name in CORE_WORKLOADS):.2f}")


if __name__ == "__main__":
    main()
