"""Step 1: a request's function key, found without tracing."""

import jax

from .._digest import digest, digest_parts
from .._format import FUNCTION_KEY_VERSION
from .._keys.snapshot import Observer
from .._keys.target import target
from .._reasons import Code, Fallback
from .values import Keyed, Request


def key(request: Request, observer: Observer) -> Keyed:
    """Raises `Fallback` if the request can have none."""
    if request.signature is None:
        assert request.jit_only
        raise Fallback(*request.jit_only)
    if request.policy.retrace == "always":
        raise Fallback(Code.RETRACE_ALWAYS)
    snapshot = observer.snapshot(request.jitted, request.signature)
    # No worker has to match these parts.
    parts = target() | {
        "the number of devices": f"{jax.device_count()} in {jax.process_count()} process(es)",
        "the salt": digest(repr(request.policy.salt)),
        "version": FUNCTION_KEY_VERSION,
    }
    return Keyed(digest(snapshot.digest + digest_parts(parts)), snapshot, parts)
