"""The command line. A command's code is imported only when it runs, so that help and `cache` need no JAX."""

import argparse
import errno
import importlib
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import UsageError, printable
from .._files import reopen_standard_streams
from .._settings import INTERPRET_MODES, RETRACE_MODES, settings
from .._signals import letting_signals_through
from .._waiting import skip_waits_at_exit

_TARGETS = (
    "file.py[:name], package.module[:name] or a TOML manifest. The name (default: jobs) is a mapping of names to "
    "(function, spec), or a function that returns one."
)


def _number(kind: Callable[[str], float], least: float, what: str) -> Callable[[str], Any]:
    def read(text: str) -> float:
        try:
            if least <= kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return read


def _parser() -> argparse.ArgumentParser:
    cache = argparse.ArgumentParser(add_help=False)
    cache.add_argument(
        "--cache", metavar="FOLDER", default=argparse.SUPPRESS, help="default: COMPILEFARM_CACHE, or yours"
    )
    jobs = argparse.ArgumentParser(add_help=False, parents=[cache])
    jobs.add_argument("-j", "--workers", type=_number(int, 0, "0 or more"), metavar="N", help="default: what fits")
    seconds = _number(float, sys.float_info.min, "a positive number of seconds")
    jobs.add_argument("--timeout", type=seconds, metavar="SECONDS", help="for one job in a worker")
    jobs.add_argument("-k", dest="pattern", help="only jobs whose name contains this, or matches it as a glob")

    parser = argparse.ArgumentParser(
        prog="compilefarm", description="Compile JAX functions ahead of time, in parallel."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    build = commands.add_parser("build", parents=[jobs], help="compile the targets' jobs into the cache")
    build.add_argument("targets", nargs="+", metavar="TARGET", help=_TARGETS)
    build.add_argument("--cluster", metavar="ADDRESS", help="a Dask scheduler, whose machines work beside this one")
    build.add_argument("--check", action="store_true", help="compile nothing, and fail unless all is cached")
    build.add_argument("--output", metavar="BUNDLE", help="also save the functions as a bundle")
    build.add_argument("--report", metavar="FILE.html", help="write a page with a timeline and a table of jobs")
    build.add_argument("--json", action="store_true", help="print each job's route, code, reason, seconds and error")
    explain = commands.add_parser("explain", parents=[jobs], help="say why each job would miss, and what makes it slow")
    explain.add_argument("targets", nargs="*", metavar="TARGET", help=_TARGETS)
    explain.add_argument("--report", metavar="FILE.html", help="write a page with a flame graph for each job")
    explain.add_argument(
        "--run", action="store_true", help="run the script and arguments that follow, and explain its slowest jits"
    )
    run = commands.add_parser(
        "run",
        parents=[cache],
        help="run a program with its compiles cached",
        usage="compilefarm run [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a program as python would, with every compile cached, and sum them up on stderr.",
    )
    run.add_argument(
        "--retrace",
        choices=RETRACE_MODES,
        default="always",
        metavar="MODE",
        help="auto skips tracing on later runs, and verify checks that it could (default: always)",
    )
    run.add_argument(
        "--interpret",
        choices=INTERPRET_MODES,
        metavar="MODE",
        help="all answers every call at once and compiles meanwhile, but rounds differently; exact interprets only "
        "what keeps jit's bits; never compiles everything (default: COMPILEFARM_INTERPRET, or exact)",
    )

    inspect = commands.add_parser("inspect", help="list a bundle's functions and target, and run nothing from it")
    inspect.add_argument("bundle", metavar="BUNDLE")
    inspect.add_argument("--json", action="store_true", help="print the same as JSON")

    doctor = commands.add_parser("doctor", parents=[cache], help="show the versions, and try what this JAX can do")
    doctor.add_argument("--json", action="store_true", help="print the same as JSON")

    upkeep = commands.add_parser("cache", parents=[cache], help="look after the cache")
    actions = upkeep.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("info", parents=[cache], help="its folder, size and cap, and the remote")
    actions.add_parser("list", parents=[cache], help="its entries, most recently used first")
    actions.add_parser("verify", parents=[cache], help="check every entry, and fail if one is damaged")
    prune = actions.add_parser("prune", parents=[cache], help="remove the least recently used entries")
    prune.add_argument("--max-size", metavar="SIZE", help="such as 500MB (default: the cap)")
    prune.add_argument("--older-than", metavar="AGE", help="also remove what has not been used for, say, 30d or 12h")
    actions.add_parser("clear", parents=[cache], help="remove every entry")
    keygen = actions.add_parser("keygen", help="write a secret key for signing entries, and print its public key")
    keygen.add_argument("path", metavar="PATH")
    actions.add_parser("push", parents=[cache], help="upload what it holds to COMPILEFARM_REMOTE")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the command line of the program to run, which argparse would not leave as it is."""
    if arguments[:1] == ["explain"] and "--run" in arguments:
        return arguments[: (end := arguments.index("--run") + 1)], arguments[end:]
    for index, argument in enumerate(arguments[1:], 1) if arguments[:1] == ["run"] else ():
        flag = arguments[index - 1]
        is_value = len(flag) > 2 and any(option.startswith(flag) for option in ("--cache", "--retrace", "--interpret"))
        if argument in ("-", "--") or argument.startswith("-m") or not (argument.startswith("-") or is_value):
            return arguments[:index], arguments[index:]
    return arguments, []


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None or sys.argv[1:2] != ["run"]:  # A program gets its streams as they are.
        reopen_standard_streams()
        sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    ours, program = _split(list(sys.argv[1:] if arguments is None else arguments))
    options = _parser().parse_args(ours, argparse.Namespace(cache=None, cluster=None, program=program))
    try:
        try:
            settings()
        except ValueError as error:
            raise UsageError(error) from error
        status: int = letting_signals_through(importlib.import_module(f".{options.command}", __name__).run)(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"compilefarm: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        skip_waits_at_exit()
        print("compilefarm: interrupted. What was finished is in the cache.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"compilefarm: stdout cannot be written ({error.strerror}). Send it elsewhere.", file=sys.stderr)
        return 1
    return status
