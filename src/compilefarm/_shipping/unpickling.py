"""Makes the user's modules, functions and classes from a pickle. Stored pickles name these functions."""

import builtins
import contextlib
import contextvars
import dataclasses
import enum
import importlib
import importlib.machinery
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._errors import log_ignored
from .._fingerprint import packages, recipes
from .._jax import pytrees
from .._reasons import Code, Reason


class Adopt(enum.IntEnum):
    """Which of this process's own definitions to use in place of the copies in a pickle."""

    NOTHING = 0
    CLASSES = 1
    EVERYTHING = 2


class NeedsAClass(Exception):
    """Making a class alters JAX's registries and its bases for a moment, so only the caller's thread may do it."""


@dataclasses.dataclass
class UnpickleContext:
    """One unpickling, and afterwards the record of anything that makes a trace of its objects doubtful."""

    adopt: Adopt = Adopt.NOTHING
    may_import: bool = True  # Whether to import a module of the user's in order to adopt from it.
    install: bool = False  # Whether stubs go into `sys.modules`.
    may_make_classes: bool = True
    doubts: list[Reason] = dataclasses.field(default_factory=list)
    stubs: list["Stub"] = dataclasses.field(default_factory=list)
    # By the id of each class or function that is still to be filled in.
    unfinished: dict[int, Any] = dataclasses.field(default_factory=dict)


_NO_SOURCE: Any = importlib.machinery.BuiltinImporter
current: contextvars.ContextVar[UnpickleContext] = contextvars.ContextVar("context")
_one_at_a_time = threading.RLock()  # Several of the user's threads may be loading.


class Stub(types.ModuleType):
    """A module of the user's with only the names that the walk reached. Asking for another is noticed."""

    __slots__ = ("_context_", "_names_")
    _context_: UnpickleContext
    _names_: dict[str, None]

    def __getattr__(self, name: str) -> Any:
        if name in self._names_ or "__getattr__" in self._names_:
            self._context_.doubts.append(Reason(Code.OUTSIDE_KEY, f"reached `{self.__name__}.{name}`"))
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def make_module(notes: dict[str, Any], names: tuple[str, ...], is_imported: bool) -> types.ModuleType:
    context, name = current.get(), str(notes.get("__name__"))
    if is_imported and context.adopt is Adopt.EVERYTHING and (module := _own_module(name)):
        return module
    stub = Stub(name)
    stub._context_, stub._names_ = (
        context,
        dict.fromkeys(n for n in names if not n.startswith("__") or n == "__getattr__"),
    )
    vars(stub).update(notes, __builtins__=vars(builtins))
    # Python warns of a module that has no loader. This one finds no source, so tracebacks read the file itself.
    stub.__loader__ = _NO_SOURCE
    stub.__spec__ = importlib.machinery.ModuleSpec(name, _NO_SOURCE, is_package="__path__" in notes)
    if notes.get("__package__", stub.__spec__.parent) != stub.__spec__.parent:  # It was run with `python -m`.
        stub.__spec__ = None
    context.stubs.append(stub)
    if is_imported and context.install:
        sys.modules[name] = stub
    return stub


def bind(module: types.ModuleType, name: str, value: Any) -> None:
    if isinstance(module, Stub):
        vars(module)[name] = value


def restore_order(stub: Stub) -> None:
    namespace = vars(stub)
    for name in stub._names_:
        if name in namespace:
            namespace[name] = namespace.pop(name)


def _own_module(name: str) -> types.ModuleType | None:
    name = "__main__" if name == "__mp_main__" else name
    try:
        return importlib.import_module(name) if current.get().may_import else sys.modules.get(name)
    except Exception:
        log_ignored("importing a module to adopt from")
        return None


def _own(name: packages.Name | None, level: Adopt) -> Any:
    if name is None or current.get().adopt < level:
        return None
    found: Any = _own_module(name[0])
    for attribute in name[1].split("."):
        found = getattr(found, attribute, None)
    return found


def make_stand_in(name: str | None, members: dict[str, Any]) -> Any:
    """For an object of which only some fields travel. A dict has no name."""
    return {} if name is None else type(name, (), members)()


def fill_stand_in(stand_in: Any, own: dict[Any, Any]) -> None:
    (stand_in if type(stand_in) is dict else vars(stand_in)).update(own)


def make_code(code: types.CodeType, file: str) -> types.CodeType:
    return code.replace(co_filename=file)


def make_array(data: Any, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    return data.view(dtype).reshape(shape, order=order)


def make_strided(items: Any, strides: tuple[int, ...]) -> Any:
    spans = [(size - 1) * stride for size, stride in zip(items.shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + items.itemsize, np.uint8)
    view = np.ndarray(items.shape, items.dtype, memory, -sum(span for span in spans if span < 0), strides)
    view[...] = items
    return view


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def make_function(code: types.CodeType, home: Any, name: str, cells: Any, own_name: packages.Name | None) -> Any:
    if isinstance(own := _own(own_name, Adopt.EVERYTHING), types.FunctionType):
        return own
    function = types.FunctionType(code, home if isinstance(home, dict) else vars(home), name, None, cells)
    current.get().unfinished[id(function)] = function
    return function


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    if current.get().unfinished.pop(id(function), None):
        for name, value in state[0].items():
            setattr(function, name, value)
        vars(function).update(state[1])


def make_class(
    meta: type, name: str, bases: tuple[type, ...], seed: dict[str, Any], fields: Any, own_name: packages.Name | None
) -> type:
    """A class with its fields and nothing else.

    Installed hooks see it, because libraries keep tables of classes. The user's do not: what they did travels anyway.
    """
    if isinstance(own := _own(own_name, Adopt.CLASSES), type):
        return own
    if not current.get().may_make_classes:
        raise NeedsAClass
    installed: Any = next(base for base in meta.__mro__ if packages.installed_name(base))
    declared: dict[str, Any] = {
        name: dataclasses.field(default=None, metadata=metadata) for name, (_, metadata) in fields.items()
    }
    declared["__annotations__"] = {name: annotation for name, (annotation, _) in fields.items()}
    with (
        _one_at_a_time,
        _users_hooks_muted(bases),
        _importable(seed["__module__"]),
        pytrees.holding_registrations() as held,
    ):
        try:
            namespace = installed.__prepare__(name, bases)
            for key, value in (seed | declared if fields else seed).items():
                namespace[key] = value
            cls: type = installed.__new__(meta, name, bases, namespace)
            installed.__init__(cls, name, bases, namespace)
        except Exception:
            log_ignored("running a metaclass")
            cls = type.__new__(meta, name, bases, dict(seed))
    current.get().unfinished[id(cls)] = cls, held
    return cls


def fill_class(cls: Any, state: tuple[dict[str, Any], Any, list[type]]) -> None:
    context = current.get()
    if id(cls) not in context.unfinished:
        return
    _, held = context.unfinished.pop(id(cls))
    namespace, registration, virtual_subclasses = state
    for name in recipes.class_namespace(cls):
        if not name.startswith("__") or name not in (*namespace, "__doc__"):  # The rest then take the original's order.
            type.__delattr__(cls, name)
    for name, value in namespace.items():
        type.__setattr__(cls, name, value)
    for subclass in virtual_subclasses:
        cls.register(subclass)
    if registration:
        with _one_at_a_time:
            pytrees.register(cls, registration, held, context.doubts.append)


@contextlib.contextmanager
def _users_hooks_muted(bases: tuple[type, ...]) -> Iterator[None]:
    ancestors = {ancestor for base in bases for ancestor in base.__mro__ if "__init_subclass__" in vars(ancestor)}
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in ancestors if not packages.installed_name(cls)}
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)


@contextlib.contextmanager
def _importable(module: str) -> Iterator[None]:
    """`dataclasses` looks a class's module up, and fails without one."""
    stand_in = types.ModuleType(module)
    sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]
