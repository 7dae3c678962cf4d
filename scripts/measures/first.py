"""First runs, with an empty cache, against plain JAX. The output must be the same, or under "all" close."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from . import ready, row, suites

SCRIPTS = Path(__file__).parents[1]
PATIENCE = 60  # Seconds for a run. Plain JAX never finishes `integrator`.
GIANT = """
import jax, numpy as np, sys
from giants.{} import job
sys.setrecursionlimit(2000)  # `branches` needs nearly all of the default, and the timer adds frames.
function, args = job()
print([float(np.abs(leaf).mean()) for leaf in jax.tree.leaves(jax.jit(function)(*args))])
"""
MENDED = "from mended import MENDED\ndef job(): return MENDED['{}'](giant.__defaults__[0])"
COMPILE = """
import jax, sys, time
sys.setrecursionlimit(2000)
function, args = job()[:2]
lowered, started = jax.jit(function).lower(*args), time.perf_counter()
lowered.compile()
print("also:", time.perf_counter() - started, file=sys.stderr)
"""
TRAINING = """
import jax, jax.numpy as jnp, numpy as np, optax, sys, time
sizes, optimizer, data = [16, 64, 64, 64, 1], optax.adam(1e-3), np.random.default_rng(0).normal(size=(64, 16))
def loss(layers, batch):
    values = batch
    for weights in layers:
        values = jnp.tanh(values @ weights)
    return jnp.mean((values[:, 0] - jnp.sin(batch[:, 0])) ** 2)
@jax.jit
def step(layers, state, batch):
    updates, state = optimizer.update(jax.grad(loss)(layers, batch), state)
    return optax.apply_updates(layers, updates), state
layers = [jax.random.normal(jax.random.key(n), shape) / 8 for n, shape in enumerate(zip(sizes, sizes[1:]))]
state, batch, times = optimizer.init(layers), jnp.asarray(data), []
for _ in range(20_000):
    started = time.perf_counter()
    layers, state = jax.block_until_ready(step(layers, state, batch))
    times.append(time.perf_counter() - started)
print(loss(layers, batch) < 0.01)
print("also:", np.median(times[-1000:]), file=sys.stderr)
"""
EAGER = """
import jax, jax.numpy as jnp, sys, timeit
x, jitted = jnp.arange(4.0), jax.jit(lambda a: a[::-1])
print(x + 1, jitted(x))
print("also:", min(timeit.repeat(lambda: (x + 1, jitted(x)), number=1000, repeat=200)), file=sys.stderr)
"""
EIGHT = """
import jax, os, sys, time
from concurrent.futures import ThreadPoolExecutor
import compilefarm as cf
from workloads.samplers import jobs
work = [(jax.jit(function), args) for function, args in jobs().values()]
if "compilefarm._cli.run" not in sys.modules:
    list(ThreadPoolExecutor(os.cpu_count()).map(lambda job: job[0].lower(*job[1]).compile(), work))
while "compilefarm._cli.run" in sys.modules and f" {len(work)} compiles" not in cf.summary():
    for function, args in work:
        function(*args)
"""


def run(text, mode, python):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(text)
        environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
        environment["COMPILEFARM_CACHE"] = f"{folder}/cache"
        environment["PYTHONPATH"] = os.pathsep.join([str(SCRIPTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [python, *(["-m", "compilefarm", "run", "--interpret", mode] if mode else []), SCRIPTS / "timed.py"]
        started = time.perf_counter()
        try:
            process = subprocess.run(
                [*command, "script.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
            )
        except subprocess.TimeoutExpired:
            return {"after imports": PATIENCE, "whole": PATIENCE, "memory": np.nan, "also": np.nan, "output": None}
    if process.returncode:
        sys.exit(process.stderr[-2000:])
    seconds, memory = map(float, process.stderr.rpartition("timed:")[2].split()[:2])
    also = float([*process.stderr.partition("also:")[2].split(), "nan"][0])
    whole = time.perf_counter() - started
    return {"after imports": seconds, "whole": whole, "memory": memory, "also": also, "output": process.stdout}


def numbers(text):
    return [float(word) for word in re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", text)]


def compare(name, text, modes, repeats, python=sys.executable):
    """The median of each figure, by mode. Plain JAX's is None."""
    runs = defaultdict(list)
    for mode in [None, *modes] * repeats:
        runs[mode].append(result := run(text, mode, python))
        ours, theirs = result.pop("output"), runs[None][0].setdefault("expected", None)
        if mode is None:
            runs[None][0]["expected"] = ours
        elif theirs and (ours != theirs if mode == "exact" else not np.allclose(numbers(ours), numbers(theirs), 0.05)):
            sys.exit(f"{name}: under {mode} it printed {ours}, and not {theirs}")
    figures = "after imports", "whole", "memory", "also"
    return {mode: {each: median(result[each] for result in found) for each in figures} for mode, found in runs.items()}


def table(texts, modes, options, python=sys.executable):
    speeds = [f"speed of `{mode}`" for mode in modes]
    row(["program", "plain JAX", *(f"`{mode}`" for mode in modes), *speeds, "peak memory over plain"], heading=True)
    columns = []
    for name in [name for name in texts if name in (options.workloads or texts)]:
        plain, *ours = (found := compare(name, texts[name], modes, options.repeats, python)).values()
        ratios = [plain["after imports"] / each["after imports"] for each in ours]
        seconds = [f"{each['after imports']:.2f} s" for each in found.values()]
        memory = max(each["memory"] for each in ours) / plain["memory"]
        row([name, *seconds, *(f"{ratio:.2f}" for ratio in ratios), f"{memory:.2f}"])
        columns += [ratios] * (plain["whole"] < PATIENCE)
    means = [f"{geometric_mean(column):.2f}" for column in zip(*columns, strict=True)]
    row(["geometric mean", "", *[""] * len(modes), *means, ""])


def texts_in(folder):
    return {path.stem: path.read_text() for path in sorted((SCRIPTS / folder).glob("[a-z]*.py"))}


def giants(options):
    table({name: GIANT.format(name) for name in texts_in("giants")}, ["all"], options)


def programs(options):
    table(texts_in("programs"), ["exact", "all"], options)


def stacks(options):
    """They need an environment of their own, with scripts/stacks/requirements.txt and compilefarm."""
    table(texts_in("stacks"), ["exact", "all"], options, options.python)


def hot(options):
    row(["work", "mode", "peer", "compilefarm", "speed over the peer"], heading=True)
    for name, text, mode, figures in [
        ("500 eager slices", suites.STORM, "exact", {"": "after imports"}),
        ("1,000 hot calls each of `x + 1` and of a jit", EAGER, "exact", {"": "also"}),
        ("20,000 training steps", TRAINING, "all", {", whole process": "whole", ", a late step": "also"}),
        ("eight hot functions, to all compiled", EIGHT, "all", {"": "after imports"}),
    ]:
        theirs, ours = compare(name, text, [mode], options.repeats).values()
        for words, figure in figures.items():
            times = theirs[figure], ours[figure]
            row([name + words, f"`{mode}`", *(f"{each:.3g} s" for each in times), f"{times[0] / times[1]:.2f}"])


def optax(options):
    times, outcomes = {}, []
    for mode in None, "exact", "all":
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--compilefarm-interpret", mode] if mode else []
            times[mode], _, outcome = suites.run(folder, [*suites.PYTEST, *flags], COMPILEFARM_CACHE="cache")
        outcomes.append(outcome)
    if outcomes != outcomes[:1] * 3:
        sys.exit("optax: the outcomes differ")
    row(["tests", "plain JAX", "`exact`", "`all`", "speed of `exact`", "speed of `all`"], heading=True)
    speeds = [f"{times[None] / times[mode]:.2f}" for mode in ("exact", "all")]
    row([str(len(outcomes[0])), *(f"{seconds:.1f} s" for seconds in times.values()), *speeds])


def background(options):
    """From having the jobs to having every first result."""

    def measure(workload):
        runs = defaultdict(list)
        for contender in ["thread_pool", "threaded_compile", "interpreted"] * options.repeats:
            with tempfile.TemporaryDirectory() as folder:
                runs[contender].append(ready.run(contender, workload, folder))
        if not np.allclose(runs["interpreted"][0]["norms"], runs["thread_pool"][0]["norms"], 0.05):
            print(f"{workload}: the results are not close", file=sys.stderr)
        *pools, ours = ready.medians(runs, "ready").values()
        return [f"{min(pools):.1f} s", f"{ours:.1f} s"], [min(pools) / ours]

    ready.table(["the faster thread pool", "compilefarm", "speed"], measure, options.workloads or ready.IN_THE_MEAN)


def advice(options):
    """XLA's time on each giant, before and after the first edit that `explain` advises."""
    row(["giant", "as it is", "after the edit", "speed"], heading=True)
    for name in options.workloads or texts_in("giants"):
        jobs = f"from giants.{name} import job", f"from giants.{name} import job as giant\n{MENDED.format(name)}"
        before, after = (run(job + COMPILE, None, sys.executable)["also"] for job in jobs)
        cells = (f"over {PATIENCE} s", "") if np.isnan(before) else (f"{before:.2f} s", f"{before / after:.1f}")
        row([name, cells[0], f"{after:.2f} s", cells[1]])
