"""No wait is without an end, and a fault around a job has a clear message."""

import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from checks import routes, signers, went, x
from sandbox import finished, until

import compilefarm as cf
from compilefarm._executors import resources
from compilefarm._jax.executable import CallingConvention
from compilefarm._storage import eviction, locks
from compilefarm._storage.entry import Entry
from compilefarm._storage.store import Store

HOLDER = """
import sys
from compilefarm._storage.store import Store
with Store(sys.argv[1]).lock(sys.argv[2], wait=True):
    print(flush=True)
    input()
"""


@pytest.fixture
def holding():
    """Gives a process that holds a lock."""
    started = []

    def start(folder, key):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, str(folder), key], **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_lock_is_waited_for_only_while_its_holder_lives(tmp_path, holding, monkeypatch, caplog):
    store, holder = Store(str(tmp_path)), holding(tmp_path, "k")
    monkeypatch.setattr(locks, "_has_logged_a_wait", False)
    path = tmp_path / "v1/locks/k"
    first = path.stat().st_mtime
    until(lambda: path.stat().st_mtime > first)
    with store.lock("k", wait=False) as taken:
        assert not taken
    holder.send_signal(signal.SIGSTOP)
    with store.lock("k", wait=True) as taken:
        assert taken and "may be suspended" in caplog.text


@pytest.mark.slow
def test_suspended_holders_cost_a_job_neither_its_timeout_nor_its_route(farm, tmp_path, holding):
    def f(a):
        return a * 77

    farm.compile_all(f, (x,))
    cache = tmp_path / "cache"
    (program,) = cache.glob("v1/programs/*/*")
    program.unlink()
    for key in program.name, "eviction":
        holding(cache, key).send_signal(signal.SIGSTOP)
    went(farm.compile_all(f, (x,), timeout=3), "worker")


def test_a_suspended_worker_is_replaced(box):
    parent = box.script("""
        from compilefarm._storage import locks
        locks.SILENCE = 1
        def f(a):
            sign()
            time.sleep(100 * (len(signers()) == 1))
            return a + 1
        assert cf.compile_all(f, (x,))(x)[0] == 2
    """).start()
    (worker,) = until(lambda: signers(box.home / "tracers"))
    os.kill(worker, signal.SIGSTOP)
    finished(parent)
    assert not psutil.pid_exists(worker)


def test_a_load_that_fails_once_spoils_nothing(farm, monkeypatch):
    farm.compile_all(abs, (x,))
    with monkeypatch.context() as patch:
        patch.setattr(CallingConvention, "load", lambda *_: open("/no/such/thing").close())
        assert farm.compile_all(abs, (x,)).reports[0].code == "does_not_load"
    went(farm.compile_all(abs, (x,)), "cached")


def test_lost_appends_are_made_up_for_by_a_recount(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILEFARM_CACHE_SIZE", "10kB")
    store = Store(str(tmp_path))
    store.write("programs", "0" * 32, Entry.of({}))
    store.trim()
    monkeypatch.setattr(eviction, "note_write", lambda *_: None)
    for number in range(1, 9):
        store.write("programs", f"{number:032x}", Entry.of({}, os.urandom(3000)))
    os.utime(tmp_path / "v1/counted", (0, time.time() - 7200))
    store.trim()
    assert sum(file.size for file in eviction.files(store.root)) <= 10_000


def test_memory_high_is_a_limit(tmp_path):
    (tmp_path / "cgroup").write_text("0::/\n")
    for name, text in {"max": "max", "high": "3000", "current": "1000"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert resources.free_memory(str(tmp_path / "cgroup"), str(tmp_path)) == 2000


def test_a_deleted_folder_and_closed_streams(box):
    box.script("""
        sys.path.insert(0, "")
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        os.close(0), os.close(1)
        sys.stdout = None
        function = cf.jit(lambda a: print("tracing", flush=True) or a + 1)
        assert (function(x)[0], routes(function)) == (2, ["worker"])
    """).run()


@pytest.mark.parametrize(
    ("redirection", "status", "words"), [(">&-", 0, ""), (">/dev/full", 1, "stdout cannot be written")]
)
def test_the_command_line_with_a_bad_stdout(box, redirection, status, words):
    box.write("model.py", "jobs = {'f': (abs, (1.0,))}")
    command = ["sh", "-c", f'"$0" -m compilefarm build model.py {redirection}', sys.executable]
    run = subprocess.run(command, cwd=box.home, env=box.environment(), capture_output=True, text=True)
    assert run.returncode == status and words in run.stderr and "Traceback" not in run.stderr
    assert box.entries("functions")


def test_a_symbolic_size_and_a_key_that_cannot_be_exported(farm):
    with pytest.raises(ValueError, match=r"symbolic shape \(b,\).*one for each size"):
        farm.compile_all(abs, (jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.float32),))
    from jax.extend import random

    stock = random.threefry_prng_impl
    parts = {name: getattr(stock, name) for name in ("key_shape", "seed", "split", "random_bits", "fold_in")}
    key = jax.random.key(0, impl=random.define_prng_impl(**parts, name="mine", tag="mine"))
    function = farm.compile_all(lambda key: jax.random.uniform(key), (key,))
    with pytest.raises(cf.CompileError, match=r"cannot store its keys of type key<mine>.*key_data"):
        cf.save({"f": function}, "f.bundle")
    assert routes(function) and not os.listdir(".")[1:]
