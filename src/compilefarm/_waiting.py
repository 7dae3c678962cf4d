"""Waits that Ctrl-C always ends.

Python runs signal handlers on the main thread alone. A signal that comes just before that thread blocks, or that
another thread receives, does not wake it. So no wait here blocks for long at a time.
"""

import contextlib
import math
import sys
from collections.abc import Collection
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from ._unmocked import time

_T = TypeVar("_T")
_QUIET, _SLICE, _TICK = 2, 0.1, 0.005  # Seconds.
_is_interrupted = False


def awaited(future: "Future[_T]") -> "Future[_T]":
    while not future.done():
        futures.wait([future], _SLICE)
    return future


def skip_waits_at_exit() -> None:
    global _is_interrupted
    _is_interrupted = True


def wait_at_exit(pending: "Collection[Future[Any]]", doing: str, limit: float = math.inf) -> None:
    """For work that only a later run needs. `doing` has a place for the number left.

    Ctrl-C skips every such wait, and so does an exit that it caused.
    """
    if _is_interrupted or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    try:
        left = set(pending)
        for future in pending:
            future.add_done_callback(left.discard)
        if not _empties(left, _QUIET):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The program may have closed it.
                sys.stderr.write(f"compilefarm: {doing.format(len(left))}. Ctrl-C skips this.\n")
                sys.stderr.flush()
            _empties(left, limit - _QUIET)
    except KeyboardInterrupt:
        skip_waits_at_exit()


def _empties(left: Collection[Any], seconds: float) -> bool:
    give_up = time.monotonic() + seconds
    while left and time.monotonic() < give_up:
        time.sleep(_TICK)
    return not left
