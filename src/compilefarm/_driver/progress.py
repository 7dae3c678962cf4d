"""The progress bar."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import printable
from .._steps.values import Result

_PATIENCE, _TICK = 1.0, 0.1
_AT_WORK = ("unpack", "trace", "lower", "compile", "compile+write", "compile here")


def is_watched() -> bool:
    """Whether a person sees stderr: it is a terminal or a notebook, not a log."""
    try:
        return bool(sys.stderr.isatty()) or type(sys.stderr).__module__.startswith(("ipykernel.", "google.colab"))
    except (AttributeError, ValueError):
        return False


def status(states: Sequence[tuple[str, Result]]) -> tuple[int, str]:
    done = Counter(result.outcome for stage, result in states if stage in ("check", "done"))
    busy = [printable(result.label) for stage, result in states if stage in _AT_WORK]
    names = ", ".join(busy[:3]) + (f" and {len(busy) - 3} more" if len(busy) > 3 else "")
    counts = f"{done['cached'] + done['retraced']} cached, {done['failed']} failed"
    return done.total(), counts + (f", compiling {names}" if busy else "")


class Bar:
    """Draws from its own thread, as the caller's may be tracing. Unless `at_once`, quick work shows nothing."""

    def __init__(self, states: Callable[[], Sequence[tuple[str, Result]]], total: int, at_once: bool) -> None:
        """`states` gives each job's stage and its result so far."""
        self._states, self._total, self._stop = states, total, threading.Event()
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
                bar.n, words = status(self._states())
                bar.set_postfix_str(words)
                last |= bar.n == bar.total
