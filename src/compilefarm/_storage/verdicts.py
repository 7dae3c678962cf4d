"""Settles, once in a process, which capabilities this JAX has. The probes' verdicts are kept in the cache."""

import threading
import warnings
from collections.abc import Callable

from .._digest import digest_parts
from .._fingerprint.target import builds
from .._jax import capabilities
from .entry import Entry
from .store import CacheOption, Store, resolve_folder

_KIND = "history"
_PROBES_VERSION = "4"  # Raise this when a probe changes, or the code that it tries.

_settling = threading.Lock()
_is_settled = False
_said: set[str] = set()


def settle(cache: CacheOption, warn: Callable[[str], None] = warnings.warn) -> None:
    """Call this before relying on a capability. On an untested JAX it may start the backend."""
    global _is_settled
    if _is_settled:
        return
    with _settling:
        if _is_settled:
            return
        if not capabilities.is_tested():
            store = Store(resolve_folder(cache))
            if entry := store.read(_KIND, _key()):
                store.touch(_KIND, _key())
                capabilities.note_failed_probes(entry.header["lost"])
            else:
                probe(store)
        _is_settled = True
    complain(warn)


def is_probing() -> bool:
    return _settling.locked()


def complain(warn: Callable[[str], None]) -> None:
    """Say what is lost, unless that has been said."""
    if (losses := capabilities.losses()) and losses not in _said:
        _said.add(losses)
        warn(losses)


def probe(store: Store) -> None:
    from .._jax import probes

    probes.run()
    lost = {name: reason for name in capabilities.ALL if (reason := capabilities.why_not(name))}
    if not capabilities.is_tested():
        store.write(_KIND, _key(), Entry.of({"name": "the capabilities of JAX", "lost": lost}))


def _key() -> str:
    return digest_parts(builds() | {"probes": _PROBES_VERSION})
