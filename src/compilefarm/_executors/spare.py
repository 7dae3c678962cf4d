"""Where an interactive process keeps its fork server between requests, so that the next edit waits for no import."""

import shutil
import socket
import sys
from typing import Any, NamedTuple

from .._files import import_path
from .._unmocked import os, subprocess


class Server(NamedTuple):
    """A fork server, as its parent holds it."""

    process: "subprocess.Popen[bytes]"
    control: socket.socket
    circumstances: Any  # Those that it started in.
    folder: str  # Where its writes are diverted.

    def end(self) -> None:
        self.control.close()
        self.process.terminate()
        try:
            self.process.wait(0.5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if os.access(self.folder, os.F_OK):  # It was killed.
            shutil.rmtree(self.folder, ignore_errors=True)


_kept: list[tuple[Server, dict[str, Any]]] = []


def circumstances(is_silent: bool) -> Any:
    return is_silent, dict(os.environ), import_path()


def keep(server: Server) -> bool:
    """Whether it was kept. It ends by itself when this process does."""
    if _kept or not (hasattr(sys, "ps1") or sys.flags.interactive):  # IPython sets the prompt too.
        return False
    _kept.append((server, _specs()))
    return True


def take(is_silent: bool) -> Server | None:
    """The kept one, if a new one would hold the same."""
    try:
        server, specs = _kept.pop()
    except IndexError:
        return None
    from .._fingerprint import packages

    reloaded = [name for name, spec in _specs().items() if specs.get(name, spec) is not spec]
    is_outdated = server.circumstances != circumstances(is_silent) or any(map(packages.is_installed, reloaded))
    if server.process.poll() is None and not is_outdated:
        return server
    server.end()
    return None


def _specs() -> dict[str, Any]:
    """Reloading a module gives it a new one."""
    return {name: vars(held).get("__spec__") for name, held in sys.modules.copy().items() if type(held) is type(sys)}
