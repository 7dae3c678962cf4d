"""Locks between processes and threads. The kernel frees a dead holder's, and a released one leaves no file."""

import contextlib
import os
import sys
from collections.abc import Iterator

_held: set[int] = set()
_MOST_HELD = 200  # A large cluster has more jobs in flight than a process may have open files.


@contextlib.contextmanager
def locked(path: str, wait: bool) -> Iterator[bool]:
    """Yields False if another holds the lock. Locks only save work, so one that cannot be made counts as taken."""
    try:
        descriptor = _acquire(path, wait)
    except BlockingIOError:
        taken, descriptor = False, None
    except OSError:
        taken, descriptor = True, None
    else:
        taken = True
    try:
        yield taken
    finally:
        if descriptor in _held:
            with contextlib.suppress(OSError):
                os.unlink(path)
            _close(descriptor)


def _acquire(path: str, wait: bool) -> int:
    if sys.platform == "win32" or len(_held) >= _MOST_HELD:
        raise OSError("no lock to be had")
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        _held.add(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # The last holder unlinked its file, so what we locked may no longer be the one at this path.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        except BaseException:
            _close(descriptor)
            raise
        _close(descriptor)


def _close(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def _let_go_in_a_fork() -> None:
    """A fork shares its parent's locks, and would keep them past the parent's death."""
    for descriptor in list(_held):
        _close(descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_a_fork)
