"""Step 6: make an artifact ready to call."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._jax.executable import Executable
from .._jax.signature import Signature
from .._shipping import pickler
from .._shipping.unpickling import UnpickleContext
from .._storage import programs
from .values import Artifact


class Loaded(NamedTuple):
    executable: Executable
    writes: list[Any]  # Those that its trace made, still to be replayed.


def load(
    artifact: Artifact, signature: Signature, known: Sequence[Any], may_make_classes: bool, out_tree: Any = None
) -> Loaded:
    """`known` are the job's objects. Raises `NeedsAClass` if the artifact holds a class and none may be made."""
    for module in artifact.imports:
        with contextlib.suppress(ImportError):  # The worker may only have looked for it.
            importlib.import_module(module)
    unpickled = pickler.loads(artifact.convention, UnpickleContext(may_make_classes=may_make_classes), known)
    convention, writes = unpickled if type(unpickled) is tuple else (unpickled, [])
    if out_tree is not None:
        convention = convention._replace(out_tree=out_tree)
    return Loaded(Executable(convention.load(programs.unpack(artifact.program)), convention, signature.tree), writes)
