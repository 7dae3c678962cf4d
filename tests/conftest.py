import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from sandbox import Sandbox

import compilefarm as cf

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytest.register_assert_rewrite("checks")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it, as would our children.


def pytest_collection_modifyitems(items):
    """The quick tier leaves out the tests that start interpreters or servers of their own, or import large libraries."""
    files = {"test_libraries.py", "test_workers.py", "test_background.py", "test_progress.py"}
    for item in items:
        fixtures = {"box", "runs", "results", "report", "pytester", "saboteur", "home", "team"}
        if fixtures & set(item.fixturenames) or item.path.name in files:
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("COMPILEFARM_")]:
            patch.delenv(name)
        patch.setenv("COMPILEFARM_CACHE", str(tmp_path_factory.mktemp("shared") / "cache"))
        patch.setenv("COMPILEFARM_TRUST", "tracers,saboteur,sandbox,psutil")
        yield


@pytest.fixture
def box(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture(scope="session")
def shared_farm(private_cache):
    with cf.Farm(workers=2) as farm:
        yield farm


@pytest.fixture
def farm(shared_farm, tmp_path, monkeypatch):
    """Real workers that stay between tests, with an empty cache and working folder for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPILEFARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shared_farm, "_cache", str(tmp_path / "cache"))
    return shared_farm
