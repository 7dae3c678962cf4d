"""The user's files and folders, and our own."""

import contextlib
import stat
import sys
from collections.abc import Iterator
from typing import IO

from ._unmocked import open, os

OUR_FOLDER = os.path.join(os.path.dirname(__file__), "")  # The files of our own frames start with it.


def working_folder() -> str:
    """Empty if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def import_path() -> list[str]:
    """`sys.path`, absolute. With no working folder, there is nothing for a relative one to mean."""
    here = working_folder()
    folders = [os.path.join(here, folder) for folder in sys.path if isinstance(folder, str)]
    return [os.path.normpath(folder) for folder in folders if os.path.isabs(folder)]


def reopen_standard_streams() -> None:
    """Lead those that are closed to nowhere. A socket would otherwise get the number, and whatever is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A reader sees the old file or the whole new one, with the same permissions. A pipe is just written to."""
    old = os.stat(path) if os.path.exists(path) else None
    if old and not stat.S_ISREG(old.st_mode):
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    unfinished = os.path.join(os.path.dirname(target), f".{os.urandom(4).hex()}.tmp")
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
            if old:
                with contextlib.suppress(PermissionError, AttributeError):  # Windows has no owners.
                    os.chown(unfinished, old.st_uid, old.st_gid)
                os.chmod(unfinished, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
