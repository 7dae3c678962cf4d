"""The form that a library's rules take."""

import functools
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class State(NamedTuple):
    """A value outside JAX's config that changes what a library traces. It is in the key, and a worker is given it."""

    module: str
    path: str
    empty_by_default: bool = False

    @property
    def label(self) -> str:
        return self.path if self.module.startswith(__package__) else f"{self.module}.{self.path}"

    def holder(self) -> tuple[Any, str]:
        *owners, name = self.path.split(".")
        module = sys.modules.get(self.module)
        return functools.reduce(lambda held, owner: getattr(held, owner, None), owners, module), name


class Rules(NamedTuple):
    """Each string is a list of names with spaces between them."""

    # Packages whose source has been read. Their tables that are keyed by classes or functions are only looked up, their
    # tables named as caches are memo tables, and hashes and the places of code reach none of their results.
    reviewed: str = ""
    # By package, the variables and attributes that differ between processes and cannot change a trace.
    bookkeeping: Mapping[str, str] = MappingProxyType({})
    carried: tuple[State, ...] = ()
    # Stacks of objects that tracing calls and that record what they see, so they must be called where they live.
    handlers: Mapping[State, str] = MappingProxyType({})
    # By package, the prefixes of the environment variables that it reads when it is imported.
    variables: Mapping[str, str] = MappingProxyType({})
    # Packages, modules and callables whose native code gives the same answer in any process, and changes nothing in it.
    pure: str = ""
    # Functions, as `module:name`, that ask about the process or the stack and let no answer reach a trace's result.
    harmless: str = ""
