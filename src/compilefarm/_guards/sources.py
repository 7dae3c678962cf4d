"""Which text an installed module runs. People edit installed files, and upgrade packages that they have imported."""

import contextlib
import sys
import types
from typing import Any

from .._digest import digest
from .._fingerprint import bytecode, packages
from .._unmocked import open, os, time


def _start_time() -> float:
    if sys.platform != "linux":
        import psutil

        return float(psutil.Process().create_time())
    ticks = 0
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:  # psutil is slow to import, for a hit.
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - (age if ticks else 0)  # Some sandboxes do not say.


_STARTED = _start_time()  # A worker inherits its fork server's, as it does its modules.
_found: dict[str, tuple[Any, str]] = {}  # By file, with the spec of the import that it is true of.


def of(module: str) -> str:
    """The digest of a module's file, or a word that matches no other if the module was made from an earlier text."""
    members = packages.namespace(sys.modules[module]) if sys.modules.get(module) else {}
    spec = members.get("__spec__")
    file: Any = members.get("__file__") if members else getattr(packages.find_spec(module), "origin", None)
    if not spec or file not in _found or _found[file][0] is not spec:
        try:
            with open(file, "rb") as stream:
                text, is_recent = stream.read(), os.fstat(stream.fileno()).st_ctime >= _STARTED
        except (OSError, TypeError):
            return ""
        is_outdated = is_recent and file.endswith(".py") and not _gives(text, file, members)
        _found[file] = spec, os.urandom(16).hex() if is_outdated else digest(text)
    return _found[file][1]


def _gives(text: bytes, file: str, members: dict[str, Any]) -> bool:
    """Whether the module's functions and methods are all in this text."""
    try:
        written = set(map(bytecode.code_digest, bytecode.nested(compile(text, file, "exec", dont_inherit=True))))
    except (SyntaxError, ValueError):
        return False
    values = list(members.values())
    values += [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    values = [value.fget if type(value) is property else value for value in values]
    wrapped = (types.FunctionType, staticmethod, classmethod)
    functions = [layer for value in values if type(value) in wrapped for layer in packages.layers(value)]
    live = [function.__code__ for function in functions if type(function) is types.FunctionType]
    return all(bytecode.code_digest(code) in written for code in live if code.co_filename == file)
