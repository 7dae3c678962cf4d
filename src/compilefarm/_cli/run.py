"""`compilefarm run`. This process becomes `python SCRIPT ...`, so nothing that the program sees is an imitation."""

import atexit
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any, cast

from .._errors import UsageError
from .._settings import settings

if TYPE_CHECKING:
    import argparse

    from .._diagnosis.tally import Tally

_MODES = "_COMPILEFARM_RUN_MODES"  # It carries the flags across the exec, and the program never sees it.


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
    folder = open_store(options.cache).folder
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))}
    environment[_MODES] = f"{options.retrace} {options.interpret or settings().interpret}"
    if (options.cache or settings().cache) and folder:  # The processes that it starts may be in other folders.
        environment["COMPILEFARM_CACHE"] = folder
    if signing_key := settings().signing_key:
        environment["COMPILEFARM_SIGNING_KEY"] = signing_key
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, *["-u"] * getattr(sys.stdout, "write_through", False), *program]
    if sys.platform == "win32":  # Its exec returns to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def attach() -> None:
    """In the program's process, before the program."""
    from .._api.enable import enable, hook
    from .._diagnosis.tally import Tally

    hook.tally = Tally()
    retrace, interpret = cast(Any, os.environ.pop(_MODES).split())
    enable(retrace=retrace, interpret=interpret)
    atexit.register(_sum_up, hook.tally, os.getpid())


def _sum_up(tally: "Tally", owner: int) -> None:
    if os.getpid() == owner and sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            print("\n".join(tally.lines()), file=sys.__stderr__, flush=True)
