"""Step 5: point a function key at an artifact. An isolated trace of the function must have given its program."""

from .._reasons import Reason
from .._storage import functions
from .._storage.entry import Entry
from .._storage.store import Store
from .values import Evidence, Found


def publish(key: str, label: str, found: Found, store: Store) -> None:
    artifact, evidence = found
    header = {
        "name": label,
        "program": artifact.program_key,
        "dependencies": evidence.dependencies,
        "imports": artifact.imports,
        "seconds": evidence.seconds,
    }
    functions.add(store, key, Entry.of(header, artifact.convention))


def publish_refusal(key: str, label: str, reason: Reason, evidence: Evidence, store: Store) -> None:
    """Have the job go local at once while the same dependencies hold."""
    functions.add(store, key, Entry.of({"name": label, "dependencies": evidence.dependencies, "local": str(reason)}))
