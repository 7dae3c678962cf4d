"""Compile JAX functions in parallel workers, and load them next time without tracing.

PYTEST_DONT_REWRITE, or pytest warns whenever this is imported before it, as it is under `compilefarm run`.
"""

import importlib as _importlib
import typing as _typing

from . import _process as _process

if _typing.TYPE_CHECKING:
    from ._api.bundle import load, save
    from ._api.enable import enable, summary
    from ._api.farm import Farm, compile_all
    from ._api.function import Function
    from ._api.jit import jit
    from ._api.spec import Spec
    from ._api.surprises import no_compile
    from ._driver.job import Report
    from ._errors import CompileError

__all__ = [
    "CompileError",
    "Farm",
    "Function",
    "Report",
    "Spec",
    "compile_all",
    "enable",
    "jit",
    "load",
    "no_compile",
    "save",
    "summary",
]

# Names load on first use, so that importing the package imports no JAX.
_HOMES = {
    "CompileError": "._errors",
    "Farm": "._api.farm",
    "Function": "._api.function",
    "Report": "._driver.job",
    "Spec": "._api.spec",
    "compile_all": "._api.farm",
    "enable": "._api.enable",
    "jit": "._api.jit",
    "load": "._api.bundle",
    "no_compile": "._api.surprises",
    "save": "._api.bundle",
    "summary": "._api.enable",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'compilefarm' has no attribute {name!r}")
        with _process.collector_paused():
            value = globals()[name] = getattr(_importlib.import_module(_HOMES[name], __name__), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
