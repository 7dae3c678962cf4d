"""Step 6: make an artifact ready to call."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._errors import is_out_of_memory, summary
from .._jax.executable import CallingConvention, Executable
from .._jax.signature import Signature
from .._reasons import Code, Fallback
from .._shipping import pickler
from .._shipping.unpickling import NeedsAClass, UnpickleContext
from .._storage import programs
from .values import Artifact


class Loaded(NamedTuple):
    executable: Executable
    writes: list[Any]  # Those that its trace made, still to be replayed.
    artifact: Artifact  # What is kept of it, for pickles and bundles.


def load(
    artifact: Artifact,
    signature: Signature,
    known: Sequence[Any],
    may_make_classes: bool,
    out_tree: Any = None,
    preloaded: Callable[[Any], Any] = lambda convention: None,
) -> Loaded:
    """`known` are the job's objects. Raises `Fallback`, or `NeedsAClass` if it holds a class and none may be made."""
    try:
        for module in artifact.imports:
            with contextlib.suppress(ImportError):  # The worker may only have looked for it.
                importlib.import_module(module)
        convention, writes = unpack(artifact.convention, known, may_make_classes)
        if out_tree is not None:
            convention = convention._replace(out_tree=out_tree)
        loaded = preloaded(convention) or convention.load(programs.unpack(artifact.program))
        return Loaded(Executable(loaded, convention, signature.tree), writes, artifact.to_keep())
    except NeedsAClass:
        raise
    except Exception as error:
        raise Fallback(Code.OUT_OF_MEMORY if is_out_of_memory(error) else Code.DOES_NOT_LOAD, summary(error)) from error


def unpack(data: bytes, known: Sequence[Any], may_make_classes: bool) -> tuple[CallingConvention, list[Any]]:
    """A calling convention, and the writes that were pickled with it."""
    found = pickler.loads(data, UnpickleContext(may_make_classes=may_make_classes), known)
    if type(found) is list:  # A worker traced it, and its caller compiled it.
        traced, writes = unpack(found[0], known, may_make_classes)
        return traced.joined(found[1]), writes
    return found if type(found) is tuple else (found, [])
