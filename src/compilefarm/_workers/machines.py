"""All that the coordinator knows of workers: a pool has machines, and a machine has seats."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .messages import Outcome, Task


class Seat(Protocol):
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
    size: int  # Its seats. None are left once it has gone.

    def free_memory(self) -> int: ...

    def accepts(self, kind: str | None) -> bool:
        """Jobs of one kind ask the same of a machine. Those of no kind are for the caller's alone."""

    def seat(self) -> Seat: ...


class Pool(Protocol):
    def machines(self) -> Sequence[Machine]: ...

    def stop(self) -> None: ...


class Nowhere:
    """Stands for this machine when it may have no workers. It hands back the jobs that no other will take."""

    size, elsewhere = 1, None

    def __init__(self, why_stranded: Callable[[str | None], str | None]) -> None:
        self._why_stranded = why_stranded

    def machines(self) -> Sequence[Machine]:
        return [self]

    def free_memory(self) -> int:
        return 0

    def accepts(self, kind: str | None) -> bool:
        return self._why_stranded(kind) is not None

    def seat(self) -> Seat:
        return self

    def run(self, task: "Task", on_stage: Callable[[str], None], fresh: bool = False) -> "Outcome":
        from .messages import Refused

        return Refused(self._why_stranded(task.kind) or "no machine would take it")

    def stop(self) -> None:
        """It holds nothing."""

    rest = interrupt = vacate = stop
