"""Step 2: what the cache holds under a function key."""

from .._keys.dependencies import Checker
from .._reasons import Code, Fallback, Reason
from .._storage import functions, programs
from .._storage.entry import Entry
from .._storage.store import Store
from .values import Artifact, Evidence, Found, Keyed


def look_up(keyed: Keyed, store: Store, checker: Checker) -> Found | Reason | None:
    """A hit, or else why it misses if the key is known. Raises `Fallback` if the job is remembered to go local."""
    entry = functions.find(store, keyed.key, lambda dependencies: checker.broken(dependencies, keyed.objects))
    if not isinstance(entry, Entry):
        return Reason(Code.DEPENDENCY_CHANGED, entry) if entry else None
    header = entry.header
    if "local" in header:
        raise Fallback(Code.DOES_NOT_LOAD, header["local"].partition("(")[2][:-1])
    program = programs.find(store, header["program"])
    if program is None:
        return Reason(Code.EVICTED)
    artifact = Artifact(header["program"], program, entry.body(), tuple(header["imports"]))
    return Found(artifact, Evidence(header["dependencies"], seconds=header["seconds"]))
