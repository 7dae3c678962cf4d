"""A real Dask scheduler and workers on the loopback address, each in a folder of its own."""

import json
import os
import subprocess
import sys

import psutil
from sandbox import until


class DaskProcesses:
    def __init__(self, root):
        self.root, self.processes = root, {}
        file = root / "scheduler.json"
        self._start(
            "scheduler", "scheduler", "--port", "0", "--scheduler-file", file, "--dashboard-address", "127.0.0.1:0"
        )
        self.address = json.loads(until(lambda: file.exists() and file.read_text().endswith("}") and file.read_text()))[
            "address"
        ]

    def _start(self, name, *arguments, **variables):
        folder = self.root / name
        folder.mkdir(exist_ok=True)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("COMPILEFARM_")}
        own = {"COMPILEFARM_CACHE": str(folder / "cache"), "JAX_PLATFORMS": "cpu", "MACHINE": name}
        own["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(folder / "site"), os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
        )
        with open(folder / "log", "w") as log:
            self.processes[name] = psutil.Popen(
                [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"],
                cwd=folder,
                env=inherited | own | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def add(self, name, **variables):
        options = "--nthreads", "1", "--no-nanny", "--name", name, "--dashboard-address", "127.0.0.1:0"
        self._start(name, "worker", self.address, *options, "--local-directory", self.root / name, **variables)

    def wait_for(self, name):
        until(lambda: "Registered to" in (self.root / name / "log").read_text())

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def close(self):
        for name in list(self.processes):
            self.kill(name)


def install(site, name, version, code):
    """A distribution, as pip would leave it."""
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (site / f"{name}.py").write_text(code)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{name}.py,sha256={version},{len(code)}\n")
