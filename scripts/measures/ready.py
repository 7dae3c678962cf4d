"""The main job: getting a workload's functions ready. Every run is a fresh process of `contenders.py`."""

import contextlib
import json
import math
import os
import resource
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

from . import row

CONTENDERS = Path(__file__).parents[1] / "contenders.py"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
IN_THE_MEAN = NAMES[:6]
MEAN = "geometric mean of the first six"


def memory_of(process):
    """The proportional set size of a process and its descendants, which counts shared pages once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                info = member.memory_full_info()
                total += getattr(info, "pss", info.uss)
    return total


def run(contender, workload, folder, watch_memory=False, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    if workload == "spectra":
        environment["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    command = [sys.executable, str(CONTENDERS), contender, workload, folder]
    peak, ended = 0, threading.Event()

    def watch():
        nonlocal peak
        while watch_memory and not ended.wait(1):
            peak = max(peak, memory_of(process))

    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment | variables)
    threading.Thread(target=watch, daemon=True).start()
    output = process.communicate()[0]
    seconds, used = time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    ended.set()
    if process.returncode:
        sys.exit(f"{contender} failed on {workload}")
    return json.loads(output.splitlines()[-1]) | {"whole": seconds, "cpu": used, "memory": peak}


def agree(one, other):
    """Bit for bit. On a GPU two runs of jit itself may pick different kernels, so there the norms must be close."""
    if one["backend"] == "gpu":
        return all(
            math.isclose(*pair, rel_tol=0.01, abs_tol=1e-4) for pair in zip(one["norms"], other["norms"], strict=True)
        )
    return one["checksum"] == other["checksum"]


def interleave(contenders, workload, repeats, routes, one_run):
    """Each contender's runs. In each round they must all have the first one's results."""
    runs = defaultdict(list)
    for repeat in range(repeats):
        for contender in contenders:
            runs[contender].append(result := one_run(contender, repeat))
            if not agree(result, runs[contenders[0]][-1]):
                sys.exit(f"{contender} and {contenders[0]} disagree on {workload}")
            if result["routes"] and not routes(set(result["routes"])):
                sys.exit(f"{contender} took the routes {result['routes']} on {workload}")
    return runs


def medians(runs, figure):
    return {contender: median(result[figure] for result in results) for contender, results in runs.items()}


def table(headings, measure, workloads):
    """`measure` gives a workload's cells and ratios."""
    row(["workload", *headings], heading=True)
    ratios = {}
    for workload in workloads:
        cells, ratios[workload] = measure(workload)
        row([workload, *cells, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios[workload])])
    if set(IN_THE_MEAN) <= set(ratios):
        columns = zip(*(ratios[name] for name in IN_THE_MEAN), strict=True)
        ratios[MEAN] = [geometric_mean(filter(None, column)) for column in columns]
        row([MEAN, *[""] * len(cells), *(f"{mean:.2f}" for mean in ratios[MEAN])])


def cold(options):
    """Nothing cached. The whole process is timed, start-up and exit included."""
    contenders = "serial_jit", "thread_pool", "threaded_compile", "compilefarm", "early_farm"

    def measure(workload):
        def one_run(contender, repeat):
            with tempfile.TemporaryDirectory() as folder:
                return run(contender, workload, folder, watch_memory=repeat == 0)

        runs = interleave(contenders, workload, options.repeats, {"worker", "retraced"}.issuperset, one_run)
        seconds, limit = medians(runs, "whole"), medians(runs, "cpu")["serial_jit"] / CORES
        cells = [f"{seconds[name]:.1f} s, {runs[name][0]['memory'] / 1e6:.0f} MB" for name in contenders]
        peer, ours = min(seconds["thread_pool"], seconds["threaded_compile"]), seconds["compilefarm"]
        return cells, [peer / ours, peer / seconds["early_farm"], limit / ours]

    headings = [name.replace("_", " ") for name in contenders]
    headings += ["speed over the faster thread pool", "with an early farm", "share of the limit"]
    table(headings, measure, options.workloads or NAMES)


def warm(options):
    """Everything cached. Timed from having the jobs to having every first result."""

    def measure(workload):
        # JAX's own serializer takes no callbacks, and its executables take no static arguments.
        contenders = ["jax_cache", "compilefarm", *["bare_loading"] * (workload not in ("odes", "spectra"))]
        with tempfile.TemporaryDirectory() as root:

            def one_run(contender, repeat):
                return run(contender, workload, f"{root}/{contender}")

            # JAX's cache is empty on its first run, so that run is plain jit.
            filling = interleave(contenders, workload, 1, bool, one_run)
            runs = interleave(contenders, workload, options.repeats, {"cached"}.__eq__, one_run)
        if not agree(runs["compilefarm"][0], filling["jax_cache"][0]):
            sys.exit(f"compilefarm and jit disagree on {workload}")
        theirs, ours, bare = [*medians(runs, "ready").values(), None][:3]
        cells = [f"{seconds:.2f} s" if seconds else "" for seconds in (theirs, ours, bare)]
        return cells, [theirs / ours, bare and theirs / bare, bare and ours / bare]

    headings = ["JAX's cache", "compilefarm", "bare loading", "speed over JAX's cache", "bare loading's"]
    table([*headings, "time over bare loading"], measure, options.workloads or NAMES)


def routes(options):
    """As warm, for jobs that are traced on every run: by choice, or because workers refuse them."""
    contenders = "jax_cache", "retraced", "local"

    def measure(workload):
        with tempfile.TemporaryDirectory() as root:

            def one_run(contender, repeat):
                return run(contender, workload, f"{root}/{contender}")

            interleave(contenders, workload, 1, {"local", "retraced"}.issuperset, one_run)
            runs = interleave(contenders, workload, options.repeats, {"retraced"}.__eq__, one_run)
        theirs, *ours = seconds = list(medians(runs, "ready").values())
        return [f"{each:.2f} s" for each in seconds], [each / theirs for each in ours]

    headings = ["JAX's cache", '`retrace="always"`', "refused by workers", "time over JAX's cache", "when refused"]
    table(headings, measure, options.workloads or IN_THE_MEAN)


def edit(options):
    """As warm, but one of the 16 likelihoods is new in each round."""
    contenders = "jax_cache", "compilefarm"

    def measure(workload):
        with tempfile.TemporaryDirectory() as root:
            for contender in contenders:
                run(contender, workload, f"{root}/{contender}")
            runs = interleave(
                contenders,
                workload,
                options.repeats,
                {"cached", "worker"}.__eq__,
                lambda contender, repeat: run(contender, workload, f"{root}/{contender}", EDIT=str(repeat)),
            )
        theirs, ours = medians(runs, "ready").values()
        return [f"{theirs:.2f} s", f"{ours:.2f} s"], [theirs / ours]

    table(["JAX's cache", "compilefarm", "speed over JAX's cache"], measure, ["likelihoods"])
