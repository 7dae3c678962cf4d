"""Unmodified programs: an eager script of 500 slices, and part of Optax's test suite. Outcomes must not change."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from . import row

STORM = """
import jax, numpy as np
signal = jax.device_put(np.arange(5000, dtype=np.float32))
print([float(np.asarray(jax.lax.slice(signal, (i,), (i + 10,), (1,))).sum()) for i in range(0, 5000, 10)])
"""
OPTAX = [f"optax.{part}" for part in ("losses", "schedules", "transforms", "tree_utils", "projections")]
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--junitxml=outcomes.xml", "--pyargs", *OPTAX]
PROGRAMS = {
    "slices": (["storm.py"], ["-m", "compilefarm", "run", "storm.py"]),
    "optax": (PYTEST, [*PYTEST, "--compilefarm"]),
}
AT_ZERO = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "0"}


def run(folder, arguments, **variables):
    """Seconds for the whole process, and its outcome: each test's, or what the script printed."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    started = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment | variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    if "pytest" not in arguments:
        return seconds, process.stdout
    cases = ElementTree.parse(Path(folder, "outcomes.xml")).iter("testcase")
    return seconds, sorted((case.get("classname"), case.get("name"), [note.tag for note in case]) for case in cases)


def measure(name, repeats):
    (plain, ours), times, outcomes = PROGRAMS[name], defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "storm.py").write_text(STORM)
        peers = {
            "zero": {"JAX_COMPILATION_CACHE_DIR": "zero", **AT_ZERO},
            "defaults": {"JAX_COMPILATION_CACHE_DIR": "d"},
        }
        runs = [("filling", plain, variables) for variables in peers.values()]
        for repeat in range(repeats):
            cache = {"COMPILEFARM_CACHE": f"ours-{repeat}"}
            runs += [("plain", plain, {}), ("cold", ours, cache), ("warm", ours, cache)]
            runs += [(label, plain, variables) for label, variables in peers.items()]
        if name == "optax":
            runs += [
                ("xdist", [*arguments, "-n2"], {"COMPILEFARM_CACHE": "xdist"}) for arguments in (plain, ours, ours)
            ]
        for label, arguments, variables in runs:
            seconds, outcome = run(folder, arguments, **variables)
            times[label].append(seconds)
            outcomes.append(outcome)
            if not outcome or outcome != outcomes[0]:
                sys.exit(f"{name}: the outcomes of the {label} run differ")
    return [median(times[label]) for label in ("plain", "cold", "warm", "zero", "defaults")]


def main(options):
    headings = ["plain", "cold", "warm", "JAX's cache at zero", "at its defaults", "cold time over plain"]
    row(["program", *headings, "warm speed over plain", "over JAX's cache at zero", "at its defaults"], heading=True)
    for name in options.workloads or PROGRAMS:
        plain, cold, warm, zero, defaults = seconds = measure(name, options.repeats)
        ratios = cold / plain, plain / warm, zero / warm, defaults / warm
        row([name, *(f"{value:.1f} s" for value in seconds), *(f"{ratio:.2f}" for ratio in ratios)])
