"""Gets eight samplers ready in three fresh processes: with jax.jit, with compilefarm, and with compilefarm again."""

import collections
import subprocess
import sys
import tempfile
import time


def get_ready(title, cache):
    import jax
    from contenders import checksum
    from workloads.samplers import jobs

    import compilefarm as cf

    work, started = jobs(), time.perf_counter()
    functions = cf.compile_all(work, cache=cache) if cache else {name: jax.jit(f) for name, (f, _) in work.items()}
    results = jax.block_until_ready([functions[name](*args) for name, (_, args) in work.items()])
    seconds = time.perf_counter() - started
    routes = collections.Counter(function.reports[0].route for function in functions.values() if cache)
    taken = "".join(f", {count} by the {route} route" for route, count in routes.items())
    print(f"{title:24}{seconds:6.2f} s   results {checksum(results)[:12]}{taken}")


if __name__ == "__main__" and len(sys.argv) > 1:
    get_ready(*sys.argv[1:])
elif __name__ == "__main__":
    print(__doc__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for arguments in ["jax.jit", ""], ["compilefarm, first run", folder], ["compilefarm, next run", folder]:
            subprocess.run([sys.executable, __file__, *arguments], check=True)
