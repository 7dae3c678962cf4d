"""What no guard can cover has a function traced in every run, and the reason says where it is."""

import colorsys
import datetime
import decimal
import functools
import importlib
import inspect
import logging
import os
import random
import re
import secrets
import sys
import threading
import time
import uuid
import warnings
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from checks import identical, routes, went, x
from clusters import install

UNTRACKED = {
    "time.time": lambda: time.time(),
    "time.monotonic": functools.partial(lambda clock: clock(), functools.partial(time.monotonic)),
    "time.process_time": functools.partial(lambda clock: clock(), jax.tree_util.Partial(time.process_time)),
    "datetime.now": lambda: datetime.datetime.now(),
    "os.getpid": lambda: os.getpid(),
    "os.urandom": lambda: uuid.uuid4(),
    "urandom": lambda: secrets.token_hex(),
    "get_ident": lambda: threading.get_ident(),
    "current_thread": lambda: threading.current_thread(),
    "inspect.stack": lambda: inspect.stack(0),
    "Random with no seed": lambda: random.Random().random(),
    "NumPy generator with no seed": lambda: np.random.default_rng().normal(),
    "generator with no seed": lambda seed=None: np.random.RandomState(seed).normal(),
    "sys.exc_info": lambda: sys.exc_info(),
    "weakref.finalize": lambda: weakref.finalize(np.ones(1), int),
    "NumPy for the time": lambda: np.datetime64("now"),
    "sys.audit": lambda: sys.audit("read"),
    "record_event": lambda: jax.monitoring.record_event("/traced"),
    "cache_clear": lambda: functools.cache(int).cache_clear(),
    "ndarray.resize": lambda: np.ones(1).resize(2),
    "importlib.reload": lambda: importlib.reload(colorsys),
    "logs a record": lambda: logging.getLogger("nobody's").error("traced"),
    "configures logging": lambda: logging.getLogger("nobody's").setLevel(logging.NOTSET),
}
REPEATABLE = {
    "a seeded Random": lambda: random.Random(1).random(),
    "a seeded Generator": lambda: np.random.default_rng(1).normal(),
    "a seeded RandomState": lambda seed=1: np.random.RandomState(seed).normal(),
    "a date": lambda: datetime.date(2020, 1, 1).isoformat(),
    "a subclass of a native callable": lambda: type("Reference", (weakref.ref,), {})(int)(),
    "a query": lambda: os.cpu_count(),
}


def calling(read):
    return lambda a: (read(), a * 2)[1]


@pytest.mark.parametrize("name", UNTRACKED)
def test_it_is_traced_here_every_time(farm, name):
    for _ in range(2):
        function = farm.compile_all(calling(UNTRACKED[name]), (x,))
        (report,) = function.reports
        assert (report.code, function(x)[0]) == ("unrepeatable", 2)
        assert name in report.reason and re.search(r"at (test_untracked.py:\d|a partial)", report.reason)


@pytest.mark.parametrize("name", REPEATABLE)
def test_its_seeded_twin_is_cached(farm, name):
    random.Random("A string makes newer Pythons import a hash function.")
    for route in "worker", "cached":
        went(farm.compile_all(calling(REPEATABLE[name]), (x,)), route)


def test_an_enum_of_an_extension_module_is_cached_until_it_is_patched(farm, monkeypatch):
    status = pytest.importorskip("scipy.optimize._highspy._core").HighsStatus
    function = lambda a: a * int(status(1)) * int(status.kWarning)  # noqa: E731
    for route in "worker", "cached":
        went(farm.compile_all(function, (x,)), route)
    monkeypatch.setattr(status, "kWarning", status.kError)
    assert farm.compile_all(function, (x,))(x)[0] == -1


def test_a_program_that_tracing_runs_is_run_once(farm):
    farm.compile_all(calling(lambda: os.system("echo ran >> log")), (x,))
    with open("log") as log:
        assert log.read() == "ran\n"


def test_a_file_that_tracing_writes_is_written_in_every_run(farm):
    for _ in range(2):
        function = farm.compile_all(calling(lambda: Path("summary").write_text("shapes")), (x,))
        assert Path("summary").read_text() == "shapes"
        Path("summary").unlink()
    assert "the file that tracing writes at test_untracked.py" in function.reports[0].reason


def test_a_file_that_tracing_flushes_is_flushed(farm):
    with open("rows", "w") as rows:
        rows.write("3")
        assert farm.compile_all(lambda a: (rows.flush(), a * len(Path("rows").read_text()))[1], (x,))(x)[0] == 1


def test_a_lock_that_tracing_takes_is_taken(farm):
    lock = threading.Lock()
    function = lambda a: a * (1 + lock.acquire(blocking=False))  # noqa: E731
    assert [farm.compile_all(function, (x,))(x)[0] for _ in range(2)] == [2, 1]


def test_an_error_that_nothing_catches_reaches_the_programs_hook(farm, monkeypatch):
    lost, failing = [], type("Failing", (), {"__del__": lambda _: 1 / 0})
    monkeypatch.setattr(sys, "unraisablehook", lambda error: lost.append(error.exc_type))
    farm.compile_all(calling(lambda: bool(failing())), (x,))
    assert lost == [ZeroDivisionError]


def test_a_decimal_flag_that_tracing_raises_is_raised(farm):
    with decimal.localcontext() as context:
        context.clear_flags()
        farm.compile_all(calling(lambda: decimal.Decimal(1) / 3), (x,))
        assert context.flags[decimal.Inexact]


@pytest.mark.parametrize(
    "read, write, changed",
    [(np.getbufsize, np.setbufsize, 16), (sys.get_int_max_str_digits, sys.set_int_max_str_digits, 0)],
)
def test_a_setting_in_native_code_is_part_of_the_key(farm, read, write, changed):
    usual = read()
    farm.compile_all(calling(int), (x,))
    try:
        write(changed)
        assert routes(farm.compile_all(calling(int), (x,))) == ["retraced"]
    finally:
        write(usual)


def test_a_module_counts_with_its_class(farm, monkeypatch):
    class Overridden(type(colorsys)):
        ONE_THIRD = property(lambda _: 3.0)

    assert farm.compile_all(lambda a: a * colorsys.ONE_THIRD, (x,))(x)[0] < 1
    monkeypatch.setattr(colorsys, "__class__", Overridden)
    assert farm.compile_all(lambda a: a * colorsys.ONE_THIRD, (x,))(x)[0] == 3


def test_a_workers_keys_have_jaxs_own_implementation(farm):
    key = jax.random.key(0)
    function = farm.compile_all(lambda key: jax.random.gamma(key, x), (key,), retrace="verify")
    identical(function(key), jax.random.gamma(key, x))


def test_a_warning_filter_that_tracing_adds_is_added_here(farm):
    farm.compile_all(calling(lambda: warnings.filterwarnings("error", "diverged")), (x,))
    with pytest.raises(UserWarning):
        warnings.warn("diverged", stacklevel=1)


def test_trust_is_part_of_the_key(box):
    install(box.home / "site-packages", "timers", "1", "import time\nSPENT = []\ndef lap(): SPENT.append(time.time())")
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import timers
        print(cf.compile_all(lambda a: (timers.lap(), a)[1], (x,)).reports[0].code)
    """)
    codes = [box.run(COMPILEFARM_TRUST=names).stdout.strip() for names in ("timers", "timers", "")]
    assert codes == ["new", "None", "unrepeatable"]
