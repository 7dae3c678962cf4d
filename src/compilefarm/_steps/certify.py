"""The rule for publishing: a key may point to an executable from anywhere, if an isolated trace gives its program."""

from typing import NamedTuple

from .._jax.executable import CallingConvention, has_foreign_calls
from .._shipping import pickler
from .trace import essence_digest
from .values import Artifact, Certificate, Found


class CompiledHere(NamedTuple):
    """What the caller got from a trace of its own."""

    artifact: Artifact
    module: str  # The digest of the lowered module.
    convention: CallingConvention


def certified(certificate: Certificate, here: CompiledHere) -> Found | None:
    """What to publish, or None if the two traces differ. The user's objects in it are those that the worker saw."""
    if (certificate.module, certificate.essence) != (here.module, essence_digest(here.convention.essence())):
        return None
    convention = pickler.dumps([certificate.traced_half, here.convention.compiled_half()], known=())
    imports = certificate.imports if has_foreign_calls(here.artifact.program.header["custom_calls"]) else ()
    return Found(here.artifact._replace(convention=convention, imports=imports), certificate.evidence)
