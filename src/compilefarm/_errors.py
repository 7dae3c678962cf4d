"""The errors that cross package boundaries."""

import contextlib
import logging
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

_MOST_LISTED = 10


class CompileError(Exception):
    """One or more jobs failed. `failures` maps each function's name or index to its exception."""

    __module__ = "compilefarm"

    def __init__(self, failures: Mapping[Any, BaseException]) -> None:
        super().__init__(dict(failures))
        self.failures: dict[Hashable, BaseException] = dict(failures)
        self.__cause__ = next(iter(failures.values()), None)

    def __str__(self) -> str:
        lines = [f"  {name}: {summary(error)}" for name, error in self.failures.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more, in .failures"]
        count = len(self.failures)
        return "\n".join([f"{count} function{'' if count == 1 else 's'} could not be compiled:", *lines])


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


def log_ignored(doing: str) -> None:
    """For a catch that has to be broad: the exception being handled is kept in the debug log."""
    logging.getLogger("compilefarm").debug("ignored an error in %s", doing, exc_info=True)


@contextlib.contextmanager
def ignoring_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log_ignored(doing)


def summarise(arguments: Mapping[str, str], most: int = 8) -> str:
    """A signature's described arguments, in one line."""
    shown = [f"{name}: {words}" for name, words in arguments.items()]
    return ", ".join(shown[:most] + [f"and {len(shown) - most} more"] * (len(shown) > most))


class UsageError(Exception):
    """The command line, or a file that it names, is wrong. The message is all that the user sees."""


def printable(text: str) -> str:
    """Text from the user, safe for a terminal and on one line."""
    return "".join(character if character.isprintable() else "?" for character in text)
