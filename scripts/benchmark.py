"""Times compilefarm against its peers, and prints the tables behind docs/performance.md."""

import argparse
import compileall
import sys

from measures import (
    brief,
    call,
    cli,
    cluster,
    first,
    growth,
    notebook,
    programs,
    ready,
    remote,
    scale,
    simulation,
    suites,
)

import compilefarm

MEASURES = {
    "giants": first.giants,
    "first": first.programs,
    "stacks": first.stacks,
    "optax": first.optax,
    "hot": first.hot,
    "background": first.background,
    "advice": first.advice,
    "programs": programs.main,
    "warm-stacks": programs.stacks,
    "cold": ready.cold,
    "warm": ready.warm,
    "brief": brief.main,
    "routes": ready.routes,
    "edit": ready.edit,
    "notebook": notebook.main,
    "call": call.main,
    "suites": suites.main,
    "remote": remote.main,
    "cluster": cluster.main,
    "simulation": simulation.main,
    "cli": cli.main,
    "scale": scale.main,
    "growth": growth.main,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--workloads", nargs="+", help="default: all that the measure knows")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved; the median is shown")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has the stacks' libraries")
    options = parser.parse_args()
    # pip gives JAX its bytecode. An editable install may have none, and would be timed compiling its own source.
    compileall.compile_dir(compilefarm.__path__[0], quiet=2)
    for name in options.measures:
        print(f"\n{name}\n")
        MEASURES[name](options)


if __name__ == "__main__":
    main()
