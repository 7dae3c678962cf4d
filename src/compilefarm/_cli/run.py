"""`compilefarm run`. This process becomes `python SCRIPT ...`, so nothing that the program sees is an imitation."""

import atexit
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from .._errors import UsageError
from .._settings import settings

if TYPE_CHECKING:
    import argparse

    from .._driver.tally import Tally
    from .._storage.store import Store

# It holds the modes, whether the process is the first, and the Python that it is for.
_VARIABLE = "_COMPILEFARM_RUN"
_SEED = "history", "5" * 32


def run(options: "argparse.Namespace") -> int:
    import subprocess

    from .cache import open_store

    program = options.program[options.program[:1] == ["--"] :]
    if program in ([], ["-m"]):
        raise UsageError("run: there is nothing to run. Give SCRIPT or -m MODULE, and then its arguments.")
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise UsageError(f"{program[0]}: there is no such script. Check the path, or give -m for a module.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("run: it cannot work under python -E, -I or -S. Call compilefarm.enable() in the program.")
    folder = (store := open_store(options.cache)).folder
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))}
    environment[_VARIABLE] = f"{options.retrace} {options.interpret or settings().interpret} first {sys.prefix}"
    if "PYTHONHASHSEED" not in environment and (seed := _hash_seed(store)):
        environment["PYTHONHASHSEED"] = seed
    if (options.cache or settings().cache) and folder:  # The processes that it starts may be in other folders.
        environment["COMPILEFARM_CACHE"] = folder
    if signing_key := settings().signing_key:
        environment["COMPILEFARM_SIGNING_KEY"] = signing_key
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, *["-u"] * getattr(sys.stdout, "write_through", False), *program]
    if sys.platform == "win32":  # Its exec returns to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def _hash_seed(store: "Store") -> str | None:
    """One secret seed for each cache. A trace that follows the order of a set would otherwise never give a hit."""
    from .._storage.entry import Entry

    if not store.read(*_SEED):
        store.write(*_SEED, Entry.of({"name": "a hash seed", "seed": int.from_bytes(os.urandom(4)) | 1}))
    entry = store.read(*_SEED)
    return entry and str(entry.header["seed"])


def attach(order: str, path: str) -> None:
    """In the program's process, before the program. A process that it starts is silent, and waits for JAX's import."""
    from .._api.import_hook import after_import

    retrace, interpret, which, prefix = order.split(" ", 3)
    # The processes that it starts inherit these, though `os.environ` does not show them.
    os.putenv(_VARIABLE, f"{retrace} {interpret} later {prefix}")
    os.putenv("PYTHONPATH", path)
    if which == "first":
        atexit.register(_sum_up, _enable(retrace, interpret), os.getpid())
    else:
        after_import("jax", lambda: _enable(retrace, interpret))


def _enable(retrace: Any, interpret: Any) -> "Tally":
    from .._api.enable import enable, hook

    hook.tally.is_shown = True
    enable(retrace=retrace, interpret=interpret)
    return hook.tally


def _sum_up(tally: "Tally", owner: int) -> None:
    if os.getpid() == owner and sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            print("\n".join(tally.lines()), file=sys.__stderr__, flush=True)
