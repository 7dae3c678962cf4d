"""`--compilefarm`: `enable()` for the run, and one summary of it, however many processes xdist uses."""

import functools
from collections.abc import Generator
from typing import Any

import pytest

from .._api.enable import hook
from .._driver.tally import Tally
from .._errors import printable
from .._settings import settings
from .._storage.store import Store, resolve_folder

_MOST_LISTED = 10


class Summary:
    def __init__(self, config: pytest.Config, retrace: str, interpret: str | None) -> None:
        store = Store(resolve_folder(None))
        self._tally, patch = Tally(), pytest.MonkeyPatch()
        # Pytest can be run from a process that goes on afterwards.
        patch.setattr(hook, "tally", self._tally)
        config.add_cleanup(patch.undo)
        config.add_cleanup(functools.partial(hook.use, hook.store, hook.retrace, hook.interpret))
        hook.use(store, retrace, interpret or settings().interpret)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        outside, self._tally.test = self._tally.test, item.nodeid
        try:
            return (yield)
        finally:
            self._tally.test = outside

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        hook.finish()
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["compilefarm"] = self._tally.dump()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        # A process that crashed has no output, and one that stopped early is reported twice.
        if dumped := getattr(node, "workeroutput", {}).pop("compilefarm", None):
            self._tally.merge(dumped)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not config.option.collectonly:
            terminalreporter.write_sep("=", "tests that compile most")
            slow = [f"  {line}" for line in self._tally.slow_traces()]
            for line in [*self._tally.costliest_tests(_MOST_LISTED), *self._tally.headline(), *slow]:
                terminalreporter.write_line(printable(line))
