"""What earlier releases stored still opens. `scripts/make_fixtures.py` wrote these files; they never change."""

import os
import pickle
import sys

import jax
import numpy as np
import pytest
from sandbox import ROOT

import compilefarm as cf
from compilefarm._cache import eviction
from compilefarm._cache.store import Store
from compilefarm._jax.executable import Wiring
from compilefarm._shipping import pickler

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


def check(step):
    result = step({"x": np.array([1, 2, 4], np.float32)}, 0.5, power=2)
    assert (result["y"].tolist(), result["rate"].item(), result["rate"].weak_type) == ([2, 5, 10], 1.5, True)


def test_cache_entries(monkeypatch):
    """Their executables are for one CPU, so this reads all of each entry but does not load it."""
    monkeypatch.setenv("COMPILEFARM_TRUST_CACHE", "1")
    store = Store(str(FIXTURES / "cache"))
    entries = [store.read(file.kind, os.path.basename(file.path)) for file in eviction.files(store.root)]
    assert {entry.header["kind"] for entry in entries} == set(eviction.KINDS)
    assert all(entry.header["name"] == "step" and entry.body() for entry in entries)
    programs = {entry.header["key"]: entry.header for entry in entries if entry.header["kind"] == "programs"}
    (ours,) = [
        e for e in entries if programs.get(e.header.get("program"), {}).get("target", {}).get("jax") == jax.__version__
    ] or [None]
    if ours:
        wiring = pickler.loads(ours.body())
        assert type(wiring) is Wiring and wiring.out_tree.num_leaves == 2


@pytest.mark.parametrize("version", ["0.10.2", "0.12.1"])
def test_bundles_on_their_jax_and_later_ones(version):
    if tuple(map(int, version.split("."))) > jax.__version_info__:
        pytest.skip("saved by a later JAX")
    check(cf.load(FIXTURES / f"jax-{version}.bundle")["step"])


def test_pickles():
    path = FIXTURES / f"python-{sys.version_info.major}.{sys.version_info.minor}.pickle"
    if not path.exists():
        pytest.skip("a pickle is for one version of Python")
    step = pickle.loads(path.read_bytes())
    check(step)
    step.clear_cache()
    check(step)
