"""State that lives in installed code, and the ways in which code comes to be installed."""

import functools
import subprocess
import zipfile

import pytest
from checks import went, x

import compilefarm as cf

# Each sets something to the number on the command line, and defines `f`.
CONFIGURED = {
    "gin": """
        import gin
        @gin.configurable
        def gain(k=1): return k
        if K > 1: gin.bind_parameter("gain.k", K)
        def f(a): return a * gain()
    """,
    "a derivative rule": """
        from jax.interpreters import ad
        if K > 1: ad.primitive_jvps[jax.lax.neg_p] = lambda primals, tangents: (primals[0], tangents[0] * K)
        f = jax.grad(lambda a: abs(jax.lax.neg(a)).sum())
    """,
    "a module that escapes": """
        if K > 1: jax.nn.relu = lambda a: a * K
        def f(a, name="relu"): return getattr(jax.nn, name)(a)
    """,
    "a zip": """
        sys.path.append(f"{K}.zip")
        def f(a):
            import zipped
            return a * zipped.K
    """,
    "an import hook": """
        import importlib.machinery
        class Hook:
            def find_spec(self, name, *_): return importlib.machinery.ModuleSpec(name, self) if name == "made" else None
            def create_module(self, spec): pass
            def exec_module(self, module): module.K = K
        sys.meta_path.insert(0, Hook())
        def f(a):
            import made
            return a * made.K
    """,
    "a namespace package that is partly the user's": """
        open("mine/space/part.py", "w").write(f"def gain(): return {K}")
        sys.path += ["site-packages", "mine"]
        import space.other, space.part
        def f(a): return a * space.part.gain() * space.other.ONE
    """,
    "a requirement with no RECORD": """
        open("site-packages/low.py", "w").write(f"K = {K}")
        sys.path.append("site-packages")
        import high
        def f(a): return a * high.K
    """,
}


@pytest.mark.parametrize("name", CONFIGURED)
def test_the_answer_follows_it(box, name):
    for k in 1, 2:
        with zipfile.ZipFile(box.home / f"{k}.zip", "w") as archive:
            archive.writestr("zipped.py", f"K = {k}")
    box.write("mine/space/part.py", ""), box.write("site-packages/space/other.py", "ONE = 1")
    box.write("site-packages/high.py", "from low import K")
    for module, requires in ("high", "low"), ("low", ""):
        box.write(f"site-packages/{module}-1.egg-info/PKG-INFO", f"Name: {module}\nVersion: 1")
        box.write(f"site-packages/{module}-1.egg-info/top_level.txt", module)
        box.write(f"site-packages/{module}-1.egg-info/requires.txt", requires)
    box.script("K = int(sys.argv[1])", CONFIGURED[name], "assert cf.compile_all(f, (x,))(x)[0] == K")
    box.run(1), box.run(2)


def test_a_policy_holds_inside_another_function(farm):
    for options, route in ({"salt": "a"}, "worker"), ({"salt": "a"}, "cached"), ({"salt": "b"}, "retraced"):
        inner = cf.jit(lambda a: a * 2, **options)
        went(farm.compile_all(lambda a, inner=inner: inner(a) + 1, (x,)), route)
    assert farm.compile_all(cf.jit(abs, retrace="always"), (x,)).reports[0].code == "retrace_always"


def test_the_environment_overrides_retrace(farm, monkeypatch):
    monkeypatch.setenv("COMPILEFARM_RETRACE", "always")
    assert farm.compile_all(abs, (x,)).reports[0].code == "retrace_always"
    monkeypatch.setenv("COMPILEFARM_RETRACE", "never")
    with pytest.raises(ValueError, match="COMPILEFARM_RETRACE: 'never' is not a choice"):
        farm.compile_all(abs, (x,))


def test_clearing_jaxs_caches_clears_a_function(box):
    box.script("""
        held = [2]
        function = cf.jit(lambda a: a * held[0])
        assert function(x)[0] == 2
        held[0] = 3
        jax.clear_caches()
        assert function(x)[0] == 3
    """).run()


def test_a_program_that_a_cache_hides_is_not_forgotten(farm):
    gain = functools.cache(lambda: int(subprocess.check_output(["echo", "2"])))
    reports = farm.compile_all(lambda a: a * gain(), [(x,), (x[:1],), (x[:2],)]).reports
    assert "cached" not in [report.route for report in reports] and reports[0].code == "unrepeatable"


def test_what_a_report_serializes_loads_elsewhere(box):
    box.script("""
        import pickle
        from jax.experimental import serialize_executable as serial
        if sys.argv[1] == "load":
            assert serial.deserialize_and_load(*pickle.load(open("saved", "rb")))(x)[0] == 2
        else:
            pickle.dump(serial.serialize(cf.compile_all(lambda a: a + 1, (x,)).reports[0].compiled), open("saved", "wb"))
    """)
    box.run("save"), box.run("load")


def test_a_live_export_is_cached(box):
    box.script("""
        exported = jax.export.export(jax.jit(lambda a: (a * a).sum()))(x)
        function = cf.compile_all(jax.grad(exported.call), (x,))
        assert function(x).tolist() == [2, 4, 6]
        went(function, sys.argv[1])
    """)
    box.run("worker", PYTHONHASHSEED="1"), box.run("cached", PYTHONHASHSEED="2")


def test_a_package_that_is_installed_and_then_edited_while_the_process_runs(box):
    box.script("""
        import importlib, pathlib
        from clusters import install
        site, text = pathlib.Path("site-packages").absolute(), "def gain(a): return a * {}"
        for name in "kept", "edited":
            install(site, name, "1", text.format(2))
        sys.path.append(str(site))
        import edited, kept
        (site / "edited.py").write_text(text.format(3))

        def ask(module, *route):
            function = cf.compile_all(lambda a, gain=module.gain: gain(a), (x,))
            went(function, *route)
            return function(x)[0]

        assert (ask(kept, "worker"), ask(edited, "local", "retraced")) == (2, 2)
        importlib.reload(edited)
        assert ask(edited, "cached") == 3  # What the worker built was true of the new text.
    """).run()


def test_a_patch_that_a_failed_job_leaves_in_its_worker_is_seen_by_jaxs_own_next_job(box):
    box.script("""
        import tracers
        from jax._src.lax import lax as inner
        caller = os.getpid()

        def patches(a):
            if tracers.pid() != caller:
                inner.sin_p = inner.cos_p if len(a) == 1 else inner.sin_p
                raise ValueError("only in a worker")
            return a

        with cf.Farm(workers=1) as farm:
            for array in x, x[:1]:  # The first failure imports what the second needs.
                went(farm.compile_all(jax.lax.sin, (array,)), "worker")
                assert "only in a worker" in farm.compile_all(patches, (array,)).reports[0].reason
            assert np.array_equal(farm.compile_all(jax.lax.sin, (x[:2],))(x[:2]), jax.lax.sin(x[:2]))
    """).run()


def test_the_init_that_a_protocols_subclass_copies_does_not_count(box):
    box.script("""
        import pathlib
        from clusters import install
        site = pathlib.Path("site-packages").absolute()
        text = "import typing\\nclass Scales(typing.Protocol): pass\\nclass Base:\\n    def __init__(self): pass\\n"
        text += "class Gain(Scales, Base):\\n    by = 2\\ndef f(a): return a * Gain.by"
        install(site, "gains", "1", text)
        sys.path.append(str(site))
        import gains
        gains.Gain()
        assert "__init__" in vars(gains.Gain)
        went(cf.compile_all(gains.f, (x,)), "worker")
        gains.Gain.__init__ = lambda self: None
        assert "`gains.Gain` is not as a worker has it" in cf.compile_all(gains.f, (x,)).reports[0].reason
    """).run()


def test_what_unittest_and_typing_extensions_leave_behind_does_not_count(box):
    box.script("""
        import pathlib, typing, typing_extensions
        from clusters import install
        site = pathlib.Path("site-packages").absolute()
        text = "import unittest\\nclass Case(unittest.TestCase):\\n    gain = 2\\ndef f(a): return a * Case.gain"
        install(site, "suite", "1", text)
        sys.path.append(str(site))
        import suite
        suite.Case.doClassCleanups()
        went(cf.compile_all(suite.f, (x,)), "worker")

        def generic(a):
            return a * len(typing.Sequence[typing.TypeVar("T")].__parameters__)

        went(cf.compile_all(generic, (x,)), "worker")
    """).run()
