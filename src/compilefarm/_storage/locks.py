"""Locks between processes and threads. The kernel frees a dead holder's, and a released one leaves no file.

A holder touches its files every second. One that has stopped doing so, as a suspended process has, is not waited for.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

from .. import _process
from .._unmocked import os, time

SILENCE = 5  # Seconds.
_BEAT, _POLL = 1, 0.01
_MOST_HELD = 200  # A large cluster has more jobs in flight than a process may have open files.

_held: set[int] = set()
_taken: set[int] = set()  # The others are still being tried.
_changing = threading.Lock()
_has_heartbeat_thread = _has_logged_a_wait = False


@contextlib.contextmanager
def locked(path: str, wait: bool) -> Iterator[bool]:
    """Yields False if a live holder has it. Locks only save work, so one that cannot be had counts as taken."""
    taken, descriptor = _take(path)
    while wait and not taken:
        if _process.is_ending:
            raise InterruptedError("the process is ending")
        time.sleep(_POLL)
        taken, descriptor = _take(path)
    try:
        yield taken
    finally:
        if descriptor in _held:
            with contextlib.suppress(OSError):
                os.unlink(path)
            _close(descriptor)


def _take(path: str) -> tuple[bool, int | None]:
    global _has_logged_a_wait
    try:
        return True, _acquire(path)
    except BlockingIOError:
        try:
            is_silent = abs(time.time() - os.stat(path).st_mtime) > SILENCE
        except OSError:
            is_silent = False
    except OSError:
        return True, None
    if is_silent and not _has_logged_a_wait:
        _has_logged_a_wait = True
        message = "compilefarm: the process that holds %s has shown no sign of life for %d s, so it may be suspended."
        logging.getLogger("compilefarm").warning(f"{message} This one goes on without it.", path, SILENCE)
    return is_silent, None


def _acquire(path: str) -> int:
    if sys.platform == "win32" or len(_held) >= _MOST_HELD:
        raise OSError("no lock to be had")
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        _held.add(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder unlinked its file, so what we locked may no longer be the one at this path.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    _keep_alive(descriptor)
                    return descriptor
        except BaseException:
            _close(descriptor)
            raise
        _close(descriptor)


def _keep_alive(descriptor: int) -> None:
    global _has_heartbeat_thread
    with _changing:
        _taken.add(descriptor)
        os.utime(descriptor)
        with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter ends.
            if not _has_heartbeat_thread:
                threading.Thread(target=_beat, name="compilefarm-locks", daemon=True).start()
                _has_heartbeat_thread = True


def _beat() -> None:
    global _has_heartbeat_thread
    while True:
        time.sleep(_BEAT)
        with _changing:
            if not _taken:
                _has_heartbeat_thread = False
                return
            for descriptor in _taken:
                with contextlib.suppress(OSError):
                    os.utime(descriptor)


def _close(descriptor: int) -> None:
    with _changing:
        _held.discard(descriptor)
        _taken.discard(descriptor)
    os.close(descriptor)


def _let_go_in_a_fork() -> None:
    """A fork shares its parent's locks, and would keep them past the parent's death."""
    global _changing, _has_heartbeat_thread
    _changing, _has_heartbeat_thread = threading.Lock(), False
    for descriptor in list(_held):
        _close(descriptor)


_process.in_each_fork(_let_go_in_a_fork)
