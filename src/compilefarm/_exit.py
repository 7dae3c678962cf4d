"""Waiting, as the process ends, for work that only a later run needs."""

import contextlib
import sys
from collections.abc import Collection
from concurrent import futures
from typing import Any

_QUIET = 2  # Seconds.
_is_interrupted = False


def wait_at_exit(pending: "Collection[futures.Future[Any]]", doing: str, limit: float | None = None) -> None:
    """`doing` has a place for the number left. Ctrl-C skips every such wait, and so does an exit that it caused."""
    global _is_interrupted
    if _is_interrupted or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    try:
        if left := futures.wait(pending, _QUIET).not_done:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The program may have closed it.
                sys.stderr.write(f"compilefarm: {doing.format(len(left))}. Ctrl-C skips this.\n")
                sys.stderr.flush()
            futures.wait(left, limit and limit - _QUIET)
    except KeyboardInterrupt:
        _is_interrupted = True
