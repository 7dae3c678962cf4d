"""Step 1: a request's function key, found without tracing."""

import functools
import platform

import jax

from .._digest import digest, digest_parts
from .._fingerprint.snapshot import Observer
from .._fingerprint.target import target
from .._format import FUNCTION_KEY_VERSION
from .._jax import compiling, rules
from .._reasons import Code, Fallback
from .values import Keyed, Policy, Request


def key(request: Request, observer: Observer) -> Keyed:
    """Raises `Fallback` if the request can have none."""
    if request.signature is None:
        assert request.jit_only
        raise Fallback(*request.jit_only)
    if request.policy.retrace == "always":
        raise Fallback(Code.RETRACE_ALWAYS)
    if rules.has_compiler_passes():
        raise Fallback(Code.COMPILER_PASS)
    if compiling.wants_names_in_keys():  # Those names come from the stack of whoever traces.
        raise Fallback(Code.HANDLER, "jax_compilation_cache_include_metadata_in_key")
    snapshot = observer.snapshot(request.jitted, request.signature)
    inner = {id(function): function._policy for function in snapshot.fingerprint.stand_ins}
    policy = functools.reduce(Policy.covering, inner.values(), request.policy)
    if policy.retrace == "always":
        raise Fallback(Code.RETRACE_ALWAYS)
    # No worker has to match these parts.
    parts = target() | {
        "the number of devices": f"{jax.device_count()} in {jax.process_count()} process(es)",
        "the standard library": platform.python_version(),
        "the salt": digest(repr(policy.salt)),
        "version": FUNCTION_KEY_VERSION,
    }
    return Keyed(digest(snapshot.digest + digest_parts(parts)), snapshot, parts, policy)
