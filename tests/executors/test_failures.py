"""A fault at any stage costs one job. Every process here is real."""

import os
import pickle
import signal
import traceback

import jax
import psutil
import pytest
import tracers
from checks import routes, sign, signers, went, x
from sandbox import finished, is_running, until

import compilefarm as cf

# Installed code, so that its pickling hooks are honoured and its lowering rule is found by name.
SABOTEUR = """
import os, signal, subprocess, time
import jax, jax.extend
from jax.interpreters import mlir

class Fault(Exception):
    pass

def strike(fault):
    with open("strikes", "a") as log:
        print(os.getpid(), file=log)
    if fault == "exception": raise Fault("sabotage")
    if fault == "abort": os.abort()
    if fault == "segfault": os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "exit":
        if os.fork() == 0: time.sleep(600)  # It keeps the worker's socket open.
        os._exit(3)
    if fault == "oom": os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang": time.sleep(600)

class Bomb:
    def __init__(self, fault): self.fault = fault
    def __reduce__(self): return strike, (self.fault,)

mine = jax.extend.core.Primitive("mine")
mine.def_abstract_eval(lambda a, **_: a)

def lower(context, a, stage, fault):
    if stage == "lower":
        strike(fault)
    else:
        compiler = jax._src.compiler
        from compilefarm._jax import private
        def once(*args):
            private.backend_compile = compiler.backend_compile_and_load
            strike(fault)
        private.backend_compile = once
    return [a]

mlir.register_lowering(mine, lower)
"""
STAGES = {"unpack": "unpickling it", "trace": "tracing", "lower": "lowering", "compile": "compiling"}
DEATHS = {"abort": "SIGABRT", "segfault": "SIGSEGV", "exit": "status 3", "oom": "SIGKILL"}


@pytest.fixture(scope="module")
def saboteur(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sabotage") / "site-packages"
    folder.mkdir()
    (folder / "saboteur.py").write_text(SABOTEUR)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield __import__("saboteur")


def doomed(saboteur, stage, fault):
    if stage == "unpack":
        return lambda a, bomb=saboteur.Bomb(fault): (a, repr(bomb))[0]  # noqa: B008
    if stage == "trace":
        return lambda a: saboteur.strike(fault)
    return lambda a: saboteur.mine.bind(a, stage=stage, fault=fault)


@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize("fault", ["exception", *DEATHS, "hang"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.filterwarnings("ignore:.*timeout cannot be enforced")
def test_stage_by_fault(farm, saboteur, stage, fault):
    innocent = {"before": lambda a: a + 1, "after": lambda a: a + 2}
    functions = {"before": innocent["before"], "victim": doomed(saboteur, stage, fault), "after": innocent["after"]}
    if (stage, fault) == ("unpack", "exception"):
        victim = farm.compile_all(functions, (x,))["victim"]
        assert routes(victim) == ["local"] and "sabotage" in victim.reports[0].reason
        return
    with pytest.raises(cf.CompileError, match="victim") as caught:
        farm.compile_all(functions, (x,), timeout=4 if fault == "hang" else None)
    ((name, error),) = caught.value.failures.items()
    assert name == "victim"
    if fault == "exception":
        assert type(error) is saboteur.Fault
        assert "in strike" in "".join(traceback.format_exception(error))
    else:
        assert STAGES[stage] in str(error) and DEATHS.get(fault, "timeout of 4 s") in str(error)
        strikes = signers("strikes")
        assert len(set(strikes)) == len(strikes) == (1 if fault == "hang" else 2)
        assert os.getpid() not in strikes
        until(lambda: not any(map(is_running, strikes)), 10)
    for function in farm.compile_all(innocent, (x,)).values():
        went(function, "cached")


@pytest.mark.slow
def test_a_job_whose_worker_was_killed_is_retried_alone(farm):
    def once(a):
        import time

        sign()
        if len(signers()) == 1:
            until(lambda: signers("others"))
            os.kill(tracers.pid(), signal.SIGKILL)
        with open("order", "a") as log:
            log.write("retry ")
        time.sleep(0.5)
        with open("order", "a") as log:
            log.write("done ")
        return a * 5

    def other(k):
        def f(a):
            sign("others")
            until(lambda: signers() and not is_running(signers()[0]))
            with open("order", "a") as log:
                log.write("other ")
            return a * k

        return f

    functions = farm.compile_all([once, *map(other, range(3))], (x,))
    assert functions[0](x)[0] == 5 and routes(functions[0]) == ["worker"]
    with open("order") as log:
        assert "retry done" in log.read()


class Refusal(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_error_keeps_its_class_and_can_be_deferred(farm):
    def refuse(a):
        raise Refusal(1, 2)

    bad, branchy, good = farm.compile_all([refuse, lambda a: a if a[0] else -a, abs], (x,), errors="defer")
    assert good(x)[0] == 1 and bad.ready
    for use in bad.wait, lambda: bad(x):
        with pytest.raises(cf.CompileError, match="Refusal: 1 and 2") as caught:
            use()
        assert type(caught.value.failures[0]) is Refusal
    with pytest.raises(cf.CompileError) as caught:
        branchy(x)
    assert isinstance(caught.value.failures[1], jax.errors.TracerBoolConversionError)


@pytest.mark.parametrize("error", [MemoryError("too much"), SystemExit(4)])
def test_an_error_that_would_harm_the_parent_is_not_repeated_there(farm, error):
    def f(a):
        sign()
        raise type(error)(*error.args)

    with pytest.raises(cf.CompileError) as caught:
        farm.compile_all({"f": f}, (x,))
    failure = caught.value.failures["f"]
    assert (type(failure), failure.args) == (type(error), error.args)
    assert f'File "{__file__}"' in "".join(traceback.format_exception(failure))
    assert os.getpid() not in signers()


def test_what_fails_only_in_a_worker_is_compiled_here(farm):
    parent = os.getpid()
    function = farm.compile_all(lambda a: a * {parent: 2}[tracers.pid()], (x,))
    assert function(x)[0] == 2 and routes(function) == ["local"]
    assert "KeyError" in function.reports[0].reason


def test_compile_error_pickles_and_stays_short():
    error = pickle.loads(pickle.dumps(cf.CompileError({n: ValueError(f"bad {n}\nmore") for n in range(50)})))
    assert len(error.failures) == 50
    assert str(error).splitlines()[:2] == ["50 functions could not be compiled:", "  0: ValueError: bad 0"]
    assert str(error).endswith("and 40 more, in .failures")


def test_ctrl_c_stops_the_workers_and_keeps_what_was_done(box):
    box.script("""
        import psutil, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        __import__("gc").disable()  # Python drops an interrupt that lands in JAX's callback for the collector.
        def slow(a):
            sign()
            time.sleep(600)
        quick = lambda a: a + 1
        with raises(KeyboardInterrupt):
            cf.compile_all([quick, slow], (x,), workers=1)
        assert not psutil.Process().children()
        went(cf.compile_all(quick, (x,)), "cached")
    """)
    parent = box.start()
    (worker,) = until(lambda: signers(box.home / "tracers"))
    assert os.getsid(worker) != os.getsid(parent.pid)
    parent.send_signal(signal.SIGINT)
    assert finished(parent).stderr == ""
    assert not psutil.pid_exists(worker)
