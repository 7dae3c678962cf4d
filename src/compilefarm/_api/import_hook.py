"""Runs a call once a module has been imported, without importing it."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, call: Callable[[], None]) -> None:
    if sys.modules.get(name):
        call()
    else:
        sys.meta_path.insert(0, _Watcher(name, call))


class _Watcher:
    """A finder that waits for one module."""

    def __init__(self, name: str, call: Callable[[], None]) -> None:
        self._name, self._call = name, call
        self._is_finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True  # The import system holds its lock around each finder.
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._call()


class _Loader:
    """Stands in for a module's own loader until it runs, and leaves no trace of itself."""

    def __init__(self, loader: Any, afterwards: Callable[[], None]) -> None:
        self._loader, self._afterwards = loader, afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._afterwards()
