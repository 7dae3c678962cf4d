"""The threads that load and compile in this process."""

from .._threads import Threads
from . import resources

loaders, compilers = (Threads(f"compilefarm-{work}", lambda: resources.cores()) for work in ("load", "compile"))
