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
EXPLAIN = "explain"  # In place of the first mode, for `explain --run`.
_SEED = "history", "5" * 32


def run(options: "argparse.Namespace") -> int:
    from .cache import open_store

    store, variables = open_store(options.cache), {}
    if "PYTHONHASHSEED" not in os.environ and (seed := _hash_seed(store)):
        variables["PYTHONHASHSEED"] = seed
    if (options.cache or settings().cache) and store.folder:  # The processes that it starts may be in other folders.
        variables["COMPILEFARM_CACHE"] = store.folder
    if signing_key := settings().signing_key:
        variables["COMPILEFARM_SIGNING_KEY"] = signing_key
    return become(options.program, options.retrace, options.interpret or settings().interpret, variables)


def become(program: list[str], retrace: str, interpret: str, variables: dict[str, str]) -> int:
    import subprocess

    program = program[program[:1] == ["--"] :]
    if program in ([], ["-m"]):
        raise UsageError("run: there is nothing to run. Give SCRIPT or -m MODULE, and then its arguments.")
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise UsageError(f"{program[0]}: there is no such script. Check the path, or give -m for a module.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("run: it cannot work under python -E, -I or -S. Call compilefarm.enable() in the program.")
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path, _VARIABLE: f"{retrace} {interpret} first {sys.prefix}"}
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
    if retrace == EXPLAIN:
        from . import explain

        return explain.attach()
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
