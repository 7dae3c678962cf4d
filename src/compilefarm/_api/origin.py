"""How a function was asked for. A signature that it meets later is compiled the same way."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._cache.store import CacheOption, Store, resolve_folder
from .._coordinator import coordinator
from .._coordinator.batch import Batch, Options
from .._coordinator.coordinator import Coordinator
from .._coordinator.job import Job
from .._workers import resources


def check_choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{option}: {value!r} is not a choice. Give one of {', '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class Origin:
    cache: CacheOption = None
    retrace: str = "auto"
    salt: str | None = None
    timeout: float | None = None
    workers: int | None = None
    farm: Coordinator | None = None

    def __post_init__(self) -> None:
        check_choice("retrace", self.retrace, ("auto", "always", "verify"))
        if self.salt is not None and not isinstance(self.salt, str):
            raise TypeError(f"salt: {self.salt!r} is not a string. Give str(value), or None.")
        if self.timeout is not None:
            if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
                raise TypeError(f"timeout: {self.timeout!r} is not a number. Give seconds, or None for no limit.")
            if not float(self.timeout) > 0:
                raise ValueError(f"timeout: {self.timeout!r} is not positive. Give seconds, or None for no limit.")

    def options(self, **more: Any) -> Options:
        return Options(self.timeout and float(self.timeout), self.retrace, self.salt, **more)

    def batch(self, jobs: Sequence[Job], **more: Any) -> Batch:
        return Batch(jobs, self.store(), self.coordinator(), self.options(**more))

    def store(self) -> Store:
        return Store(resolve_folder(self.cache))

    def coordinator(self) -> Coordinator:
        if self.farm and self.farm.is_usable and self.farm.lingers:
            return self.farm
        return coordinator.shared(resources.requested_workers(self.workers))
