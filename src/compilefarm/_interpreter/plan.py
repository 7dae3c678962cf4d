"""A jaxpr as a flat list of steps over numbered slots, and the loop that runs them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jax import jaxprs
from .._jax.jaxprs import HALVES, dtype_of
from . import allowance, exactness
from . import rules as rules
from .allowance import Cost
from .table import RULES, NoRule, Rule

_WORTH_FREEING = 1 << 12  # Bytes.
_TO_DISPATCH = 1e-4  # Seconds.


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: list[int]
    results: int | slice
    freed: list[int]


class Plan:
    """Call it with a jaxpr's arguments, for a list of its results."""

    def __init__(self, slots: list[Any], steps: list[_Step], types: list[Any], results: list[int], cost: Cost) -> None:
        """`types` are those of the slots. The arguments come first, and the constants are filled in."""
        self._slots, self._steps, self._results, self.cost = slots, steps, results, cost
        self._unchecked: list[Any] | None = types
        self.is_elementwise = False

    def __call__(self, *arguments: Any) -> list[Any]:
        results = self._run(arguments, self._unchecked)
        self._unchecked = None  # Types do not depend on values.
        return results

    def over_arrays(self, *arguments: Any) -> list[Any]:
        """Apply a plan for scalars to each item."""
        if not self.is_elementwise:
            raise NoRule("a reduction's function is not elementwise")
        return [np.broadcast_to(result, arguments[0].shape) for result in self._run(arguments, None)]

    def _run(self, arguments: Sequence[Any], types: list[Any] | None) -> list[Any]:
        slots = self._slots.copy()
        slots[: len(arguments)] = arguments
        for function, operands, results, freed in self._steps:
            slots[results] = function(*[slots[place] for place in operands])
            if types:
                _check(function, slots, types, results)
            for place in freed:
                slots[place] = None
        return [slots[place] for place in self._results]


def _check(function: Any, slots: list[Any], types: list[Any], results: int | slice) -> None:
    for place in range(len(types))[results] if isinstance(results, slice) else [results]:
        if len(slots) != len(types) or (slots[place].shape, slots[place].dtype) != (
            types[place].shape,
            dtype_of(types[place]),
        ):
            raise NoRule(f"{function} did not give a {types[place]}")


@functools.lru_cache(maxsize=4096)
def _size(aval: Any) -> int:
    if (dtype := dtype_of(aval)) is None:
        raise NoRule(f"NumPy has no {aval}")
    return int(aval.size * dtype.itemsize)


class Planner:
    """Makes the plan of one program. Raises `NoRule` if there can be none, or with `is_exact` none with XLA's bits."""

    def __init__(self, jaxpr: Any, is_exact: bool) -> None:
        self._is_exact, self._plans = is_exact, dict[int, tuple[Any, Plan]]()
        self._is_stock, self._alone = functools.cache(jaxprs.is_stock), 0
        self._constants: list[tuple[Any, Any, Any]] = []  # Each as it was given, with its type and our copy.
        self._constant_bytes, self._substitutes = 0, dict[Any, tuple[Callable[..., list[Any]], Cost]]()
        if is_exact:
            exactness.rounds(jaxpr, {})
        self.plan, self._plans = self._plan_of(jaxpr), {}
        if self.plan.cost.bytes + self._constant_bytes > allowance.MOST_BYTES:
            raise NoRule("its values would take too much memory")
        if self._alone * allowance.SMALLEST_COMPILE > self.plan.cost.to_compile / 2:
            raise NoRule("compiling it whole is cheaper than compiling the equations that have no rule")

    def has_its_constants(self) -> bool:
        """JAX reads captured arrays when it lowers. If they have changed since the first call, that is too late."""
        return all(
            copy.tobytes() == jaxprs.to_numpy(given, aval).tobytes()
            if isinstance(given, np.ndarray)
            else not given.is_deleted()
            for given, aval, copy in self._constants
        )

    def _constant(self, given: Any, aval: Any) -> Any:
        self._constant_bytes += _size(aval)
        if self._constant_bytes > allowance.MOST_BYTES:
            raise NoRule("its constants would take too much memory")
        copy = jaxprs.to_numpy(given, aval).copy()[()]
        if isinstance(given, np.ndarray) or hasattr(given, "is_deleted"):
            self._constants.append((given, aval, copy))
        return copy

    def _plan_of(self, jaxpr: Any) -> Plan:
        if id(jaxpr) not in self._plans:
            self._plans[id(jaxpr)] = jaxpr, self._flatten(*jaxprs.opened(jaxpr))
        return self._plans[id(jaxpr)][1]

    def _flatten(self, jaxpr: Any, constants: Sequence[Any]) -> Plan:
        places: dict[int, int] = {}
        slots, types = list[Any](), list[Any]()

        def place_of(variable: Any, value: Any = None) -> int:
            if id(variable) not in places:
                value = getattr(variable, "val", value)  # A literal has one.
                places[id(variable)] = len(slots)
                slots.append(None if value is None else self._constant(value, variable.aval))
                types.append(variable.aval)
            return places[id(variable)]

        for variable in jaxpr.invars:
            place_of(variable), _size(variable.aval)
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            place_of(variable, value)
        steps, sizes, is_elementwise = list[_Step](), dict[int, int](), True
        equations = seconds = held = most = 0.0
        for equation, last_used in _live(jaxpr):
            operands = list(map(place_of, equation.invars))
            results = range(len(slots), len(slots) + len(equation.outvars))
            for variable in equation.outvars:
                places.pop(id(variable), None)
                sizes[id(variable)] = _size(variable.aval)
                held += sizes[id(variable)]
                place_of(variable)
            function, cost, rule = self._step(equation)
            is_elementwise &= bool(rule and rule.is_elementwise)
            equations, seconds, most = equations + cost.equations, seconds + cost.seconds, max(most, held + cost.bytes)
            freed = [each for each in last_used if sizes.get(each, 0) >= _WORTH_FREEING]
            held -= sum(map(sizes.pop, freed))
            where = slice(results.start, results.stop) if equation.primitive.multiple_results else results.start
            steps.append(_Step(function, operands, where, [places[each] for each in freed]))
        plan = Plan(slots, steps, types, list(map(place_of, jaxpr.outvars)), Cost(int(equations), seconds, int(most)))
        plan.is_elementwise = is_elementwise
        return plan

    def _step(self, equation: Any) -> tuple[Callable[..., Any], Cost, Rule | None]:
        name, parameters = equation.primitive.name, jaxprs.parameters(equation)
        if not self._is_exact:
            parameters.pop("accuracy", None)
        rule = RULES.get(name) if self._is_stock(equation.primitive) else None
        if rule and parameters.keys() <= rule.takes | rule.ignores and not equation.ctx.xla_metadata:
            return (*self._by_rule(equation, rule, parameters), rule)
        if self._is_exact:
            raise NoRule(f"{name} has no rule for its parameters")
        if (kind := jaxprs.kind_of(equation)) not in self._substitutes:
            self._substitutes[kind] = self._substitute(equation)
        function, cost = self._substitutes[kind]
        return function if equation.primitive.multiple_results else lambda *values: function(*values)[0], cost, None

    def _substitute(self, equation: Any) -> tuple[Callable[..., list[Any]], Cost]:
        """For a primitive with no rule: the Python function that it is lowered by, or else its own executable."""
        if lowering := jaxprs.python_lowering(equation):
            return (plan := self._plan_of(lowering)), plan.cost
        if equation.effects or "callback" in equation.params or not (alone := jaxprs.compiled_alone(equation)):
            raise NoRule(f"{equation.primitive.name} has no rule")
        self._alone += 1
        return alone, Cost(1, allowance.of_equation(equation, ()).seconds + _TO_DISPATCH)

    def _by_rule(self, equation: Any, rule: Rule, parameters: dict[str, Any]) -> tuple[Callable[..., Any], Cost]:
        function, inner = rule.function, list[Cost]()
        outs = [variable.aval for variable in equation.outvars]
        if rule.takes:
            offered = {"out": outs and outs[0], "outs": outs, "equation": equation, "is_exact": self._is_exact}
            given = {name: value for name, value in (parameters | offered).items() if name in rule.takes}
            for name, value in given.items():
                if name == "branches":
                    given[name] = list(map(self._branch, value))
                    inner += [getattr(branch, "cost", Cost()) for branch in given[name]]
                elif jaxprs.is_jaxpr(value):
                    given[name] = self._plan_of(value)
                    inner.append(given[name].cost)
            function = functools.partial(function, **given)
        if not rule.takes_halves and any(
            dtype_of(each.aval) in HALVES for each in (*equation.invars, *equation.outvars)
        ):
            function = functools.partial(_in_float32, function, outs, equation.primitive.multiple_results)
        cost = allowance.of_equation(equation, inner)
        return exactness.guarded(function, equation) if self._is_exact else function, cost

    def _branch(self, jaxpr: Any) -> Callable[..., Any]:
        """One that has no plan matters only if it is taken. Checks for errors keep their callbacks in such branches."""
        try:
            return self._plan_of(jaxpr)
        except NoRule as reason:
            if self._is_exact:
                raise
            return functools.partial(_give_up, str(reason))


def _give_up(reason: str, *_: Any) -> None:
    raise NoRule(reason)


def _in_float32(function: Callable[..., Any], outs: list[Any], is_list: bool, *operands: Any) -> Any:
    results = function(*(x.astype(np.float32) if x.dtype in HALVES else x for x in operands))
    pairs = zip(results if is_list else [results], outs, strict=True)
    rounded = [x.astype(out.dtype) if dtype_of(out) in HALVES else x for x, out in pairs]
    return rounded if is_list else rounded[0]


def _live(jaxpr: Any) -> list[tuple[Any, set[int]]]:
    """The equations that matter, each with the ids of the variables that nothing needs after it."""
    needed, found = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            last_used = {*map(id, equation.invars), *map(id, equation.outvars)} - needed
            needed |= last_used
            found.append((equation, last_used))
    return found[::-1]
