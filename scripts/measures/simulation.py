"""The real scheduler on a simulated clock, with job times recorded by a cold build of each workload."""

import heapq
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from . import row
from .ready import IN_THE_MEAN, MEAN

JOBS_PER_WORKER = 20
PLENTY = 1 << 60


def record(workload):
    """Each job's seconds by phase."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "compilefarm", "build", f"workloads.{workload}", "--json", "--cache", cache]
        output = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE).stdout
    return [job["seconds"] for job in json.loads(output)["jobs"]]


def makespan(times, workers, remembered):
    """On machines of 16 slots."""
    from compilefarm._executors.scheduler import Needs, Scheduler, Vacancy

    scheduler = Scheduler()
    for job, seconds in enumerate(times):
        scheduler.add(job, Needs(seconds) if remembered else Needs())
    slots, end = [(0.0, slot, -1) for slot in range(workers)], 0
    while slots:
        end, slot, finished = heapq.heappop(slots)
        if finished >= 0:
            scheduler.finish(finished)
        if (job := scheduler.take(end, Vacancy(slot // 16, 16, PLENTY))) is not None:
            heapq.heappush(slots, (end + times[job], slot, job))
    return end


def threaded(jobs, cores):
    """Tracing and lowering hold the GIL, so they take turns. Compiling runs on every core."""
    free, traced = [0.0] * cores, 0
    for job in jobs:
        traced += job["trace"] + job["lower"]
        heapq.heappush(free, max(heapq.heappop(free), traced) + job.get("compile", 0))
    return max(free)


def import_time(workload):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import workloads.{workload}"], cwd=Path(__file__).parents[1], check=True)
    return time.perf_counter() - started


def main(options):
    recorded = {workload: record(workload) for workload in options.workloads or IN_THE_MEAN}
    # The 500 slices would outnumber the rest, and make any schedule look good.
    pool = [sum(job.values()) for workload, jobs in recorded.items() if workload != "slices" for job in jobs]
    row(["workers", "jobs", "end over the lower bound", "in a first build, with no times known"], heading=True)
    for workers in 16, 64, 1024:
        times = random.Random(workers).choices(pool, k=workers * JOBS_PER_WORKER)
        bound = max(sum(times) / workers, *times)
        ends = (makespan(times, workers, remembered) / bound for remembered in (True, False))
        row([f"{workers:,}", f"{len(times):,}", *(f"{end:.3f}" for end in ends)])
    print()
    row(["workload", "thread pool, 16 cores", "compilefarm, 16 cores", "speed over the thread pool"], heading=True)
    ratios = []
    for workload, jobs in recorded.items():
        # Both import the workload, and our fork server does so again. The parent's key for each job is serial.
        importing = min(import_time(workload) for _ in range(options.repeats))
        theirs = importing + threaded(jobs, 16)
        ours = (
            2 * importing + sum(job["key"] for job in jobs) + makespan([sum(job.values()) for job in jobs], 16, False)
        )
        ratios.append(theirs / ours)
        row([workload, f"{theirs:.1f} s", f"{ours:.1f} s", f"{ratios[-1]:.2f}"])
    if tuple(recorded) == IN_THE_MEAN:
        row([MEAN, "", "", f"{geometric_mean(ratios):.2f}"])
