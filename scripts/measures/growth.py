"""What grows when many jobs share much. Each figure is from a fresh process with an empty cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import row

SHARING = """
import resource, sys, jax, numpy as np, compilefarm as cf
shared, count, x = {shared}, int(sys.argv[2]), np.ones(4, np.float32)
functions = [lambda a, k=k: {body} for k in range(count)]
before = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
ready = cf.compile_all(functions, (x,)) if sys.argv[1] == "ours" else list(map(jax.jit, functions))
jax.block_until_ready([function(x) for function in ready])
own, others = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
print(own.ru_maxrss / 1000, sum(own[:2]) + sum(others[:2]) - before)
"""
ARRAY = SHARING.format(shared="np.random.default_rng(0).random(25_000_000, np.float32)", body="(a[0] * shared)[k]")
TABLE = SHARING.format(shared="{f'word{n}': float(n) for n in range(100_000)}", body="a * shared[f'word{k}']")
CHECK = """
import contextlib, io, resource, sys
from compilefarm._cli import main
sizes = list(range(1, int(sys.argv[1]) + 1))
with open("farm.toml", "w") as file:
    file.write(f'[jobs.sine]\\nfunction = "jax.numpy:sin"\\nargs = ["f32[n]"]\\nsweep = {{ n = {sizes} }}')
with contextlib.redirect_stdout(io.StringIO()):
    assert main(["build", "--check", "farm.toml"]) == 1
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""


def figures(script, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(script)
        command = [sys.executable, "main.py", *map(str, arguments)]
        environment = os.environ | {"COMPILEFARM_CACHE": f"{folder}/cache"}
        return list(map(float, subprocess.check_output(command, cwd=folder, env=environment).split()))


def main(options):
    row(["measure", "size", "jit", "compilefarm"], heading=True)
    for count in 1, 10:
        peaks = [f"{figures(ARRAY, who, count)[0]:.0f} MB" for who in ("jit", "ours")]
        row(["Peak memory, for functions that capture one 100 MB array", str(count), *peaks])
    for count in 4, 40:
        seconds = [f"{figures(TABLE, who, count)[1]:.1f} s" for who in ("jit", "ours")]
        row(["CPU time of all processes, for functions that share a dict of 100,000 items", str(count), *seconds])
    for count in 2000, 20_000:
        row(["Peak memory of `build --check`, by jobs", f"{count:,}", "", f"{figures(CHECK, count)[0]:.0f} MB"])
