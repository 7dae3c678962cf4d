"""Starts a fresh interpreter. It never runs the user's main script, as multiprocessing's spawn would."""

import sys
import tempfile

from .._files import import_path
from .._unmocked import os, subprocess

# Importing JAX makes no garbage, and takes a sixth less time with the collector off. Workers turn it on again.
_BOOTSTRAP = (
    "import gc, importlib, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "importlib.import_module('compilefarm._executors.' + sys.argv[1]).main(*map(int, sys.argv[2].split()))"
)
CAN_PASS_DESCRIPTORS = sys.platform != "win32"  # The fork server needs that.
FOLDER_VARIABLE = "_COMPILEFARM_PRIVATE_FOLDER"


def private_folder() -> str:
    """A path for an interpreter's diverted writes. It makes the folder, and either side removes it."""
    return os.path.join(tempfile.gettempdir(), f"compilefarm-{os.urandom(8).hex()}")


def interpreter(
    role: str,
    descriptors: list[int],
    new_session: bool,
    folder: str,
    is_silent: bool = False,
    stdin: int = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    # -P keeps the working folder off the path. If that has been deleted, Python 3.13.0 fails to import with it there.
    flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode + ["-Wignore", "-P"]
    numbers = " ".join(map(str, [os.getpid(), *descriptors]))
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, role, numbers, *import_path()],
        stdin=stdin,
        stdout=subprocess.DEVNULL if is_silent else None,
        stderr=subprocess.DEVNULL if is_silent else None,
        pass_fds=descriptors,
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", FOLDER_VARIABLE: folder},
        # In a session or group of its own, it does not hear the terminal's Ctrl-C. The parent decides what that means.
        start_new_session=new_session,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
