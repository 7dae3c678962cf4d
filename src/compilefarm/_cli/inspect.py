"""`compilefarm inspect`: what a bundle holds. Only its manifest is parsed, so nothing in it runs."""

import argparse
import json

from .._api import archive
from .._errors import UsageError, printable, summarise


def run(options: argparse.Namespace) -> int:
    try:
        manifest, _ = archive.read(options.bundle)
    except OSError as error:
        raise UsageError(f"{options.bundle} cannot be read ({error.strerror}). Give a bundle's path.") from error
    except ValueError as error:
        raise UsageError(str(error)) from error
    functions = {
        name: [{part: job[part] for part in ("arguments", "inputs", "outputs", "x64")} for job in function["jobs"]]
        for name, function in manifest["functions"].items()
    }
    if options.json:
        found = {"format": manifest["compilefarm bundle"], "target": manifest["target"], "functions": functions}
        print(json.dumps(found, indent=1))
        return 0
    for name, jobs in functions.items():
        for job in jobs:
            results = ", ".join(f"{leaf['dtype']}{leaf['shape']}" for leaf in job["outputs"][:8])
            more = f", and {len(job['outputs']) - 8} more" * (len(job["outputs"]) > 8)
            print(printable(f"{name}({summarise(job['arguments'])}) -> {results}{more}"))
    print("Compiled for:")
    for part, value in manifest["target"].items():
        print(printable(f"  {part}: {value}"))
    return 0
