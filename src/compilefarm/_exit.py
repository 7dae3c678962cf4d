"""Waiting, as the process ends, for work that only a later run needs."""

import contextlib
import math
import sys
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from ._unmocked import time

_QUIET, _TICK = 2, 0.005  # Seconds.
_is_interrupted = False


def wait_at_exit(pending: "Collection[Future[Any]]", doing: str, limit: float = math.inf) -> None:
    """`doing` has a place for the number left. Ctrl-C skips every such wait, and so does an exit that it caused."""
    global _is_interrupted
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
        _is_interrupted = True


def _empties(left: Collection[Any], seconds: float) -> bool:
    """It polls, since one long wait would miss a signal that came just before it, or that another thread received."""
    give_up = time.monotonic() + seconds
    while left and time.monotonic() < give_up:
        time.sleep(_TICK)
    return not left
