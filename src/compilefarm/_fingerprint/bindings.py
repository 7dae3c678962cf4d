"""The variables that a function of the user's names, resolved against live modules."""

import importlib.util
import inspect
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, cast

from .._errors import log_ignored
from . import packages
from .bytecode import Chain, Import, Use, reach

ABSENT: Any = object()
_HAVE_NO_FIELDS = (str, int, float, list, tuple, FunctionType)

# The import system's notes on a module. They hold paths and the module's name, and travel without counting.
MODULE_NOTES = ("__name__", "__file__", "__package__", "__path__", "__doc__", "__cached__")
_NEVER_TRAVEL = (
    "__builtins__",
    "__spec__",
    "__loader__",
    "__warningregistry__",
    "__annotations__",
    "__annotate__",
    "__conditional_annotations__",
)


@dataclass(eq=False, slots=True)
class Binding:
    """One variable of a module, or one attribute of an installed class."""

    owner: dict[str, Any] | None  # The user's namespace that holds it. None if it is installed code's.
    home: str
    name: str
    value: Any
    passed_through: bool = False  # The value is a module, and only its named attributes count.
    unordered: bool = False
    chains: frozenset[Chain] | None = None  # All that is done with the value, if that is known.

    @property
    def label(self) -> str:
        return f"`{self.home}.{self.name}`" if self.home else f"`{self.name}`"


class Bindings:
    """Resolves names, and hands out one `Binding` for each, however many functions use it."""

    def __init__(
        self, absent: frozenset[str] | None = None, follow_imports: bool = True, with_chains: bool = False
    ) -> None:
        """`absent` replays another process's answer to which modules were not yet imported."""
        self.absent, self._follow_imports = set(absent or ()), follow_imports
        self._with_chains = with_chains
        self._known: dict[tuple[Any, ...], tuple[Any, Binding]] = {}

    def of_function(self, function: FunctionType) -> list[Binding]:
        found = reach(function.__code__)
        uses = [use for use in found.uses if self._follow_imports or not isinstance(use.root, Import)]
        bindings = [binding for use in uses for binding in self._follow(function, use)]
        if found.whole_namespace:
            bindings += self.of_namespace(function.__globals__)
        return list(dict.fromkeys(bindings))

    def of_namespace(self, namespace: dict[str, Any]) -> list[Binding]:
        names = [name for name in namespace if name not in MODULE_NOTES and name not in _NEVER_TRAVEL]
        return [self._bind(namespace, name, namespace[name]) for name in names]

    def _bind(
        self, holder: Any, name: str, value: Any, through: bool = False, unordered: bool = False, chain: Chain = ()
    ) -> Binding:
        unordered = unordered and isinstance(value, set | frozenset)
        chain = chain if self._with_chains and not through and type(value) not in _HAVE_NO_FIELDS else ()
        key = id(holder), name, through, unordered, chain
        if key not in self._known:
            if isinstance(holder, type):
                owner, home = None, f"{holder.__module__}.{holder.__qualname__}"
            elif holder is sys.modules:
                owner, home = None, ""
            else:
                owner, home = None if packages.installed_home(holder) else holder, str(holder.get("__name__"))
            self._known[key] = (
                holder,
                Binding(owner, home, name, value, through, unordered, frozenset([chain]) if chain else None),
            )
        return self._known[key][1]

    def _follow(self, function: FunctionType, use: Use) -> Iterator[Binding]:
        holder: Any
        if isinstance(use.root, Import):
            *parents, name = self._imported(function, use.root)
            loaded = self._is_loaded(name)
            for package in [*parents, name]:
                module = sys.modules[package] if loaded and self._is_loaded(package) else ABSENT
                yield self._bind(sys.modules, package, module, through=module is not ABSENT)
            if not loaded:
                return
            holder, name = sys.modules, [*parents, name][0 if use.root.binds_top else -1]
            value = holder[name]
        elif use.is_free:
            holder, name, value = None, use.root, _free_variable(function, use.root)
        else:
            name = use.root
            holder = function.__globals__ if name in function.__globals__ else cast(Any, function).__builtins__
            if self._with_chains and name not in holder:  # If tracing makes it, it will be a global.
                holder = function.__globals__
            value = _resolved(holder.get(name, ABSENT))
        attributes = list(use.attributes)
        while attributes and (inner := self._enter(value, attributes[0], isinstance(use.root, Import))):
            if holder is not None:
                yield self._bind(holder, name, value, through=isinstance(value, ModuleType))
            (holder, value), name = inner, attributes.pop(0)
        if holder is not None:
            through = use.only_imported and isinstance(value, ModuleType)
            unordered = use.only_imported or (use.only_membership and not attributes)
            chain = use.chain[len(use.attributes) - len(attributes) :]
            yield self._bind(holder, name, value, through, unordered, chain)

    def _enter(self, value: Any, attribute: str, importing: bool) -> tuple[Any, Any] | None:
        """The holder and value of an attribute that can be told apart from the rest of its module or class."""
        if isinstance(value, type) and packages.installed_name(value):
            found = inspect.getattr_static(value, attribute, ABSENT)
            return None if found is ABSENT or hasattr(type(found), "__get__") else (value, found)
        if not isinstance(value, ModuleType):
            return None
        namespace = packages.namespace(value)
        dotted = f"{namespace.get('__name__')}.{attribute}"
        if importing and dotted in self.absent:
            return namespace, ABSENT
        if attribute in namespace:
            return namespace, _resolved(namespace[attribute])
        if packages.installed_home(namespace):
            try:
                return namespace, getattr(value, attribute)  # Tracing would wake a lazy attribute, so do it first.
            except Exception:
                log_ignored("waking a lazy attribute")
        elif "__getattr__" in namespace or hasattr(ModuleType, attribute):
            return None
        if importing:
            self.absent.add(dotted)
        return namespace, ABSENT

    def _is_loaded(self, name: str) -> bool:
        if sys.modules.get(name) is None:
            self.absent.add(name)
        return name not in self.absent

    @staticmethod
    def _imported(function: FunctionType, statement: Import) -> list[str]:
        """The packages and the module that an import statement loads, outermost first."""
        name = "." * statement.level + statement.module
        if statement.level and function.__globals__.get("__package__"):
            name = importlib.util.resolve_name(name, function.__globals__["__package__"])
        parts = name.split(".")
        return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _resolved(value: Any) -> Any:
    """A lazy import, which Python has from 3.15 on, counts as what it imports."""
    return value.resolve() if type(value) is getattr(types, "LazyImportType", None) else value


def _free_variable(function: FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        return cells[name].cell_contents
    except ValueError:
        return ABSENT
