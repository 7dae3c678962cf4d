import heapq
import random

import pytest

from compilefarm._executors import resources
from compilefarm._executors.scheduler import Needs, Scheduler, Urgency, Vacancy

PLENTY = 1 << 50


def filled(**needs):
    scheduler = Scheduler()
    for job, its in needs.items():
        scheduler.add(job, its)
    return scheduler


def drain(scheduler, now=0, memory=PLENTY, workers=99, machine="here", accepts=lambda kind: True):
    return "".join(iter(lambda: scheduler.take(now, Vacancy(machine, workers, memory, accepts)), None))


def test_untimed_jobs_then_the_longest_and_a_waited_for_job_before_all():
    scheduler = filled(
        a=Needs(1), b=Needs(5), c=Needs(), d=Needs(), e=Needs(0.1), f=Needs(9), g=Needs(urgency=Urgency.GUESS)
    )
    scheduler.promote("e")
    scheduler.remove("f")
    assert drain(scheduler) == "ecdbag"
    assert len(scheduler) == 0


def test_jobs_wait_for_memory_but_one_always_runs():
    scheduler = filled(a=Needs(3, 60), b=Needs(2, 60), c=Needs(1, 500))
    for job in "abc":
        assert drain(scheduler, memory=100) == job
        scheduler.finish(job)


def test_a_retry_runs_alone():
    scheduler = filled(a=Needs(), b=Needs(), c=Needs())
    assert [scheduler.take(0, Vacancy("here", 2, PLENTY)) for _ in range(2)] == ["a", "b"]
    scheduler.retry_alone("a")
    assert drain(scheduler) == ""
    scheduler.finish("b")
    assert drain(scheduler) == "a"
    scheduler.finish("a")
    assert drain(scheduler) == "c"


def test_each_machine_has_its_own_memory_and_takes_the_kinds_it_accepts():
    scheduler = filled(a=Needs(4, 60, kind="k"), b=Needs(3, 60), c=Needs(2, 60, kind="k"), d=Needs(1, 60, kind="k"))
    assert [drain(scheduler, memory=100, machine=name, accepts=bool) for name in ("one", "two")] == ["a", "c"]
    scheduler.retry("c", Needs())
    assert (drain(scheduler, machine="two", accepts=bool), drain(scheduler)) == ("d", "cb")


def test_a_retry_holds_up_only_its_own_machine_and_outlives_it():
    scheduler = filled(a=Needs(), b=Needs())
    assert drain(scheduler, machine="far") == "ab"
    scheduler.retry_alone("a")
    scheduler.add("c", Needs())
    assert (drain(scheduler, machine="far"), drain(scheduler)) == ("", "c")
    scheduler.forget("far")
    assert (drain(scheduler), len(scheduler)) == ("a", 0)


def test_a_postponed_job_comes_back_in_time():
    scheduler = filled(a=Needs())
    scheduler.postpone(drain(scheduler), until=5)
    assert (drain(scheduler, now=4), len(scheduler), drain(scheduler, now=5)) == ("", 1, "a")


def test_work_ahead_goes_in_order_after_what_is_wanted():
    ahead = {name: Needs(seconds, urgency=Urgency.AHEAD) for name, seconds in zip("abc", (1, 9, 5), strict=True)}
    assert drain(filled(g=Needs(urgency=Urgency.GUESS), **ahead, w=Needs(0.1))) == "wabcg"


def test_a_wanted_job_that_was_postponed_is_tried_again_as_soon_as_another_ends():
    scheduler = filled(a=Needs(urgency=Urgency.AHEAD), b=Needs(urgency=Urgency.AHEAD))
    assert scheduler.take(0, Vacancy("here", 2, PLENTY)) == "a"
    scheduler.add("w", Needs())
    scheduler.postpone(scheduler.take(0, Vacancy("here", 2, PLENTY)), until=5)
    scheduler.finish("a")
    assert drain(scheduler) == "wb"


def test_guesses_leave_a_worker_free():
    assert drain(filled(**dict.fromkeys("abcd", Needs(urgency=Urgency.GUESS))), workers=3) == "ab"


@pytest.mark.slow
def test_100_000_jobs_on_64_workers_end_near_the_lower_bound():
    rng = random.Random(0)
    times = [rng.lognormvariate(0, 1.5) for _ in range(100_000)]
    scheduler, running, now, started = Scheduler(), [], 0, set()
    for job, seconds in enumerate(times):
        scheduler.add(job, Needs(seconds))
    while running or len(scheduler):
        while len(running) < 64 and (job := scheduler.take(now, Vacancy("here", 64, PLENTY))) is not None:
            started.add(job)
            heapq.heappush(running, (now + times[job], job))
        now, job = heapq.heappop(running)
        scheduler.finish(job)
    assert len(started) == len(times)
    assert now < 1.01 * max(sum(times) / 64, *times)


CGROUPS = {
    "version 2, limited above": (
        "0::/pod/task",
        {
            "pod/cpu.max": "150000 100000",
            "pod/memory.max": "1000000",
            "pod/memory.current": "700000",
            "pod/memory.stat": "anon 5\ninactive_file 100000",
            "pod/task/cpu.max": "max 100000",
            "pod/task/memory.max": "max",
            "pod/task/memory.current": "5",
        },
    ),
    "version 1, seen from inside a container": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        {
            "cpu/cpu.cfs_quota_us": "200000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
            "memory/memory.usage_in_bytes": "700000",
            "memory/memory.stat": "total_inactive_file 100000",
        },
    ),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_container_limits_and_affinity(name, tmp_path, monkeypatch):
    membership, files = CGROUPS[name]
    for path, text in {"membership": membership, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    where = str(tmp_path / "membership"), str(tmp_path)
    monkeypatch.setattr("compilefarm._unmocked.os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert (resources.cores(*where), resources.free_memory(*where)) == (2, 400_000)
    monkeypatch.setattr("compilefarm._unmocked.os.sched_getaffinity", lambda _: {3})
    assert resources.cores(*where) == 1


@pytest.mark.parametrize(("memory", "workers"), [(0, 1), (3.5, 3), (100, 8)])
def test_workers_are_sized_by_cores_and_memory(monkeypatch, memory, workers):
    monkeypatch.setattr(resources, "cores", lambda: 8)
    monkeypatch.setattr(resources, "free_memory", lambda: int(memory * resources.WORKER_MEMORY))
    assert resources.affordable_workers() == workers
