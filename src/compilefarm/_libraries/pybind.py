"""The enums of extension modules that are built with pybind11.

Any other class of theirs has no fingerprint, since its properties and operators run native code with no call to see.
"""

from types import BuiltinFunctionType
from typing import Any

_OWN = "pybind11_builtins"  # The module that pybind11's own types name. Nothing imports or installs it.


def is_native_enum(cls: type) -> bool:
    return type(cls).__module__ == _OWN and "__entries" in vars(cls)


def is_made_by_pybind(member: Any) -> bool:
    """For an enum's base class, type record, methods and properties, which know only the number that it wraps."""
    if isinstance(member, type):
        return member.__module__ == _OWN
    if type(member).__name__ == "PyCapsule":
        return True
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", None)
    return type(getattr(function, "__func__", function)) is BuiltinFunctionType
