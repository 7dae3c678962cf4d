"""Cold and warm against the two peers alone, in few runs, on whichever backend JAX picks."""

import tempfile

from .ready import IN_THE_MEAN, interleave, medians, run, table


def main(options):
    cold, warm = ("thread_pool", "threaded_compile", "compilefarm"), ("jax_cache", "compilefarm")

    def measure(workload):
        with tempfile.TemporaryDirectory() as root:

            def one_run(contender, repeat):
                return run(contender, workload, f"{root}/{contender}-{repeat if contender in cold else 0}")

            first = interleave(cold, workload, options.repeats, lambda routes: "cached" not in routes, one_run)
            run("filling_jax_cache", workload, f"{root}/jax_cache-0")
            second = interleave(warm, workload, options.repeats, {"cached"}.__eq__, one_run)
        *pools, building = medians(first, "whole").values()
        theirs, loading = medians(second, "ready").values()
        cells = [f"{seconds:.1f} s" for seconds in (*pools, building)] + [f"{theirs:.2f} s", f"{loading:.2f} s"]
        return cells, [min(pools) / building, theirs / loading]

    headings = ["cold: thread pool", "threaded compile", "compilefarm", "warm: JAX's cache", "compilefarm"]
    headings += ["speed over the faster thread pool", "over JAX's cache"]
    table(headings, measure, options.workloads or IN_THE_MEAN)
