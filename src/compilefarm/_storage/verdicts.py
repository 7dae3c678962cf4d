"""Settles, once in a process, which capabilities this JAX has. The probes' verdicts are kept in the cache."""

import platform
import threading
import warnings
from collections.abc import Callable

from .._digest import digest_parts
from .._fingerprint.target import builds
from .._jax import capabilities
from .entry import Entry
from .store import CacheOption, Store, resolve_folder

_KIND = "history"
_PROBES_VERSION = "5"  # Raise this when a probe changes, or the code that it tries.

_settling = threading.Lock()
_is_settled = _has_tried_the_rules = False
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
            if entry := store.read(_KIND, _key("JAX")):
                store.touch(_KIND, _key("JAX"))
                capabilities.note_failed_probes(entry.header["lost"])
            else:
                probe(store)
        _is_settled = True
    complain(warn)


def interpreter_is_exact(store: Store, warn: Callable[[str], None]) -> bool:
    """Call this once `settle` has returned. It costs a compile, so it waits for the first program that needs it."""
    global _has_tried_the_rules
    if not _has_tried_the_rules:
        with _settling:
            if not (capabilities.is_tested() and platform.machine() in capabilities.TESTED_CPUS):
                entry = store.read(_KIND, _key("rules"))
                capabilities.note_failed_probes(entry.header["lost"]) if entry else try_the_rules(store)
            _has_tried_the_rules = True
        complain(warn)
    return not capabilities.why_not("interpreter")


def try_the_rules(store: Store) -> None:
    from .._interpreter.probe import check
    from .._jax import probes

    probes.run({"interpreter": check})
    _remember(store, "rules")


def is_probing() -> bool:
    return _settling.locked()


def complain(warn: Callable[[str], None]) -> None:
    """Say what is lost, unless that has been said."""
    if (losses := capabilities.losses()) and losses not in _said:
        _said.add(losses)
        warn(losses)


def probe(store: Store) -> None:
    from .._jax import probes

    probes.run(probes.ALL)
    if not capabilities.is_tested():
        _remember(store, "JAX")


def _remember(store: Store, subject: str) -> None:
    lost = {name: reason for name in capabilities.ALL if (reason := capabilities.why_not(name))}
    store.write(_KIND, _key(subject), Entry.of({"name": "the capabilities of JAX", "lost": lost}))


def _key(subject: str) -> str:
    return digest_parts(builds() | {"probes": _PROBES_VERSION, "of": subject, "on": platform.machine()})
