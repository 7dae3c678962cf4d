"""`open`, `os`, `time` and `subprocess` as they were when compilefarm was imported.

Test suites replace them, and our threads run on meanwhile. pyfakefs and freezegun also search every module's variables
for the originals, so these are copies, which they do not recognise.
"""

import functools as _functools
import io as _io
import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    import os as os
    import subprocess as subprocess
    import time as time
    from builtins import open as open
else:

    def _copy(name):
        copy = type(_sys)(f"unmocked {name}")
        vars(copy).update(vars(__import__(name, fromlist=["*"])), __name__=copy.__name__)
        return copy

    os, time, subprocess, open = _copy("os"), _copy("time"), _copy("subprocess"), _functools.partial(_io.open)
    os.path = _copy(os.path.__name__)

_WATCHED = [("builtins", "open"), ("io", "open"), ("os", "environ"), ("os", "getenv"), ("os", "stat")]
_ORIGINALS = [vars(_sys.modules[module])[name] for module, name in _WATCHED]


def mocked() -> str | None:
    """Names a way to read files or variables that has been replaced, if any. A worker would read the real ones."""
    for (module, name), original in zip(_WATCHED, _ORIGINALS, strict=True):
        if vars(_sys.modules[module]).get(name) is not original:
            return f"{module}.{name}"
    return None
