"""One contender on one workload, in this process. `benchmark.py` runs it and reads the last line of its output.

Usage: contenders.py CONTENDER WORKLOAD FOLDER
"""

import functools
import hashlib
import importlib
import json
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compilefarm as cf

if sys.argv[1:2] == ["early_farm"]:
    FARM = cf.Farm(cache=sys.argv[3]).__enter__()

import jax
import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
NOTES = {}


def jitted(jobs):
    """One jit object for each function, as a user would make, so that its signatures share inner traces."""
    made = {id(f): f if hasattr(f, "lower") else jax.jit(f) for f, _ in jobs.values()}
    return {name: made[id(f)] for name, (f, _) in jobs.items()}


def callables(jobs, compiled):
    """`Compiled` takes no static arguments. A jit object that has them finds the executable in JAX's memory."""
    return {
        name: f if hasattr(f, "lower") else ready for (name, (f, _)), ready in zip(jobs.items(), compiled, strict=True)
    }


@functools.cache
def refused(function):
    @functools.wraps(function)
    def seeking_its_id(*args):
        return id(args) and function(*args)

    return seeking_its_id


def serial_jit(jobs, folder):
    return jitted(jobs)


def thread_pool(jobs, folder):
    functions = jitted(jobs)
    with ThreadPoolExecutor(CORES) as pool:
        return callables(jobs, pool.map(lambda name: functions[name].lower(*jobs[name][1]).compile(), jobs))


def threaded_compile(jobs, folder):
    functions = jitted(jobs)
    with ThreadPoolExecutor(CORES) as pool:
        futures = [pool.submit(functions[name].lower(*args).compile) for name, (_, args) in jobs.items()]
        return callables(jobs, [future.result() for future in futures])


def jax_cache(jobs, folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", 0)
    return jitted(jobs)


def filling_jax_cache(jobs, folder):
    jax_cache(jobs, folder)
    return threaded_compile(jobs, folder)


def bare_loading(jobs, folder):
    """The floor for a warm start: JAX's own serialized executables, loaded on threads with no key and no check."""
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    if not os.path.exists(folder):
        Path(folder).write_bytes(pickle.dumps(list(map(serialize, thread_pool(jobs, folder).values()))))
    with ThreadPoolExecutor(CORES) as pool:
        return callables(
            jobs, pool.map(lambda stored: deserialize_and_load(*stored), pickle.loads(Path(folder).read_bytes()))
        )


def compilefarm(jobs, folder):
    return cf.compile_all(jobs, cache=folder)


def interpreted(jobs, folder):
    return cf.compile_all(jobs, cache=folder, wait=False, interpret="all")


def retraced(jobs, folder):
    return cf.compile_all(jobs, cache=folder, retrace="always")


def local(jobs, folder):
    """A worker refuses each job, so the first run is `local`, and later ones remember that."""
    return cf.compile_all({name: (refused(f), args) for name, (f, args) in jobs.items()}, cache=folder)


def early_farm(jobs, folder):
    """A Farm that was opened before JAX was imported, so that the two imports of JAX overlap."""
    with FARM:
        return FARM.compile_all(jobs)


def on_a_farm(jobs, farm):
    with farm:
        used = time.process_time()
        functions = farm.compile_all(jobs)
        NOTES["caller"] = time.process_time() - used
    return functions


def two_local_workers(jobs, folder):
    return on_a_farm(jobs, cf.Farm(workers=2, cache=folder))


def cluster(jobs, folder):
    return on_a_farm(jobs, cf.Farm(workers=0, cache=folder, cluster=os.environ["SCHEDULER"]))


def checksum(results):
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(results):
        hasher.update(f"{leaf.dtype} {leaf.shape} {leaf.weak_type}".encode() + np.asarray(leaf).tobytes())
    return hasher.hexdigest()


def main(contender, workload, folder):
    module = importlib.import_module(f"workloads.{workload}")
    jobs = module.jobs()
    if edit := os.environ.get("EDIT"):
        jobs["hessian_7"] = jax.hessian(module.log_likelihood(3, 0.9 + int(edit) / 1000)), jobs["hessian_7"][1]
    started = time.perf_counter()
    functions = globals()[contender](jobs, folder)
    results = jax.block_until_ready([functions[name](*args) for name, (_, args) in jobs.items()])
    seconds = time.perf_counter() - started
    routes = {report.route for function in functions.values() for report in getattr(function, "reports", ())} - {None}
    NOTES["norms"] = [float(np.linalg.norm(np.ravel(leaf))) for leaf in jax.tree.leaves(results)]
    NOTES["backend"] = jax.default_backend()
    print(
        json.dumps(
            {"ready": seconds, "checksum": checksum(results), "routes": sorted(routes), "jobs": len(jobs)} | NOTES
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
