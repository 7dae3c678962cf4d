"""JAX, NumPy and SciPy."""

import importlib
import sys
from types import MappingProxyType
from typing import Any

import numpy as np

from .._reasons import Code, Fallback
from .rules import Rules, State

# Every job runs these, and they keep much that changes from trace to trace. Their settings are in the context. So only
# their code, their constants and their tables of code are compared with a worker's.
CORE = "jax jaxlib numpy ml_dtypes"

IMPURE = "numpy.ndarray.resize"  # It fails if the process holds a view of the array.
# These call the program's listeners.
REVEALING = "jax.monitoring:record_event jax.monitoring:record_event_duration_secs jax.monitoring:record_scalar"


class _NumPy:
    """Each setting is empty while it is as NumPy starts."""

    _BUFFER_SIZE = 8192
    _ERRORS: Any = MappingProxyType({"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"})
    _PRINTING = MappingProxyType(
        {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False, "floatmode": "maxprec"}
        | {"sign": "-", "nanstr": "nan", "infstr": "inf", "formatter": None}
    )

    @property
    def print_options(self) -> dict[str, Any]:
        """`jax.debug.print` captures them while tracing."""
        options = np.get_printoptions().items()
        return {name: value for name, value in options if self._PRINTING.get(name, value) != value}

    @print_options.setter
    def print_options(self, changed: dict[str, Any]) -> None:
        np.set_printoptions(**{**self._PRINTING, **changed})

    @property
    def errors(self) -> dict[str, Any]:
        changed = {name: how for name, how in np.geterr().items() if how != self._ERRORS[name]}
        if {"call", "log"} & {*changed.values()}:
            raise Fallback(Code.HANDLER, "a NumPy error callback")
        return changed

    @errors.setter
    def errors(self, changed: dict[str, Any]) -> None:
        np.seterr(**(self._ERRORS | changed))

    @property
    def buffer_size(self) -> int:
        """It decides the order in which some sums are rounded."""
        return np.getbufsize() * (np.getbufsize() != self._BUFFER_SIZE)

    @buffer_size.setter
    def buffer_size(self, changed: int) -> None:
        np.setbufsize(changed or self._BUFFER_SIZE)


class _SciPy:
    @property
    def errors(self) -> dict[str, str]:
        """What `scipy.special` does about each kind of error, where that is not the default."""
        get = getattr(sys.modules.get("scipy.special"), "geterr", dict)
        return {kind: how for kind, how in get().items() if how != ("raise" if kind == "memory" else "ignore")}

    @errors.setter
    def errors(self, changed: dict[str, str]) -> None:
        usual = {kind: "raise" if kind == "memory" else "ignore" for kind in self.errors}
        importlib.import_module("scipy.special").seterr(**(usual | changed))


numpy, scipy = _NumPy(), _SciPy()

RULES = Rules(
    reviewed=f"{CORE} opt_einsum scipy",
    # We replace those of the first two lines. `Path` is etils's where that is installed, and only names files.
    bookkeeping={
        "jax": """
            compile_or_get_cached _all_registries _cpp_pjit _get_fastpath_data _pjit_call_impl_python
            abstract_mesh get_backend
            Path epath epath_installed
        """
    },
    carried=tuple(
        State(__name__, path, True)
        for path in ("numpy.print_options", "numpy.errors", "numpy.buffer_size", "scipy.errors")
    ),
    pure=f"{CORE} scipy",
)
