"""What the system says of other processes. psutil reads /proc through `open`, which a test may have replaced."""

import contextlib
import sys

from .._unmocked import open, os


def _fields(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return {words[0].rstrip(":"): words[1] for words in map(str.split, file) if len(words) > 1}
    return {}


if sys.platform == "linux":

    def memory(pid: int, only_its_own: bool = False) -> int:
        """Resident bytes, or 0 if the process has gone."""
        own = _fields(f"/proc/{pid}/smaps_rollup") if only_its_own else {}
        sizes = [own[name] for name in own if name.startswith("Private_")]
        return sum(map(int, sizes or [_fields(f"/proc/{pid}/status").get("VmRSS", "0")])) << 10

    def is_stopped(pid: int) -> bool:
        return _fields(f"/proc/{pid}/status").get("State") == "T"

    def system_memory() -> tuple[int, int]:
        """The bytes that are available, and all that there are."""
        found, total = _fields("/proc/meminfo"), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return int(found.get("MemAvailable", total >> 10)) << 10, total

else:
    import psutil

    def memory(pid: int, only_its_own: bool = False) -> int:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            return process.memory_full_info().uss if only_its_own else process.memory_info().rss
        return 0

    def is_stopped(pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).status() == psutil.STATUS_STOPPED
        return False

    def system_memory() -> tuple[int, int]:
        found = psutil.virtual_memory()
        return found.available, found.total
