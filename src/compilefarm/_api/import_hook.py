"""Our two finders: one runs a call once a module has been imported, and one keeps our modules from being made twice."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, cast


def after_import(name: str, call: Callable[[], object]) -> None:
    if sys.modules.get(name):
        call()
    else:
        sys.meta_path.insert(0, _Watcher(name, call))


class _Watcher:
    """A finder that waits for one module, and for any of ours that is importing it, since the call may need that."""

    def __init__(self, name: str, call: Callable[[], object]) -> None:
        self._name, self._call = name, call
        self._is_finding, self._depth = False, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_finding or not (name == self._name or name.startswith("compilefarm.")):
            return None
        self._is_finding = True  # The import system holds its lock around each finder.
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._importing)  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth and sys.modules.get(self._name) and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._call()


class _Loader:
    """Stands in for a module's own loader until it runs, and leaves no trace of itself."""

    def __init__(self, loader: Any, around: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        with self._around():
            self._loader.exec_module(module)


class KeepOurModules:
    """pyfakefs and `mock.patch.dict(sys.modules)` drop what was imported during a test. Ours must not be made twice."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if target or not name.startswith("compilefarm."):
            return None
        parent, _, leaf = name.rpartition(".")
        if getattr(kept := vars(sys.modules[parent]).get(leaf), "__name__", "") == name:
            return ModuleSpec(name, cast(Any, self), loader_state=kept)
        # Pytest's own finder would rewrite it, through a test's mock of `open`.
        return PathFinder.find_spec(name, path)

    def create_module(self, spec: ModuleSpec) -> Any:
        return spec.loader_state

    def exec_module(self, module: Any) -> None:
        """It has been run already."""
