"""Names native callables, and says what a code object does that no call shows."""

import functools
import importlib.machinery
import os
import sys
import types
from typing import Any

from .. import _libraries as libraries
from .._fingerprint import packages, recipes
from .._fingerprint.graph import DOCS, FILES, LINES, MODULES, ORDER, REDUCERS
from .._jax import context
from .._reasons import Code, Reason
from . import order
from .callers import place_of

_SYSTEM = f"{os.name}."
_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    types.MethodWrapperType,
)
# The names by which code asks for what a key leaves out.
_ASKING = {
    DOCS: {"__doc__", "getdoc", "help"},
    ORDER: {"vars", "__dict__", "getmembers_static"},
    REDUCERS: {"copy", "deepcopy"},
}
_SOURCE = {"getsource", "getsourcelines", "findsource"}
_ASKING_WHERE = {
    MODULES: {"__module__", "getmodule"},
    FILES: {"co_filename", "getfile", "getsourcefile", "getabsfile", "getmodule", *_SOURCE},
    LINES: {"co_firstlineno", "co_lines", "co_positions", "tb_lineno", "extract_tb", "format_exc", *_SOURCE},
}
_ABOUT_MEMORY_OR_STACK = {
    "as_strided",
    "shares_memory",
    "may_share_memory",
    "__array_interface__",
    "unsafe_buffer_pointer",
    "RecursionError",
}
_READS_RANDOM_STATE = {"get_state", "getstate", "get_bit_generator", "_rand", "_inst"}
_MAKES_A_FUNCTIONS_FRAME = 0x2  # `CO_NEWLOCALS`. A class's body lacks it, and names `__module__` only to set it.


def native_name(function: Any) -> str | None:
    """The dotted name of the native code that calling this runs, if any."""
    name = _native_name(function)
    return f"os.{name.partition('.')[2]}" if name and name.startswith(_SYSTEM) else name


def _native_name(function: Any) -> str | None:
    kind = type(function)
    if kind is types.FunctionType:
        return None
    if kind is types.BuiltinFunctionType:
        owner = function.__self__
        if function.__module__ or owner is None:
            return f"{function.__module__ or 'builtins'}.{function.__name__}"
        if isinstance(owner, types.ModuleType):
            return f"{owner.__name__}.{function.__name__}"
        is_of_a_class = isinstance(owner, type) and function.__name__ not in vars(type)
        cls: Any = owner if is_of_a_class else type(owner)
        return _method_name(cls, function.__name__)
    if kind in _DESCRIPTORS:
        return _method_name(function.__objclass__, function.__name__)
    if kind is types.MethodType:
        return _native_name(function.__func__)
    if issubclass(kind, type):
        if libraries.is_native_enum(function):  # It only wraps a number.
            return None
        return recipes.type_name(next(base for base in function.__mro__ if not recipes.is_python_class(base)))
    if recipes.overrides(kind, "__call__"):
        return None
    if issubclass(kind, functools.partial):
        return _native_name(function.func)
    if kind.__name__.startswith(("cython_", "fused_cython", "nb_")):  # One type serves every module built with these.
        return f"{function.__module__}.{getattr(function, '__name__', '')}"
    return recipes.type_name(next((base for base in kind.__mro__ if "__call__" in vars(base)), kind))


@functools.lru_cache(maxsize=4096)
def _method_name(cls: type, name: str) -> str:
    owner = next((base for base in cls.__mro__ if name in vars(base) and not recipes.is_python_class(base)), cls)
    return f"{recipes.type_name(owner)}.{name}"


def revealing_code() -> set[types.CodeType]:
    return {packages.lookup(*name.split(":")).__code__ for name in libraries.REVEALING}


def has_unknown_native_code(package: str) -> bool:
    if package in sys.stdlib_module_names or libraries.is_pure(package) or packages.is_trusted(package):
        return package in ("ctypes", "_ctypes", "mmap")
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    files = [str(packages.namespace(module).get("__file__")) for module in modules]
    return package == "cffi" or any(file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in files)


def _words(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(word for word in code.co_consts if type(word) is str)}


def topics_asked_for(code: types.CodeType, home: str | None) -> list[str]:
    asks_where = not (home and libraries.is_reviewed(home)) and code.co_flags & _MAKES_A_FUNCTIONS_FRAME
    words = _words(code)
    return [topic for topic, names in (_ASKING | _ASKING_WHERE if asks_where else _ASKING).items() if names & words]


def objection_to(code: types.CodeType, namespace: dict[str, Any], home: str | None) -> Reason | None:
    """Why this code would do something else in a worker, as far as its text shows."""
    words = _words(code)
    if "random" in words and not _READS_RANDOM_STATE.isdisjoint(words):
        return Reason(Code.RANDOM_STATE, "random")
    is_about_dates = any("datetime64" in word or "M8" in word or word == "datetime_as_string" for word in words)
    if is_about_dates and words & {"now", "today", "local"} - {*code.co_names}:
        return Reason(Code.UNREPEATABLE, "tracing asks NumPy for the time", place_of(code, code.co_firstlineno))
    if home and libraries.is_reviewed(home):
        return None
    unkeyed_options = {word for word in words if word.startswith("jax_") and not context.affects_results(word)}
    if asks := words & _ABOUT_MEMORY_OR_STACK | unkeyed_options:
        return Reason(Code.PROCESS_DEPENDENT, f"`{code.co_qualname}` uses {min(asks)}")
    deed = order.installed_dependence(code, namespace) if home else order.process_dependence(code, namespace)
    return Reason(Code.PROCESS_DEPENDENT, f"`{code.co_qualname}` {deed}") if deed else None
