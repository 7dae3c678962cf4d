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
import jax, numpy as np, sys, time
started = time.perf_counter()
signal = jax.device_put(np.arange(5000, dtype=np.float32))
print([float(np.asarray(jax.lax.slice(signal, (i,), (i + 10,), (1,))).sum()) for i in range(0, 5000, 10)])
print("timed:", time.perf_counter() - started, file=sys.stderr)
"""
OPTAX = [f"optax.{part}" for part in ("losses", "schedules", "transforms", "tree_utils", "projections")]
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--junitxml=outcomes.xml", "--pyargs", *OPTAX]
RUN = ["-m", "compilefarm", "run", "--retrace"]
PROGRAMS = {  # As it is, and with a mode of retracing.
    "slices": (["storm.py"], lambda mode: [*RUN, mode, "storm.py"]),
    "optax": (PYTEST, lambda mode: [*PYTEST, "--compilefarm", "--compilefarm-retrace", mode]),
}
AT_ZERO = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "0"}


def run(folder, arguments, **variables):
    """Seconds for the whole process and after its imports, and its outcome: each test's, or what the script printed."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    started = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment | variables, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    if "pytest" not in arguments:
        return seconds, float(process.stderr.partition("timed:")[2].split()[0]), process.stdout
    cases = ElementTree.parse(Path(folder, "outcomes.xml")).iter("testcase")
    return seconds, 0, sorted((case.get("classname"), case.get("name"), [note.tag for note in case]) for case in cases)


def measure(name, repeats):
    (plain, ours), times, outcomes = PROGRAMS[name], defaultdict(list), []
    theirs, cache = {"JAX_COMPILATION_CACHE_DIR": "theirs", **AT_ZERO}, {"COMPILEFARM_CACHE": "ours"}
    runs = [("their first", plain, theirs), ("our first", ours("auto"), cache)]
    runs += [("auto", ours("auto"), cache), ("theirs", plain, theirs), ("always", ours("always"), cache)] * repeats
    if name == "optax":
        runs += [("auto -n2", [*ours("auto"), "-n2"], cache), ("theirs -n2", [*plain, "-n2"], theirs)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "storm.py").write_text(STORM)
        for label, arguments, variables in runs:
            seconds, after_imports, outcome = run(folder, arguments, **variables)
            times[f"{label} after imports"].append(after_imports)
            times[label].append(seconds)
            outcomes.append(outcome)
            if not outcome or outcome != outcomes[0]:
                sys.exit(f"{name}: the outcomes of the run `{label}` differ")
    return {label: median(seconds) for label, seconds in times.items()}


def main(options):
    headings = ["first run, JAX's cache", "first run, `auto`", "JAX's cache", "`always`", "`auto`"]
    variants = {"after imports": "after imports", "with `-n2`": "-n2"}
    row(["program", *headings, "speed of `always` over JAX's cache", "of `auto`", *variants], heading=True)
    for name in options.workloads or PROGRAMS:
        times = measure(name, options.repeats)
        seconds = [f"{times[label]:.1f} s" for label in ("their first", "our first", "theirs", "always", "auto")]
        ratios = [f"{times['theirs'] / times[label]:.2f}" for label in ("always", "auto")]
        pairs = [(times.get(f"theirs {variant}"), times.get(f"auto {variant}")) for variant in variants.values()]
        row([name, *seconds, *ratios, *(f"{theirs / ours:.2f}" if ours else "" for theirs, ours in pairs)])
