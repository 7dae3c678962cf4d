"""Starts a fresh interpreter. It never runs the user's main script, as multiprocessing's spawn would."""

import os
import subprocess
import sys

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; import importlib; "
    "importlib.import_module('compilefarm._workers.' + sys.argv[1]).main(int(sys.argv[2]), int(sys.argv[3]))"
)


def import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]


def interpreter(role: str, descriptor: int, new_session: bool) -> subprocess.Popen[bytes]:
    flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode + ["-Wignore"]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, role, str(descriptor), str(os.getpid()), *import_path()],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        # In a session of its own, it does not hear the terminal's Ctrl-C. The parent decides what that means.
        start_new_session=new_session,
    )
