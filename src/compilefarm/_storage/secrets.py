"""Whether stored evidence holds a digest against which a guess at an environment variable could be tried."""

import os
import re
from collections.abc import Callable

from .._digest import digest, digest_of_text

_SHORTEST = 8  # Shorter values, such as "1" or "cpu", are in every library by chance.
_pages: dict[str, bool] = {}


def in_dependencies(dependencies: dict[str, str]) -> bool:
    """That a variable is not set is no secret."""
    kinds = "variable:", "environment:", "argv:"
    return any(name.startswith(kinds) and found != digest("None") for name, found in dependencies.items())


def in_page(name: str, read: Callable[[str], bytes | None]) -> bool:
    """A library may have kept a variable's value when it was imported."""
    if name not in _pages:
        values = {digest_of_text(value).encode() for value in os.environ.values() if len(value) >= _SHORTEST}
        _pages[name] = not values.isdisjoint(re.findall(rb"s([0-9a-f]{16})", read(name) or b""))
    return _pages[name]
