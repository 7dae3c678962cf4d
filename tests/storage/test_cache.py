"""The cached route: what hits, what is said of a miss, and what the cache survives."""

import os
import pathlib
import shutil
import tempfile
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tracers
from checks import identical, routes, sign, signers, went, x
from sandbox import ROOT, finished

import compilefarm as cf
from compilefarm._fingerprint import graph, packages, snapshot, target
from compilefarm._jax import compiling, executable
from compilefarm._storage.entry import Entry
from compilefarm._storage.store import Store

SCALE = 2.0


def callee(a):
    return a + 1


def scaled(batch, n=1):
    return callee(batch) * SCALE


def reason(farm, spec=(x,), function=scaled, **options):
    return farm.compile_all(function, spec, **options).reports[0].reason


def entries(kind):
    return sorted(pathlib.Path("cache/v1", kind).glob("*/*"))


def test_a_miss_names_what_changed(farm, monkeypatch):
    assert reason(farm) == "it has not been built before"
    assert reason(farm) == ""
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert reason(farm) == "`test_cache.SCALE` changed"
    monkeypatch.setattr(callee, "__code__", (lambda a: a + 2).__code__.replace(co_qualname="callee"))
    assert reason(farm) == "the code or defaults of `callee` changed"
    assert reason(farm, (x[:2],)) == "argument `batch` changed from float32[3] to float32[2]"
    with jax.numpy_rank_promotion("warn"):
        assert reason(farm, (x[:2],)) == "jax_numpy_rank_promotion changed from 'allow' to 'warn'"
        assert reason(farm, (x[:2],), salt="s") == "the salt changed"
    for entry in entries("programs"):
        entry.unlink()
    with jax.numpy_rank_promotion("warn"):
        assert reason(farm, (x[:2],), salt="s") == "its entry is no longer in the cache"


@pytest.mark.parametrize("part", ["jaxlib", "the CPU"])
def test_an_entry_for_another_target_is_explained_and_never_reaches_xla(farm, monkeypatch, part):
    farm.compile_all(scaled, (x,))
    loads = []
    for module in executable, compiling:
        monkeypatch.setattr(module, "deserialize", lambda *arguments: loads.append(arguments))
    other = target.target() | {part: "another"}
    with monkeypatch.context() as patch:
        patch.setattr(target, "_target", lambda backend: other)
        function = cf.compile_all(scaled, (x,), workers=0)
    assert f"{part} changed from {target.target()[part]} to another" in function.reports[0].reason
    # Even under this target's key, the header keeps it out.
    for path in entries("programs"):
        entry = Entry.decode(path.read_bytes())
        path.write_bytes(Entry(entry.header | {"target": other}, entry.packed).encode())
    went(cf.compile_all(scaled, (x,), workers=0), "local")
    assert not loads


def test_switching_a_dependency_back_hits(farm, monkeypatch):
    def f(a):
        return a * int(os.environ.get("GAIN", "1")) * int(pathlib.Path("gain").read_text())

    seen = []
    for variable, file in [(2, 5), (3, 5), (3, 7), (2, 5), (3, 7), (3, 5)]:
        monkeypatch.setenv("GAIN", str(variable))
        pathlib.Path("gain").write_text(str(file))
        function = farm.compile_all(f, (x,))
        assert function(x)[0] == variable * file
        seen.append(function.reports[0].reason)
    assert seen[1:] == ["the environment variable GAIN changed", "the file gain changed", "", "", ""]
    assert not any(b'"2"' in path.read_bytes() for path in entries("functions"))


def test_a_read_behind_an_installed_cache_counts_for_every_job(box):
    box.write(
        "site-packages/knob.py", "import functools, os\n@functools.cache\ndef gain(): return int(os.environ['GAIN'])"
    )
    box.script("""
        sys.path.append("site-packages")
        import knob
        with cf.Farm(workers=1) as farm:
            for gain, route in (2, "worker"), (3, "worker"), (2, "cached"):
                os.environ["GAIN"] = str(gain)
                for k, function in enumerate(farm.compile_all([lambda a: a * knob.gain(), lambda a: a * knob.gain() + 1], (x,))):
                    assert (function(x)[0], routes(function)) == (gain + k, [route])
    """).run()


def test_installed_code_counts_by_its_record_and_those_that_it_requires(box):
    def install(name, version, text, requires=""):
        for old in box.home.glob(f"libs/{name}-*"):
            shutil.rmtree(old)
        box.write(f"libs/{name}/__init__.py", text)
        box.write(f"libs/{name}-{version}.dist-info/METADATA", f"Name: {name}\n{requires}\n\nRequires-Dist: jax")
        noise = f"../bin/{name},{time.time()},1\n{name}-{version}.dist-info/INSTALLER,{time.time()},1\n"
        box.write(f"libs/{name}-{version}.dist-info/RECORD", f"{noise}{name}/__init__.py,sha256={version},1\n")

    box.script("""
        sys.path.append("libs")
        import outer
        function = cf.compile_all(lambda a: a * outer.gain(), (x,))
        print(int(function(x)[0]), function.reports[0].reason)
    """)
    install("outer", 1, "import inner\ndef gain(): return inner.GAIN", "Requires-Dist: Inner>=1")
    for version, said in (2, "it has not been built before"), (2, ""), (3, "the package outer changed"):
        install("inner", version, f"GAIN = {version}")
        assert box.run().stdout == f"{version} {said}\n"
    box.write("libs/inner-3.dist-info/direct_url.json", '{"dir_info": {"editable": true}}')
    assert "editable" in box.run().stdout


def test_editing_one_of_100_functions_recompiles_one_and_a_script_finds_what_its_module_built(box):
    functions = "".join(f"def f{i}(a): return shared(a) + {i}\n" for i in range(100))
    source = f"""\
import collections, logging, jax, numpy as np, compilefarm as cf
log, Out = logging.getLogger(__name__), collections.namedtuple("Out", "value")
@jax.custom_jvp
def shared(a):
    log.debug("tracing")
    return Out(-a).value
shared.defjvps(lambda t, *_: t)
{functions}
def build():
    made = cf.compile_all({{f"f{{i}}": globals()[f"f{{i}}"] for i in range(100)}}, (np.ones(1),))
    print(*[name for name, function in made.items() if function.reports[0].route != "cached"])
if __name__ == "__main__":
    build()
"""
    box.write("train.py", source)
    assert len(box.run(python=["-c", "import train; train.build()"]).stdout.split()) == 100
    box.write("train.py", "# A comment.\n\n" + source.replace("+ 57\n", "+ 570\n") + "def unrelated(): pass")
    assert box.run(python=["train.py"]).stdout == "f57\n"


def test_packages_and_relative_imports(box):
    box.write("project/__init__.py", "")
    box.write("project/late/__init__.py", "")
    box.write("project/late/deep.py", "from ..early import K as J\nfrom .value import K")
    box.write("project/early.py", "K = 1")
    box.write(
        "project/model.py",
        """
        import project.early
        def f(a):
            from . import early
            import project.early as same
            from .late.deep import K
            return a * K * early.K * same.K * project.early.K
    """,
    )
    box.script("""
        from project.model import f
        function = cf.compile_all(f, (x,))
        print(int(function(x)[0]), *routes(function))
    """)
    for k, route in (2, "worker"), (2, "cached"), (3, "worker"):
        box.write("project/late/value.py", f"K = {k}")
        assert box.run().stdout == f"{k} {route}\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_jaxs_trace_caches_serve_nothing_stale(tmp_path, monkeypatch, workers):
    inner = jax.jit(scaled)

    def f(a):
        return jax.lax.scan(lambda carry, _: (inner(carry), None), a, length=1)[0]

    jax.jit(f)(x)
    with cf.Farm(workers=workers, cache=tmp_path / "cache") as farm:
        for scale in 3.0, 4.0:
            monkeypatch.setitem(globals(), "SCALE", scale)
            function = farm.compile_all(f, (x,))
            assert (function(x)[0], routes(function)) == (2 * scale, ["worker" if workers else "local"])


def test_jobs_traced_here_share_their_inner_traces_as_under_jit(tmp_path, capsys):
    inner = jax.jit(lambda a: print("traced") or a * 2)
    functions = cf.compile_all([lambda a: inner(a) + 1, lambda a: inner(a) - 1], (x,), workers=0, cache=tmp_path)
    assert capsys.readouterr().out == "traced\n"
    assert [(f(x)[0], *routes(f)) for f in functions] == [(2 * x[0] + 1, "local"), (2 * x[0] - 1, "local")]


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"retrace": "always"}, {"retrace": "verify"}], ids=str)
def test_no_route_reuses_an_inner_trace_that_an_earlier_job_has_outdated(tmp_path, options):
    settings = {}
    inner = jax.jit(lambda a: a * settings["gain"])

    def first(a):
        result = inner(a)
        settings["gain"] += 1
        return result

    def second(a):
        return inner(a) + settings["gain"]

    for _ in "cold", "warm":
        settings["gain"] = 2.0
        functions = cf.compile_all([first, second], (np.float32(1),), cache=tmp_path, **options)
        assert ([f(np.float32(1)) for f in functions], settings) == ([2, 6], {"gain": 3})


def test_one_job_asked_for_many_times_is_served_here_each_time(tmp_path):
    functions = cf.compile_all([scaled] * 6, (x,), workers=0, cache=tmp_path)
    identical([f(x) for f in functions], [jax.jit(lambda a: scaled(a))(x)] * 6)
    assert sorted(route for f in functions for route in routes(f)) == ["local", *["retraced"] * 5]


@pytest.mark.parametrize("size", [1, 5000])
def test_salt_and_retrace_for_what_no_key_sees(farm, size):
    def f(a):
        return a[0] * np.full(size, tracers.now(), np.float32)

    first = farm.compile_all(f, (x,))(x)[0]
    again = farm.compile_all(f, (x,))
    assert (again(x)[0], routes(again)) == (first, ["cached"])
    assert farm.compile_all(f, (x,), salt="again")(x)[0] != first
    assert farm.compile_all(f, (x,), retrace="always")(x)[0] != first
    with pytest.raises(cf.CompileError, match="another program"):
        farm.compile_all(f, (x,), retrace="verify")


def test_verifying_and_always_retracing_compile_nothing_twice(farm):
    def f(a):
        sign()
        return a[0] * np.arange(5000.0)

    taken = [routes(farm.compile_all(f, (x,), retrace=mode)) for mode in ("verify", "verify", "always", "auto")]
    assert taken == [["worker"], ["cached"], ["retraced"], ["cached"]]
    assert signers().count(os.getpid()) == 3


def test_an_executable_that_does_not_load_is_remembered(farm):
    def nested(a, depth=40):
        sign()
        return jax.lax.cond(a[0] > 0, lambda b: nested(b + 1, depth - 1), jnp.cos, a) if depth else a

    for _ in range(2):  # The second request may ask a worker, which finds that the program is marked.
        assert farm.compile_all(nested, (x,))(x)[0] == 41
    os.remove("tracers")
    again = farm.compile_all(nested, (x,))
    assert again(x)[0] == 41 and any(why in again.reports[0].reason for why in ("does not load", "cannot serialize"))
    assert set(signers()) == {os.getpid()}


@pytest.mark.parametrize("kind", ["programs", "functions", "history"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]]
)
def test_damage_heals(farm, kind, damage):
    farm.compile_all(scaled, (x,))
    (path,) = entries(kind)
    path.write_bytes(damage(path.read_bytes()))
    function = farm.compile_all(scaled, (x,))
    identical(function(x), jax.jit(lambda a: scaled(a))(x))
    went(function, {"programs": "worker", "functions": "retraced", "history": "cached"}[kind])
    went(farm.compile_all(scaled, (x,)), "cached")


def test_damage_to_a_page_of_installed_state_heals(box):
    box.script("went(cf.compile_all(lambda a: a + 1, (x,)), sys.argv[1])").run("worker")
    for path in box.entries("state"):
        path.write_bytes(path.read_bytes()[:-1])
    box.run("retraced"), box.run("cached")


def test_processes_share_the_work_and_compile_each_program_once(box):
    box.script("""
        functions = cf.compile_all([lambda a, k=k: sign() or a * k for k in range(2, 12)], (x,), workers=1)
        assert [function(x)[0] for function in functions] == list(range(2, 12))
        for function in functions:
            print(function.reports[0].route, function.reports[0].reason)
    """)
    said = [line for process in [box.start() for _ in range(3)] for line in finished(process).stdout.splitlines()]
    assert sorted(line.split()[0] for line in said) == ["cached"] * 20 + ["worker"] * 10, said
    assert len(signers(box.home / "tracers")) == 10


def test_the_cap_holds_when_compile_all_returns(farm, monkeypatch):
    monkeypatch.setenv("COMPILEFARM_CACHE_SIZE", "30kB")
    functions = farm.compile_all([lambda a, k=k: a * k for k in range(12)], (x,))
    assert [(function(x)[0], *routes(function)) for function in functions] == [(k, "worker") for k in range(12)]
    assert 0 < sum(path.stat().st_size for path in pathlib.Path("cache").rglob("*") if path.is_file()) <= 30_000


def test_a_disk_that_takes_no_more_warns_and_still_serves_hits(box):
    box.script("""
        import resource, signal
        went(cf.compile_all(jnp.sin, (x,)), "worker")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with warns(UserWarning, match="cannot write to the cache"):
            sine, cosine = cf.compile_all([jnp.sin, jnp.cos], (x,))
        assert routes(sine) + routes(cosine) == ["cached", "worker"]
        identical(cosine(x), jnp.cos(x))
    """).run()
    assert not list(box.cache.rglob("*.tmp"))


def test_a_read_only_cache_serves_another_user(box):
    with tempfile.TemporaryDirectory() as folder:
        box.script("""
            import subprocess, warnings
            went(cf.compile_all(jnp.sin, (x,)), "worker")
            went(cf.compile_all(jnp.tan, (x,), workers=0), "local")
            subprocess.run(["chmod", "-R", "a+rX,a-w", os.environ["COMPILEFARM_CACHE"]], check=True)
            if os.geteuid() == 0:
                os.seteuid(12345)
            with warnings.catch_warnings(action="error"):
                went(cf.compile_all(jnp.sin, (x,)), "cached")
            with warns(UserWarning, match="Permission denied"):
                went(cf.compile_all(jnp.cos, (x,), workers=0), "local")
        """).run(COMPILEFARM_CACHE=folder)


def test_a_file_in_the_caches_place_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not using the cache at .*file"):
        went(cf.compile_all(scaled, (x,), cache=tmp_path / "file", workers=0), "local")


def test_a_hit_lists_no_folder_and_takes_no_lock(farm, monkeypatch):
    farm.compile_all(scaled, (x,))
    for owner, name in (os, "scandir"), (os, "listdir"), (Store, "lock"), (Store, "write"):
        monkeypatch.setattr(owner, name, None)
    function = farm.compile_all(scaled, (x,))
    monkeypatch.undo()
    went(function, "cached")


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[::2, ::3], jnp.asarray])
def test_a_captured_array_is_hashed_in_place_and_once_a_batch(monkeypatch, view):
    weights, hashed, original = view(np.ones((4000, 4000), np.float32)), [], graph.Graph._array
    monkeypatch.setattr(graph.Graph, "_array", lambda *args: hashed.append(args[2].size) or original(*args))
    observer = snapshot.Observer(snapshot.Context.current())
    functions = [jax.jit(lambda k=k: weights[k]) for k in range(5)]
    packages.identity("jax"), packages.identity("numpy")
    tracemalloc.start()
    for function in functions:
        observer.snapshot(function, snapshot.Signature.of(function, (), {})[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert hashed.count(weights.size) == 1
    assert peak < weights.nbytes / 3


def test_a_short_soak(box):
    result = box.run("--rounds", 8, "--seed", 1, python=[str(ROOT / "scripts" / "soak.py")])
    assert "0 wrong answers, 0 hangs" in result.stdout
