"""Calls, branches and loops."""

from typing import Any

import numpy as np

from ..._jax.jaxprs import dtype_of
from ..allowance import look_at_the_clock
from ..table import Exact, rule

_OF_A_JIT = "name donated_invars keep_unused inline compiler_options_kvs"
_OF_A_DERIVATIVE = "jvp_jaxpr_fun fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"

rule("jit", Exact.CALLS, ignores=_OF_A_JIT)(lambda *operands, jaxpr: jaxpr(*operands))
rule("remat2", Exact.CALLS, ignores="prevent_cse differentiated policy")(lambda *operands, jaxpr: jaxpr(*operands))
rule("closed_call eval_jaxpr custom_jvp_call custom_vjp_call", Exact.CALLS, ignores=f"name {_OF_A_DERIVATIVE}")(
    lambda *operands, call_jaxpr: call_jaxpr(*operands)
)


@rule("platform_index", Exact.INTEGERS)
def _platform_index(*, platforms: Any) -> Any:
    return np.int32(next(place for place, names in enumerate(platforms) if names is None or "cpu" in names))


@rule("cond", Exact.CALLS, ignores="branches_platforms")
def _cond(index: Any, *operands: Any, branches: Any) -> Any:
    return branches[index if 0 <= index < len(branches) else -1](*operands)


@rule("while", Exact.LOOPS)
def _while(*operands: Any, cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any) -> Any:
    for_test, rest = operands[:cond_nconsts], operands[cond_nconsts:]
    for_body, carried = rest[:body_nconsts], rest[body_nconsts:]
    while (goes_on := cond_jaxpr(*for_test, *carried)[0]).any():
        look_at_the_clock()
        after = body_jaxpr(*for_body, *carried)
        if goes_on.ndim:  # Under `vmap`, the items that have finished keep their values.
            after = [np.where(goes_on.T, new.T, old.T).T for new, old in zip(after, carried, strict=True)]
        carried = after
    return carried


@rule("scan", Exact.LOOPS, ignores="unroll")
def _scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, num_consts: int, num_carry: int, outs: Any) -> Any:
    fixed, rest = operands[:num_consts], operands[num_consts:]
    carried, scanned = rest[:num_carry], rest[num_carry:]
    stacked = [np.empty(out.shape, dtype_of(out)) for out in outs[num_carry:]]
    for step in range(length)[:: -1 if reverse else 1]:
        look_at_the_clock()
        results = jaxpr(*fixed, *carried, *[x[step] for x in scanned])
        carried = results[:num_carry]
        for stack, result in zip(stacked, results[num_carry:], strict=True):
            stack[step] = result
    return [*carried, *stacked]
