"""Two one-thread Dask workers against two local workers, and what a job costs the coordinator."""

import tempfile
import time

from . import row
from .ready import interleave, medians, run

CONTENDERS = "two_local_workers", "cluster"


def main(options):
    import distributed

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, **settings) as cluster:

        def one_run(contender, workload):
            used = time.process_time()  # Dask's scheduler runs in this process.
            with tempfile.TemporaryDirectory() as folder:
                result = run(contender, workload, folder, SCHEDULER=cluster.scheduler_address)
            return result | {"scheduler": time.process_time() - used}

        def measure(workload):
            routes = {"worker"}.__eq__
            return interleave(CONTENDERS, workload, options.repeats, routes, lambda name, _: one_run(name, workload))

        local, remote = medians(measure("likelihoods"), "whole").values()
        row(["workload", "two local workers", "two Dask workers", "speed over local"], heading=True)
        row(["likelihoods", f"{local:.1f} s", f"{remote:.1f} s", f"{local / remote:.2f}"])
        tiny = measure("slices")
    costs = dict(
        zip(
            ("the caller, with local workers", "the caller, with a cluster"),
            medians(tiny, "caller").values(),
            strict=True,
        )
    )
    costs["Dask's scheduler"] = medians(tiny, "scheduler")["cluster"]
    print()
    row(["process", "CPU time for each job", "workers that it can feed with jobs of 1 s", "of 60 s"], heading=True)
    for process, seconds in costs.items():
        each = seconds / tiny["cluster"][0]["jobs"]
        row([process, f"{each * 1e3:.1f} ms", f"{1 / each:.0f}", f"{round(60 / each, -2):,.0f}"])
