"""Shows one huge function answering at once, and then eight samplers getting ready. Each line is a fresh process."""

import collections
import subprocess
import sys
import tempfile
import time


def huge(title, cache):
    import jax
    from giants.ising import job

    import compilefarm as cf

    if cache:
        cf.enable(cache, interpret="all")
    (function, args), started = job(), time.perf_counter()
    result = jax.device_get(jax.jit(function)(*args))
    print(f"  {title:32}{time.perf_counter() - started:6.2f} s   result {result.astype(int)}")


def samplers(title, cache):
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
    print(f"  {title:32}{seconds:6.2f} s   results {checksum(results)[:12]}{taken}")


def show(heading, scene, titles):
    """The first title is plain JAX's."""
    print(heading, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, title in enumerate(titles):
            subprocess.run([sys.executable, __file__, scene, title, folder if number else ""], check=True)


if __name__ == "__main__" and len(sys.argv) > 1:
    {"huge": huge, "samplers": samplers}[sys.argv[1]](*sys.argv[2:])
elif __name__ == "__main__":
    show("One huge function, to its first result:", "huge", ["jax.jit", 'compilefarm, interpret="all"'])
    show("Eight samplers, to all ready:", "samplers", ["jax.jit", "compile_all, first run", "compile_all, next run"])
