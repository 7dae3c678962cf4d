"""All that the pool knows of workers: there are machines, and a machine has slots."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from .._reasons import Code, Reason

if TYPE_CHECKING:
    from .messages import Outcome, Task


class WorkerSlot(Protocol):
    """A place for one worker at a time, replaced as often as needed."""

    @property
    def elsewhere(self) -> str | None:
        """The name of its machine, unless that is the caller's."""

    def run(self, task: "Task", on_stage: Callable[[str], None], fresh: bool = False) -> "Outcome": ...

    def rest(self) -> None:
        """There is nothing to do for now."""

    def interrupt(self) -> None:
        """Make `run` return, from another thread, and keep it from starting again."""

    def vacate(self) -> None: ...


class Machine(Protocol):
    size: int  # Its slots. None are left once it has gone.

    def free_memory(self) -> int: ...

    def accepts(self, kind: str | None) -> bool:
        """Jobs of one kind ask the same of a machine. Those of no kind are for the caller's alone."""

    def slot(self) -> WorkerSlot: ...


class Nowhere:
    """Stands for this machine when it may have no workers. It hands back the jobs that no other will take."""

    size, elsewhere = 1, None

    def __init__(self, why_stranded: Callable[[str | None], Reason | None]) -> None:
        self._why_stranded = why_stranded

    def free_memory(self) -> int:
        return 0

    def accepts(self, kind: str | None) -> bool:
        return self._why_stranded(kind) is not None

    def slot(self) -> WorkerSlot:
        return self

    def run(self, task: "Task", on_stage: Callable[[str], None], fresh: bool = False) -> "Outcome":
        from .messages import Refused

        return Refused(self._why_stranded(task.kind) or Reason(Code.CLUSTER_UNFIT))

    def rest(self) -> None:
        """It holds nothing."""

    interrupt = vacate = rest
