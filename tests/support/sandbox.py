"""A folder and a cache of a test's own, in which it runs programs as a user would."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
FOUR_CPUS = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
PYTEST = ("-m", "pytest", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-p", "no:jaxtyping")
PRELUDE = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np
from pytest import raises, warns
import compilefarm as cf
from checks import *
"""


class Sandbox:
    def __init__(self, root):
        self.home, self.cache = root / "home", root / "cache"
        self.home.mkdir()

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, *pieces):
        self.write("main.py", PRELUDE + "\n".join(map(textwrap.dedent, pieces)))
        return self

    def environment(self, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("COMPILEFARM_")}
        path = [ROOT / "tests" / "support", ROOT / "scripts", *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            **inherited,
            "COMPILEFARM_TRUST": "tracers",
            "COMPILEFARM_CACHE": str(self.cache),
            "COMPILEFARM_INTERPRET": "never",  # Most tests are about executables, and their programs are tiny.
            "JAX_PLATFORMS": "cpu",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            **variables,
        }

    def start(self, *arguments, python=("main.py",), **variables):
        return subprocess.Popen(
            [sys.executable, *python, *map(str, arguments)],
            cwd=self.home,
            env=self.environment(**variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, **options):
        return finished(self.start(*arguments, **options), status)

    def take(self, log):
        """The process ids signed in a log since it was last taken."""
        path = self.home / log
        ids = [int(line) for line in path.read_text().split()] if path.exists() else []
        path.unlink(missing_ok=True)
        return ids

    def entries(self, kind="*"):
        return sorted(self.cache.glob(f"v1/{kind}/??/*"))


def finished(process, status=0, input=None):
    """A leaked worker would hold the pipes open, so it fails the test by this time limit."""
    try:
        stdout, stderr = process.communicate(input, timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, f"status {process.returncode}\n{stdout[-3000:]}\n{stderr[-6000:]}"
    # Whether exit waits long enough to say so depends on the machine's speed.
    stderr = re.sub(r"compilefarm: .* Ctrl-C skips this\.\n", "", stderr)
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def until(condition, seconds=90):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
