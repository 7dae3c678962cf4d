"""This process: whether it is a worker, or a fork in which any use of JAX may deadlock; its collector and variables."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._unmocked import os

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


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, as imports do. A full collection costs a hundred hits."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def raw_environment() -> dict[Any, Any]:
    """The variables as the system has them, live. Decoding them all would take longer than a hit."""
    variables: dict[Any, Any] = getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]
    return variables


def in_each_fork(call: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=call)


def in_an_unsafe_fork(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def _forked() -> None:
    global _unsafe
    if "jax" in sys.modules:
        from ._jax import private

        if private.backend_started():
            _unsafe = True
            for listener in _listeners:
                listener()


in_each_fork(_forked)
