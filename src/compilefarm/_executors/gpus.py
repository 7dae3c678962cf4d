"""Turns at a GPU. Autotuning picks kernels by timing them, so one worker at a time compiles for each."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable

from .._guards import confinement
from .._storage import locks
from .messages import WAITS, Startup

_POLL = 0.05  # Seconds.


def claim(startup: Startup, held: contextlib.ExitStack, announce: Callable[[str], None]) -> None:
    """Wait for each of a worker's GPUs. They are its own until `held` is closed."""
    for number in sorted(startup.gpus):
        for polls in itertools.count():
            with contextlib.ExitStack() as attempt:
                if attempt.enter_context(locks.locked(os.path.join(confinement.folder, f"gpu-{number}"), False)):
                    held.push(attempt.pop_all())
                    break
            if polls % int(locks.SILENCE / _POLL) == 0:  # The wait must not count towards the job's timeout.
                announce(WAITS)
            time.sleep(_POLL)
