"""What kind of process this is: one of our workers, or a fork in which any use of JAX may deadlock."""

import os
import sys
from collections.abc import Callable

is_worker = False
is_ending = False  # It is waiting for its last threads, which should wait for nothing themselves.
_unsafe = False
_listeners: list[Callable[[], None]] = []


def is_unsafe_fork() -> bool:
    return _unsafe


def refuse_if_forked(subject: str) -> None:
    if _unsafe:
        raise RuntimeError(
            f"{subject}: this process was forked after JAX had started, so JAX would deadlock in it. "
            "Start processes with multiprocessing.get_context('spawn') and pass them the Function, which pickles."
        )


def when_forked(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def _forked() -> None:
    global _unsafe
    if "jax" in sys.modules:
        from ._jax import private

        if private.backend_started():
            _unsafe = True
            for listener in _listeners:
                listener()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
