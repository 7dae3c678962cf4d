"""The command line's start-up, and how a build's cost grows with its size."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil

from . import row

CLI = ("-m", "compilefarm")
TINY = """
import numpy as np
signal = np.ones({count} + 10, np.float32)
jobs = {{f"slice_{{i}}": (lambda a, i=i: a[i : i + 10], (signal,)) for i in range({count})}}
"""


def main(options):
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
