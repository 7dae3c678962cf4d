"""A change in JAX's private parts costs one capability, and never an answer."""

import json
import re
import sys

import jax
import numpy as np
import pytest
from checks import identical, routes, went, x
from sandbox import Sandbox

from compilefarm._jax import capabilities, private

OWNERS = {name: capability for capability, names in private.NAMES.items() for name in names}
# What each part of the program below needs in order to take its fastest route.
NEEDS = {
    "hit": {"signature", "context", "load"},
    "hit with a class": {"signature", "context", "load", "user_pytrees"},
    "fast call": {"signature", "context", "fast_call"},
    "pickle": {"signature", "context", "load", "jit_hook"},
    "bundle": {"signature", "context", "load", "export"},
    "enable": {"program_cache"},
}
PROGRAM = """
    import dataclasses, json, pickle, traceback, warnings, xla_log
    from compilefarm._api import bundle, enable, pickling, request
    from compilefarm._jax import capabilities, private, probes
    from compilefarm._jax.signature import Signature

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        value: jax.Array
    def double(a): return a * 2
    def boxed(box): return Box(box.value * 2)
    def right(answer): assert jax.tree.leaves(answer)[0].tolist() == [2, 4, 6]

    def served():
        function, with_class = cf.compile_all([double, boxed], [(x,), (Box(x),)])
        right(function(x)), right(with_class(Box(x)))
        with warnings.catch_warnings(action="ignore"), jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)):
            right(cf.jit(lambda a: jax.lax.with_sharding_constraint(a, jax.P("i")) * 2)(x))
        found = {"hit": routes(function) == ["cached"], "hit with a class": routes(with_class) == ["cached"]}
        looks, of = [], Signature.of
        Signature.of = lambda *args: looks.append(1) or of(*args)
        right(function(x))
        Signature.of, found["fast call"] = of, found["hit"] and not looks
        trips = {
            "pickle": lambda: pickle.loads(pickle.dumps(function)),
            "bundle": lambda: cf.save({"f": function}, "f.bundle") or cf.load("f.bundle")["f"],
        }
        for name, trip in trips.items():
            try:
                again = trip()
            except (pickle.PicklingError, RuntimeError) as error:
                assert "lacks" in str(error)
                found[name] = False
            else:
                found[name] = routes(again) == ["cached"]
                right(again(x))
        cf.enable()
        before = len(signers("compilers"))
        right(jax.jit(lambda a: a * 2)(x))
        return found | {"enable": len(signers("compilers")) == before}

    def spoil(name, how):
        vars(private).pop(name, None)
        table = next(table for table in private.NAMES.values() if name in table)
        if how == "gone":
            table[name] = table[name].replace(":", ":renamed_")
            return
        real = getattr(private, name)
        def altered(*args, **kwargs): raise TypeError("it has changed")
        if "(" in table[name]:
            altered.__wrapped__ = real
        setattr(private, name, altered)
        capabilities.TESTED = ("0.0.1",)
        if name in ("compile_or_get_cached", "registries", "execute"):  # JAX still has it, but no longer looks there.
            setattr(private, name, real)
            private.replace = lambda *args, replace=private.replace: args[0] == name or replace(*args)

    for number, (name, how) in enumerate(json.loads(sys.argv[1])):
        if os.fork():
            os.wait()
            continue
        try:
            from compilefarm._storage import verdicts
            verdicts._PROBES_VERSION = str(number)
            if name:
                spoil(name, how)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = served()
            lost = [name for name in capabilities.ALL if capabilities.why_not(name)]
            result = {"served": found, "lost": lost, "warnings": [str(warning.message) for warning in caught]}
        except BaseException:
            result = traceback.format_exc()
        print(json.dumps(result), flush=True)
        os._exit(0)
"""
CASES = [(name, how) for name in OWNERS for how in ("gone", "altered")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each case runs in a fork of one process that has imported JAX. The first fills the cache."""
    box = Sandbox(tmp_path_factory.mktemp("capabilities")).script(PROGRAM)
    lines = box.run(json.dumps([["", ""], *CASES])).stdout.splitlines()
    return dict(zip(CASES, map(json.loads, lines[1:]), strict=True))


def built_on(capability):
    above = [name for name, other in capabilities.ALL.items() if capability in other.built_on]
    return {capability}.union(*map(built_on, above))


@pytest.mark.xdist_group("capabilities")
@pytest.mark.parametrize(("name", "how"), CASES)
def test_a_private_name_costs_only_its_capability(results, name, how):
    result, lost = results[name, how], built_on(OWNERS[name])
    assert isinstance(result, dict), result
    assert set(result["lost"]) == lost
    assert result["served"] == {part: not needs & lost for part, needs in NEEDS.items()}
    assert len(result["warnings"]) == 1, result["warnings"]
    warning = result["warnings"][0]
    assert set(re.findall(r"[:;] (\w+) \(", warning)) == lost


def test_a_parameter_that_we_do_not_know_loses_the_capability(monkeypatch):
    monkeypatch.setattr(private, "make_jit", lambda fun, jit_info, optional=1: None)
    assert private.fault("make_jit") is None
    monkeypatch.setattr(private, "make_jit", lambda fun, mode, jit_info: None)
    assert private.fault("make_jit") == "jax._src.pjit._cpp_pjit takes (fun, mode, jit_info)"


def test_an_untested_jax_is_probed_once_and_serves_in_silence(box):
    box.script("""
        from compilefarm._jax import capabilities
        capabilities.TESTED = ()
        function = cf.jit(lambda a: a * 2)
        with jax.numpy_rank_promotion("raise"):
            jax.eval_shape(function, x)
        print(function(x)[0], *routes(function), "compilefarm._jax.probes" in sys.modules)
    """)
    runs = [box.run() for _ in range(2)]
    assert [(run.stdout, run.stderr) for run in runs] == [("2.0 worker True\n", ""), ("2.0 cached False\n", "")]


def test_doctor(box):
    doctor = ["-m", "compilefarm", "doctor"]
    found = json.loads(box.run("--json", python=doctor).stdout)
    assert (found["jax"], found["target"]["jax"]) == (jax.__version__, jax.__version__)
    assert found["cache"]["folder"] == str(box.cache)
    assert found["capabilities"] == {name: {"ok": True, "reason": None} for name in capabilities.ALL}
    box.script("""
        from compilefarm._cli import main
        from compilefarm._jax import private
        private.NAMES["fast_call"]["fastpath_data"] = "jax._src.pjit:_gone"
        sys.exit(main(["doctor"]))
    """)
    lines = [line.split() for line in box.run(status=1).stdout.splitlines() if "LOST" in line]
    assert lines[0][:6] == ["fast_call", "LOST:", "it", "has", "no", "jax._src.pjit._gone,"]


def test_an_option_that_we_do_not_know_is_in_the_key(box):
    box.script("""
        from jax._src import config
        option = config.int_state("jax_cpu_dump_logging_guard", 0, "")
        for value in 2, 3, 2:
            with option(value):
                print(cf.compile_all(jnp.sin, (x,)).reports[0].reason)
    """)
    assert box.run().stdout.splitlines()[1:] == ["jax_cpu_dump_logging_guard changed from 2 to 3", ""]


@pytest.mark.skipif(not hasattr(jax.config, "jax_cpu_flush_subnormals"), reason="this JAX has no such option")
def test_flushing_subnormals_counts(farm):
    def f(a):
        return a * np.float32(1e-30) * a

    tiny, answers = x * np.float32(1e-5), []
    for flush, route in (True, "worker"), (False, "worker"), (True, "cached"):
        with jax._src.config.cpu_flush_subnormals(flush):
            function = farm.compile_all(f, (tiny,))
            identical(function(tiny), jax.jit(lambda a: f(a))(tiny))
            answers.append(bool(function(tiny)[0]))
        assert routes(function) == [route]
    assert answers == [False, True, False]


LAZY = """
    import dataclasses, typing, equinox as eqx
    if typing.TYPE_CHECKING:
        from elsewhere import Hidden
    def forbidden(): sign("evaluated")
    @dataclasses.dataclass
    class Settings:
        gain: float
        other: Hidden | None = None
    class Scale(eqx.Module):
        gain: jax.Array
        def __call__(self, a: Hidden) -> Hidden: return a * self.gain
    class Bare:
        size: forbidden()
    def helper(a: Hidden, b: forbidden() = Bare) -> list[Hidden]: return a * Settings(2.0).gain
    def f(scale: Scale, a: jax.Array): return scale(helper(a))
    function = cf.compile_all(f, (Scale(x), x))
    went(function, sys.argv[1])
    assert function(Scale(x), x).tolist() == [2, 8, 18] and not signers("evaluated")
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_annotations_are_never_evaluated_for_a_key(box):
    box.script(LAZY).run("worker"), box.run("cached")


def test_annotations_that_were_computed_and_then_edited_are_seen(farm):
    def helper(value: 2): ...

    def f(a):
        return a * helper.__annotations__["value"]

    went(farm.compile_all(f, (x,)), "worker")
    helper.__annotations__["value"] = 3
    assert farm.compile_all(f, (x,))(x)[0] == 3
