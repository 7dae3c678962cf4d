"""Whether stored evidence holds a digest against which a guess at an environment variable could be tried."""

from collections.abc import Callable, Iterable, Sequence

from .._digest import digest
from .._guards.guard import Page

_pages: dict[str, bool] = {}


def in_guards(guards: Iterable[Sequence[str]]) -> bool:
    """That a variable is not set is no secret."""
    return any(
        kind in ("variable", "environment", "argv", "hash seed") and found != digest("None")
        for kind, _, found in guards
    )


def in_page(name: str, read: Callable[[str], bytes | None]) -> bool:
    if name not in _pages and (data := read(name)):
        _pages[name] = Page.decode(data).has_a_secret
    return _pages.get(name, False)
