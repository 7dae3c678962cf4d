"""What users can register with JAX that changes programs: rules for primitives, and compiler passes."""

import functools
import sys
from typing import Any

from jax.interpreters import ad, batching, mlir, partial_eval

from . import objects

_PASSES = "jax._src.xla_transform"
_WARMUP_OFFSET = 52  # Of `co_warmup` in Python 3.11's code object.


@functools.cache
def tables() -> dict[str, Any]:
    """The tables in which JAX's transformations and its lowering look a primitive's rules up."""
    found: dict[str, Any] = {}
    for function in ad.defjvp, batching.defvectorized, mlir.register_lowering, partial_eval.dce_jaxpr:
        for name, table in sorted(vars(sys.modules[function.__module__]).items()):
            if isinstance(table, dict) and name == "_platform_specific_lowerings":
                found |= {f"{name} {platform}": table[platform] for platform in ("cpu", "cuda", "rocm", "tpu")}
                found[name] = table
            elif isinstance(table, dict) and any(map(objects.is_primitive, table)):
                found[name] = table
    return found


def has_compiler_passes() -> bool:
    """Whether a pass may be registered. XLA cannot list them, so this asks whether one ever was."""
    module = vars(sys.modules[_PASSES]) if _PASSES in sys.modules else {}
    return any(_has_run(value.__code__) for name, value in module.items() if name.lstrip("_").startswith("register"))


def _has_run(code: Any) -> bool:
    """CPython counts how often code runs, in order to specialise it. A fresh copy shows the count at zero."""
    fresh = code.replace()
    if sys.version_info < (3, 12):
        import ctypes

        return ctypes.string_at(id(code) + _WARMUP_OFFSET, 2) != ctypes.string_at(id(fresh) + _WARMUP_OFFSET, 2)
    return bool(code._co_code_adaptive != fresh._co_code_adaptive)


def is_tracing_state(kind: type) -> bool:
    """Whether objects of this class hold JAX's options or its place in a trace, which the context covers."""
    return kind.__module__ == "jax._src.config" or kind.__module__.startswith("jax._src.core")
