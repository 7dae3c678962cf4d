"""Sets up a virtual environment with nothing but Python, and runs the demo or the checks in it.

python scripts/dev.py demo
python scripts/dev.py test [--quick] [--jax VERSION] [PYTEST ARGUMENTS]
"""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command):
    if status := subprocess.run(list(map(str, command)), cwd=ROOT).returncode:
        sys.exit(status)


def environment(requirements):
    """The package is installed as a wheel, as a user would have it. Each run installs the checkout afresh."""
    folder = ROOT / f".venv{sys.version_info.major}.{sys.version_info.minor}"
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True)
    print(f"Installing into {folder.name}", flush=True)
    run(python, "-m", "pip", "install", "--quiet", "--upgrade", *requirements)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["demo", "test"])
    parser.add_argument("--jax", metavar="VERSION", help="default: the newest that this Python gets")
    parser.add_argument("--quick", action="store_true", help="leave out mypy and the slow tests")
    options, rest = parser.parse_known_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("compilefarm needs Python 3.11 or later.")
    pins = [f"{name}=={options.jax}" if options.jax else name for name in ("jax", "jaxlib")]
    if options.task == "demo":
        run(environment([".", *pins]), "scripts/demo.py")
        return
    python = environment([".[dev]", *pins])
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    if not options.quick:
        run(python, "-m", "mypy")
    run(python, "-m", "pytest", "-q", "--numprocesses=auto", *["-m", "not slow"] * options.quick, *rest)


if __name__ == "__main__":
    main()
