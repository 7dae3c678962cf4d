"""The cores and memory that this process may really use: affinity and cgroup limits included."""

import contextlib
import functools
import math

from .._settings import settings
from .._unmocked import open, os
from . import processes

WORKER_MEMORY = 400 << 20  # What a job is assumed to need until it has been seen to need more.


@functools.cache
def _groups(controller: str, proc: str, mount: str) -> list[str]:
    """This process's cgroup folder and those above it, for version 1 or 2. Each may set a limit."""
    folders = []
    with contextlib.suppress(OSError):
        for line in _text(proc).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                parts = [controller if controllers else "", *filter(None, group.split("/"))]
                folders += [os.path.join(mount, *parts[:depth]) for depth in range(len(parts), 0, -1)]
    return [folder for folder in folders if os.path.isdir(folder)]


def _text(path: str) -> str:
    with open(path) as file:
        return file.read()


def _words(folder: str, *names: str) -> list[str]:
    try:
        return [word for name in names for word in _text(os.path.join(folder, name)).split()]
    except OSError:
        return []


def cores(proc: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _groups("cpu", proc, mount):
        limit = _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            count = min(count, math.ceil(int(limit[0]) / int(limit[1])))
    return max(count, 1)


def free_memory(proc: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> int:
    free, total = processes.system_memory()
    for folder in _groups("memory", proc, mount):
        # Past `memory.high` nothing is killed, but everything is throttled.
        limits = [word for name in ("max", "high", "limit_in_bytes") for word in _words(folder, f"memory.{name}")]
        limit = min([int(word) for word in limits if word.isdigit()], default=total)
        use = _words(folder, "memory.current") or _words(folder, "memory.usage_in_bytes")
        if use and limit < total:
            words = _words(folder, "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            reclaimable = int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)
            free = min(free, limit - int(use[0]) + reclaimable)
    return max(free, 0)


def requested_workers(workers: int | None) -> int | None:
    """The `workers` option or its variable, checked. None leaves the number to `affordable_workers`."""
    if workers is None:
        return settings().workers
    if isinstance(workers, bool) or not hasattr(workers, "__index__"):
        raise TypeError(f"workers: {workers!r} is not a whole number. Give 0 or more, or None for the default.")
    if workers < 0:
        raise ValueError(f"workers: {workers} is negative. Give 0 or more, or None to use every core.")
    return int(workers)


def affordable_workers() -> int:
    return max(1, min(cores(), free_memory() // WORKER_MEMORY))
