"""What `explain` says."""

import linecache
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._errors import summary
from .._files import working_folder
from .._jax import objects
from .._jax.census import Census, Line
from .._jax.signature import Signature, parameter_names
from .._sizes import format_size
from .._steps.values import Request
from .examine import Finding

_MOST = 5
_MANY_VALUES = 4


def on_job(finding: Finding) -> list[str]:
    name, route, reason, error = finding.result[:4]
    if error:
        return [f"{name}: would fail: {summary(error).replace(f'{name}: ', '', 1)}"]
    verdict = "would hit" if route == "cached" else f"would {'go local' if route == 'local' else 'miss'}: {reason}"
    return [f"{name}: {verdict}", *(f"  {line}" for line in (_on_census(finding.census) if finding.census else ()))]


def _place(line: Line | None) -> str:
    if line is None:
        return "installed code"
    file, number = line
    return f"{file.removeprefix(os.path.join(working_folder(), ''))}:{number}"


def _on_census(census: Census) -> Iterator[str]:
    total = sum(census.operations.values())
    yield f"{total:,} operation{'' if total == 1 else 's'}" + (", most from:" if total else ".")
    for line, count in census.operations.most_common(_MOST):
        if count * 50 >= total:
            yield f"  {count:9,}  {_place(line)}  {linecache.getline(*line).strip()[:70] if line else ''}".rstrip()
    for loop in sorted(census.loops, key=lambda loop: -loop.operations)[:_MOST]:
        yield (
            f"The loop at {_place(loop.header)} is unrolled: {_place(loop.body)} repeats {loop.repeats:,} times in the "
            f"trace, for {loop.operations:,} operations. Use jax.lax.scan or jax.lax.fori_loop, or jax.vmap if the "
            "steps are independent. More workers cannot help."
        )
    for constant in sorted(census.constants, key=lambda constant: -constant.size)[:_MOST]:
        yield (
            f"{_place(constant.line)} captures a constant of {format_size(constant.size)} ({constant.kind}). "
            "Pass it as an argument, so that it is not hashed, compiled or stored with the function."
        )


def on_static_values(jobs: Sequence[Request]) -> Iterator[list[str]]:
    """Groups of jobs of one function that differ in one static value alone."""
    groups: defaultdict[tuple[int, int | str, Signature], list[Request]] = defaultdict(list)
    for job in jobs:
        for at, static in enumerate(signature.statics if (signature := job.signature) else ()):
            assert signature
            others = signature._replace(statics=signature.statics[:at] + signature.statics[at + 1 :])
            groups[id(objects.function_of(job.jitted)), static.where, others].append(job)
    said = set()
    for (function, where, _), group in groups.items():
        if len({job.signature for job in group}) >= _MANY_VALUES and (function, where) not in said:
            said.add((function, where))
            first, code = group[0], getattr(objects.function_of(group[0].jitted), "__code__", None)
            names = parameter_names(first.jitted)
            name = names[where] if isinstance(where, int) and where < len(names) else where
            place = f" ({_place((code.co_filename, code.co_firstlineno))})" if code else ""
            yield [
                f"{first.label}{place}: {len(group)} signatures differ only in the static argument `{name}`. "
                "Make it a traced argument if no shape depends on it, or round it to fewer values."
            ]
