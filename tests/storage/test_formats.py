"""What earlier releases stored still opens. `scripts/make_fixtures.py` wrote these files; they never change."""

import functools
import os
import pickle
import sys
import tarfile
import threading

import jax
import numpy as np
import pytest
from sandbox import ROOT

import compilefarm as cf
from compilefarm import _format
from compilefarm._fingerprint import packages
from compilefarm._fingerprint.frozen import PickleGraph
from compilefarm._fingerprint.walk import fingerprint
from compilefarm._jax.executable import CallingConvention
from compilefarm._jax.signature import Static
from compilefarm._shipping import pickler
from compilefarm._storage import eviction
from compilefarm._storage.store import Store

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


def check(step):
    result = step({"x": np.array([1, 2, 4], np.float32)}, 0.5, power=2)
    assert (result["y"].tolist(), result["rate"].item(), result["rate"].weak_type) == ([2, 5, 10], 1.5, True)


@pytest.fixture
def entries(monkeypatch):
    """Their executables are for one CPU, so they are only read. The last test here makes some that must hit."""
    monkeypatch.setenv("COMPILEFARM_TRUST_CACHE", "1")
    store = Store(str(FIXTURES / "cache"))
    return [store.read(file.kind, os.path.basename(file.path)) for file in eviction.files(store.root)]


def test_cache_entries(entries):
    assert {entry.header["kind"] for entry in entries} == {"programs", "functions", "history"}
    assert all(entry.header["name"] == "step" and entry.body() for entry in entries)


@pytest.mark.skipif(jax.__version__ not in ("0.10.2", "0.12.1"), reason="the release stored none for this JAX")
def test_a_stored_calling_convention(entries):
    programs = {entry.header["key"]: entry.header for entry in entries if entry.header["kind"] == "programs"}
    functions = [entry for entry in entries if entry.header["kind"] == "functions"]
    (ours,) = [entry for entry in functions if programs[entry.header["program"]]["target"]["jax"] == jax.__version__]
    convention = pickler.loads(ours.body())
    assert type(convention) is CallingConvention and convention.out_tree.num_leaves == 2


@pytest.mark.parametrize("path", sorted(FIXTURES.parent.glob("*/*.bundle")), ids=lambda p: f"{p.parent.name}-{p.stem}")
@pytest.mark.slow
def test_bundles_on_their_jax_and_later_ones(path):
    if tuple(map(int, path.stem.removeprefix("jax-").split("."))) > jax.__version_info__:
        pytest.skip("saved by a later JAX")
    check(cf.load(path)["step"])


def test_pickles():
    path = FIXTURES / f"python-{sys.version_info.major}.{sys.version_info.minor}.pickle"
    if not path.exists():
        pytest.skip("a pickle is for one version of Python")
    step = pickle.loads(path.read_bytes())
    check(step)
    step.clear_cache()
    check(step)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_pickle_with_every_frozen_name_of_format_1():
    path = FIXTURES / f"names-python-{sys.version_info.major}.{sys.version_info.minor}.pickle"
    if not path.exists():
        pytest.skip("a pickle is for one version of Python")
    if (0, 11) <= jax.__version_info__ < (0, 12, 1):
        pytest.skip("saved by a later JAX")
    data = path.read_bytes()
    absent = {name for module, name in _format.PRESENT_NAMES if not (module.encode() in data and name.encode() in data)}
    assert absent == {
        "set_state",
        "fill_stand_in",
        "make_stand_in",
        "make_strided",
        "make_traceback",
        "RecordedTraceback",
        "Opaque",
        "Stack",
    }
    for function in pickle.loads(data):
        check(function)


def test_every_frozen_name_is_there_and_is_stored_as_it_was():
    assert len(_format.PRESENT_NAMES) == 47
    for stored in _format.PRESENT_NAMES:
        found = packages.lookup(*stored)
        assert packages.installed_name(found) == stored
        data = pickler.dumps(found)
        assert pickler.loads(data) is found
        assert found is packages.lookup or all(part.encode() in data for part in stored)


def test_a_fingerprint_is_what_the_release_made_it():
    """Stored pickles hold fingerprints, and refer to objects by their places in the walk."""
    shared, call = [1.5, "text"], functools.partial(max, {1, 2})
    value = {"static": Static(0, int, 3), "twice": (shared, shared), "lock": threading.Lock(), "call": call}
    assert fingerprint(PickleGraph(), {"value": value}).digest == "2bfe8ae29b4f08903553e20cc8407d8a"


FUNCTION_DIGESTS = {(3, 11): "6f86eb751fcd1ac535f70fc2d64845d1", (3, 12): "6588e2e9e17aece8213caabf6dc1f9c2"}


@pytest.mark.skipif(sys.version_info[:2] not in FUNCTION_DIGESTS, reason="no digest was kept for this bytecode")
def test_a_functions_fingerprint_is_what_the_release_made_it():
    space = {"__name__": "model"}
    exec("K = 2\nclass C:\n def k(self): return K\ndef f(a, c=C()): return a * c.k()", space)
    assert fingerprint(PickleGraph(), {"f": space["f"]}).digest == FUNCTION_DIGESTS[sys.version_info[:2]]


@pytest.mark.skipif(jax.__version__ not in ("0.10.2", "0.12.1"), reason="the release does not run on this JAX")
def test_what_the_release_stores_on_this_machine_hits(box):
    """Executables are for one CPU, so the fixture is the release's own source, which writes the files here."""
    with tarfile.open(FIXTURES / "release.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.2, Debian's, has no filters.
        archive.extractall(box.home / "release")
    box.script("""
        import pathlib, make_fixtures
        assert "release" in cf.__file__
        make_fixtures.main(pathlib.Path("."))
    """).run(PYTHONPATH=f"{box.home / 'release'}{os.pathsep}{box.environment()['PYTHONPATH']}")
    box.script("""
        import glob, pickle, xla_log
        from make_fixtures import SPEC, model
        jax.config.update("jax_traceback_in_locations_limit", 0)
        everything = model()["everything"]
        open("compilers", "w").close()
        functions = [cf.compile_all(everything, SPEC, cache="cache"), cf.load(glob.glob("*.bundle")[0])["step"]]
        functions += pickle.load(open(glob.glob("*.pickle")[0], "rb"))
        for function in functions:
            assert function(*SPEC.args, **SPEC.kwargs)["y"].tolist() == [2, 5, 10]
            print(*routes(function))
        assert not signers("compilers")
    """)
    assert box.run().stdout.split() == ["retraced", "cached", "cached", "cached"]
