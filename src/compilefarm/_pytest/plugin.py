"""The entry point, which pytest loads for every suite. It imports nothing more until a suite asks for something.

It must load under whatever pytest a user has, so it uses no recent feature of pytest or pluggy.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .. import Farm, Function
    from .marked import Marked


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("compilefarm").addoption(
        "--compilefarm", action="store_true", help="cache every JAX compile, and list the tests that compile most"
    )
    parser.getgroup("compilefarm").addoption(
        "--compilefarm-retrace",
        choices=["always", "auto", "verify"],
        metavar="MODE",
        help="--compilefarm, where auto skips tracing on later runs and verify checks that it could (default: always)",
    )
    parser.getgroup("compilefarm").addoption(
        "--compilefarm-interpret",
        choices=["exact", "all", "never"],
        metavar="MODE",
        help="--compilefarm, where all interprets whatever it can, and so rounds differently (default: exact)",
    )
    parser.addini("compilefarm_cache", "the cache folder, relative to the ini file (default: COMPILEFARM_CACHE)")
    kind: Any = "int" if int(pytest.__version__.partition(".")[0]) >= 9 else None  # From 9 on, TOML keeps its types.
    parser.addini("compilefarm_workers", "at most this many, over all xdist processes", type=kind, default=None)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may compile as it is imported."""
    _set_up(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "precompile(function, spec, timeout=None, retrace='auto', salt=None): compile in the background from "
        "collection on. The `compiled` fixture is the result.",
    )
    _set_up(config, config.option)  # A plugin that a conftest loads is too late for the hook above.


def _set_up(config: pytest.Config, options: Any) -> None:
    retrace = getattr(options, "compilefarm_retrace", None)
    interpret = getattr(options, "compilefarm_interpret", None)
    caches_everything = retrace or interpret or getattr(options, "compilefarm", False)
    if folder := str(config.getini("compilefarm_cache")).strip():
        base = config.inipath.parent if config.inipath else config.invocation_params.dir
        patch = pytest.MonkeyPatch()
        patch.setenv("COMPILEFARM_CACHE", str(base / os.path.expanduser(folder)))
        config.add_cleanup(patch.undo)
    if caches_everything:
        _trace_here_if_covered(config)
    if caches_everything and not config.pluginmanager.has_plugin("compilefarm-summary"):
        from .summary import Summary

        config.pluginmanager.register(Summary(config, retrace or "always", interpret), "compilefarm-summary")


def _trace_here_if_covered(config: pytest.Config) -> None:
    """Coverage counts only the lines that run in this process."""
    from .._settings import settings

    try:
        retrace = settings().retrace
    except ValueError as error:
        raise pytest.UsageError(error) from error
    measure = getattr(sys.modules.get("coverage"), "Coverage", None)
    if retrace == "auto" and measure and measure.current():
        patch = pytest.MonkeyPatch()
        patch.setenv("COMPILEFARM_RETRACE", "always")
        config.add_cleanup(patch.undo)


def _marked(config: pytest.Config) -> Marked:
    from .marked import Marked

    _trace_here_if_covered(config)
    marked = config.pluginmanager.get_plugin("compilefarm-marked") or Marked(config)
    if not config.pluginmanager.is_registered(marked):
        config.pluginmanager.register(marked, "compilefarm-marked")
    return marked


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    option = session.config.option
    will_run = not (option.collectonly or getattr(option, "setuponly", False) or getattr(option, "setupplan", False))
    if will_run and (option.continue_on_collection_errors or not session.testsfailed):
        items = [item for item in session.items if item.get_closest_marker("precompile")]
        if items:
            _marked(session.config).work_ahead(items)


@pytest.fixture(scope="session")
def compile_farm(pytestconfig: pytest.Config) -> Farm:
    """One compilefarm.Farm for the whole test run."""
    return _marked(pytestconfig).farm


@pytest.fixture
def compiled(request: pytest.FixtureRequest) -> Function[..., Any]:
    """The compilefarm.Function that the test's `precompile` marker asks for."""
    return _marked(request.config).function_for(request.node)
