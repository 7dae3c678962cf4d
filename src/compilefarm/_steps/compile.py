"""Step 4: a lowering's executable, from the cache by program key or else from XLA."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._jax.executable import CallingConvention
from .._jax.program import Lowering
from .._storage.programs import Supplier
from .._storage.store import Store
from .values import Artifact


class Compiled(NamedTuple):
    loaded: Any
    convention: CallingConvention
    artifact: Artifact | None  # None if the executable cannot be stored. Its convention is not pickled yet.
    was_cached: bool


def compile(lowering: Lowering, store: Store, label: str, before: Callable[[], None] = lambda: None) -> Compiled:
    """`before` is called if XLA is about to run, and may raise."""
    supplier = Supplier(store, label, before)
    loaded, convention = lowering.compile(supplier)
    return Compiled(loaded, convention, supplier.entry and Artifact(supplier.key, supplier.entry), supplier.was_cached)
