"""The progress bar."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

from .._errors import printable
from .job import Job

_PATIENCE, _TICK = 1.0, 0.1
_AT_WORK = ("unpack", "trace", "lower", "compile", "trace here", "compile here")


def is_watched() -> bool:
    """Whether a person sees stderr: it is a terminal or a notebook, not a log."""
    try:
        return bool(sys.stderr.isatty()) or type(sys.stderr).__module__.startswith(("ipykernel.", "google.colab"))
    except (AttributeError, ValueError):
        return False


def status(jobs: Sequence[Job]) -> tuple[int, str]:
    done = [job for job in jobs if job.is_done]
    failed = sum(job.error is not None for job in done)
    cached = sum(job.error is None and job.route in ("cached", "retraced") for job in done)
    busy = [printable(job.label) for job in jobs if job.stage in _AT_WORK]
    names = ", ".join(busy[:3]) + (f" and {len(busy) - 3} more" if len(busy) > 3 else "")
    return len(done), f"{cached} cached, {failed} failed" + (f", compiling {names}" if busy else "")


class Progress:
    """Draws from its own thread, as the caller's may be tracing. Unless `at_once`, quick work shows nothing."""

    def __init__(self, jobs: Sequence[Job], at_once: bool, total: int | None = None) -> None:
        """With a `total`, the list of jobs may still grow."""
        self._jobs, self._total, self._stop = jobs, total or len(jobs), threading.Event()
        self._thread = threading.Thread(target=self._draw, args=[at_once], name="compilefarm-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _draw(self, at_once: bool) -> None:
        if not at_once and self._stop.wait(_PATIENCE):
            return
        from tqdm import tqdm

        layout = "{desc}: {n_fmt}/{total_fmt} done |{bar:20}| {elapsed}{postfix}"
        bar: Any = tqdm(total=self._total, desc="compilefarm", bar_format=layout, dynamic_ncols=is_watched())
        with bar:
            last = False
            while not last:
                last = self._stop.wait(_TICK)
                bar.n, words = status(self._jobs)
                bar.set_postfix_str(words)
                last |= bar.n == bar.total
