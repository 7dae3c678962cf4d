"""Tells from a worker's stack on whose behalf something is done."""

import sys
import types
from collections.abc import Iterator
from typing import Any

from .. import _libraries as libraries
from .._fingerprint import packages
from .._jax import context
from .flow import Flow

# Reads on behalf of these never shape a program: they are for a message, or they start a backend.
_BYSTANDERS = ("traceback", "warnings", "_py_warnings", "logging", "tempfile", *context.HOUSEKEEPING_MODULES)
# Installed code uses these for its messages. The user's may use them for anything.
_FETCH_SOURCE = ("linecache", "inspect")
_ONLY_ASK_IF_THERE = "exists lexists isfile isdir islink is_file is_dir realpath _joinrealpath".split()  # noqa: SIM905
# Their frames lie between the code that reads and the recorder.
_PASSING = tuple(f"{__package__}.{name}" for name in ("confinement", "monitor", "proxies", "recorder"))


def callee(frame: types.FrameType) -> Any:
    """The name by which a frame is calling something."""
    flow = Flow(frame.f_code)
    last = max(at for at, step in enumerate(flow.steps) if step.offset <= frame.f_lasti)
    call = next((at for at, step in enumerate(flow.steps) if at >= last and step.op.startswith("CALL")), None)
    at = call and flow.callee(call)
    return at and flow.steps[at].value


def place_of(code: types.CodeType, line: int | None) -> str:
    return f"{code.co_filename.rpartition('/')[2]}:{line}"


def frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def responsible(start: types.FrameType, is_call: bool) -> types.FrameType | None:
    """The frame outside the standard library that something is done for, or None if it is trusted.

    The native calls that JAX and NumPy make, and a few of the standard library's modules, count as trusted too.
    """
    for frame in frames(start):
        home = packages.installed_home(frame.f_globals)
        if home is None:  # Code that the standard library writes, such as a dataclass's, has a namespace of its own.
            return frame
        if f"{home}:{frame.f_code.co_qualname}" in libraries.HARMLESS or packages.is_trusted(home):
            return None
        if home.partition(".")[0] not in sys.stdlib_module_names:
            if libraries.has_its_calls_watched(home):
                return frame
            if is_call:
                return None
        elif is_call and libraries.is_self_contained(home) and frame.f_code.co_name != "run":
            return None
    return start  # A thread that runs only the standard library was started for the trace.


def only_asks_if_there(start: types.FrameType) -> bool:
    return any(frame.f_code.co_name in _ONLY_ASK_IF_THERE for frame in (start, start.f_back) if frame)


def is_listing_distributions() -> bool:
    """NumPy looks up its own metadata when SciPy imports it, and that searches every folder on the path."""
    return any(frame.f_globals.get("__name__") == "importlib.metadata" for frame in frames(sys._getframe()))


def reader_of(start: types.FrameType) -> str | None:
    """The innermost module outside the standard library that a read is for, or None if the read cannot matter."""
    reader, is_for_source = None, False
    for frame in frames(start):
        module = str(frame.f_globals.get("__name__"))
        if module in _PASSING:
            continue
        if frame.f_code.co_name == "_find_and_load_unlocked" and reader is None:  # The module has a guard of its own.
            return None
        if packages.installed_home(frame.f_globals) is None and not module.startswith("importlib._bootstrap"):
            return reader or "__main__"
        if module.startswith("compilefarm."):  # Our own frames are the outermost, unless we are the one who reads.
            return reader
        is_for_source |= module in _FETCH_SOURCE
        is_library = module.partition(".")[0] not in sys.stdlib_module_names
        if module.startswith(_BYSTANDERS) or (is_for_source and is_library):
            return None
        if reader is None and is_library:
            reader = module
    return reader or "__main__"  # A thread that runs only the standard library was started for the trace.
