"""Whole programs that know nothing of compilefarm, on a second run. Their output must not change."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

from . import row
from .suites import AT_ZERO

SCRIPTS = Path(__file__).parents[1]
OURS = ["-m", "compilefarm", "run", "--retrace", "auto"]


def run(python, program, prefix, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [python, *prefix, SCRIPTS / "timed.py", program]
    started = time.perf_counter()
    process = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    whole = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{program} failed:\n{process.stderr[-2000:]}")
    seconds, memory = process.stderr.partition("timed:")[2].split()[:2]
    return {"output": process.stdout, "whole": whole, "after imports": float(seconds), "memory": int(memory)}


def measure(python, program, repeats):
    runs, once = defaultdict(list), functools.partial(run, python, program)
    with tempfile.TemporaryDirectory() as root:
        theirs = {"JAX_COMPILATION_CACHE_DIR": f"{root}/theirs", **AT_ZERO}
        once([], **theirs)
        for repeat in range(repeats):
            ours = {"COMPILEFARM_CACHE": f"{root}/{repeat}"}
            runs["plain"].append(once([]))
            runs["first"].append(once(OURS, **ours))
            runs["theirs"].append(once([], **theirs))
            runs["auto"].append(once(OURS, **ours))
            runs["default"].append(once(OURS[:3], **ours))
    if len({result["output"] for results in runs.values() for result in results}) > 1:
        sys.exit(f"{program}: the outputs differ")

    def figure(name, kind):
        return median(result[kind] for result in runs[name])

    times = [figure(name, "after imports") for name in ("theirs", "default", "auto")]
    ratios = [times[0] / times[1], times[0] / times[2], figure("theirs", "whole") / figure("auto", "whole")]
    ratios += [figure("first", "whole") / figure("plain", "whole")]
    return times, [*ratios, figure("auto", "memory") / figure("theirs", "memory")]


def table(folder, python, options):
    headings = ["JAX's cache", "`always`", "`auto`", "speed of `always`", "of `auto`"]
    row(["program", *headings, "whole process", "first run's time over plain", "peak memory"], heading=True)
    columns = []
    for program in options.workloads or sorted(path.stem for path in (SCRIPTS / folder).glob("*.py")):
        times, ratios = measure(python, SCRIPTS / folder / f"{program}.py", options.repeats)
        row([program, *(f"{seconds:.2f} s" for seconds in times), *(f"{ratio:.2f}" for ratio in ratios)])
        columns.append(ratios)
    row(["geometric mean", "", "", "", *(f"{geometric_mean(column):.2f}" for column in zip(*columns, strict=True))])


def main(options):
    table("programs", sys.executable, options)


def stacks(options):
    table("stacks", options.python, options)
