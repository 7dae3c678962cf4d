"""A guard is one fact that a trace rests on, and evidence is all of them. Importing this imports no JAX."""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._reasons import Reason

UNREADABLE = "unreadable"  # The digest of what cannot be described. A trace that reads such a thing is refused.

# Every kind of guard, with the words for its subject.
_KINDS = {
    "variable": "the environment variable {}",
    "environment": "the environment",
    "file": "the file {}",
    "installed file": "the installed file {}",
    "written": "the file that tracing writes at {}",
    "exists": "the existence of {}",
    "access": "the permissions of {}",
    "stat": "the size or time of {}",
    "folder": "the listing of {}",
    "entries": "the listing of {}",
    "link": "the target of {}",
    "level": "the level of the logger {}",
    "hash seed": "the hash seed",
    "cwd": "the working folder",
    "argv": "the command line",
    "module": "the module {}",
    "source": "`{}`",
    "imported": "the presence of `{}` in sys.modules",
    "class": "what is registered for `{}`",
    "constant": "`{}`",
    "query": "the answer of {}",
    "unkeyed": "{}",
    "memo": "a value in the lru_cache or annotations of {}",
    "sharing": "what shares its contents with an object that tracing writes to",
    "state": "`{}`",
    "memo table": "`{}`",
}
# These are about installed code. A subject is a module, or `module:class:name` with the class left empty for a global.
INSTALLED = ("source", "imported", "class", "constant", "state", "memo table")


class Guard(NamedTuple):
    """Only a digest of what was found is kept, since the value may be a secret."""

    kind: str
    subject: str
    digest: str

    def __str__(self) -> str:
        words = self.subject.rpartition(" ")[2] if self.kind == "memo" else self.subject
        if self.kind in INSTALLED:
            words = ".".join(part for part in words.split(":") if part and not part.startswith("<"))
        return _KINDS[self.kind].format(words)

    @property
    def module(self) -> str:
        return self.subject.partition(":")[0]


class Page(NamedTuple):
    """The guards on installed code that a worker added during one job.

    There are thousands, so entries share them. Libraries cache traces, so a page counts for the later jobs too.
    """

    guards: list[tuple[str, str, str]]
    modules: list[str]  # Those that the worker has imported since its last page.
    has_a_secret: bool  # A library has kept the value of an environment variable, and a digest here covers it.

    def encode(self) -> bytes:
        return marshal.dumps(tuple(self), 4)

    @staticmethod
    def decode(data: bytes) -> "Page":
        return Page(*marshal.loads(data))


class Evidence(NamedTuple):
    """What a trace in a worker read and did. A function entry's header holds these fields."""

    guards: Sequence[Guard] = ()
    pages: Sequence[str] = ()  # By name.
    # Each with its category, as a place in the walk or a name, its message, file and line, and how often it came.
    warnings: Sequence[tuple[Any, str, str, int, int]] = ()
    # The places in the walk of what it wrote to, with None for the environment. The writes themselves are pickled with
    # the calling convention, since the two may share objects.
    written: Sequence[int | None] = ()
    speaks: bool = False  # It printed, logged or wrote a file.
    seconds: float = 0
    refusal: Reason | None = None  # Why its answer is not the caller's, for as long as the guards hold.

    def refused(self, reason: Reason, *found: Guard) -> "Evidence":
        """`found` are guards as the caller has them, where that is the cause."""
        return Evidence(tuple({guard[:2]: guard for guard in (*self.guards, *found)}.values()), refusal=reason)
