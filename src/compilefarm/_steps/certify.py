"""A key may point to an executable from anywhere, if an isolated trace gives all that the caller's trace gave."""

from typing import NamedTuple

from .._jax.executable import CallingConvention, has_foreign_calls
from .._reasons import Code, Fallback
from .._shipping import pickler
from .values import Artifact, Certificate


class CompiledHere(NamedTuple):
    """What the caller got from a trace of its own."""

    artifact: Artifact
    module: str  # The digest of the lowered module.
    convention: CallingConvention  # Only its compiled half.
    outline: frozenset[str]


def certified(certificate: Certificate, here: CompiledHere) -> Artifact:
    """Raises `Fallback` if the two traces differ. The user's objects in the result are those that the worker saw."""
    if certificate.module != here.module:
        raise Fallback(Code.TRACES_DIFFER, "its program")
    # The caller's outline may hold more, since its callbacks may have run and written.
    if unmatched := certificate.outline - here.outline:
        raise Fallback(Code.TRACES_DIFFER, min(unmatched).partition(":")[0])
    convention = pickler.dumps([certificate.traced_half, here.convention], known=())
    imports = certificate.imports if has_foreign_calls(here.artifact.program.header["custom_calls"]) else ()
    return here.artifact._replace(convention=convention, imports=imports)
