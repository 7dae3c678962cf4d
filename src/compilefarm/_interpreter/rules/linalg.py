"""Linear algebra, through the LAPACK routines of SciPy's that XLA calls too."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._jax.jaxprs import HALVES
from ..table import NoRule, rule

on_matrices = functools.partial(rule, halves=True)


def _each_matrix(solve: Callable[..., Any], outs: Any, *operands: Any) -> list[Any]:
    """`solve` is given `scipy.linalg` and one matrix of each operand."""
    from scipy import linalg

    if operands[0].dtype in HALVES:
        raise NoRule("LAPACK has no 16-bit floats")
    results = [np.empty(out.shape, out.dtype) for out in outs]
    for index in np.ndindex(operands[0].shape[:-2]) if any(result.size for result in results) else ():
        for result, value in zip(results, solve(linalg, *(x[index] for x in operands)), strict=True):
            result[index] = value
    return results


def _finite(x: Any) -> Any:
    if not np.isfinite(x).all():
        raise NoRule("LAPACK may never return from a matrix that is not finite")
    return x


@on_matrices("cholesky")
def _cholesky(x: Any, *, outs: Any) -> Any:
    def solve(linalg: Any, matrix: Any) -> Any:
        lower, failure = linalg.get_lapack_funcs("potrf", [matrix])(matrix, lower=True)
        return [np.nan if failure else lower]

    return _each_matrix(solve, outs, x)[0]


@on_matrices("triangular_solve")
def _triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
    outs: Any,
) -> Any:
    def solve(linalg: Any, a: Any, b: Any) -> Any:
        options = {"side": not left_side, "lower": lower, "trans_a": transpose_a, "diag": unit_diagonal}
        return [linalg.get_blas_funcs("trsm", [a])(1, a, b, **options)]

    return _each_matrix(solve, outs, a.conj() if conjugate_a else a, b)[0]


@on_matrices("lu_pivots_to_permutation")
def _permutation(pivots: Any, *, permutation_size: int) -> Any:
    result = np.tile(np.arange(permutation_size, dtype=np.int32), (*pivots.shape[:-1], 1))
    for index in np.ndindex(pivots.shape[:-1]):
        row = result[index]
        for one, other in enumerate(pivots[index].tolist()):
            row[one], row[other] = row[other], row[one]
    return result


@on_matrices("lu")
def _lu(x: Any, *, outs: Any) -> Any:
    factors, pivots = _each_matrix(lambda linalg, a: linalg.get_lapack_funcs("getrf", [a])(a)[:2], outs[:2], x)
    return factors, pivots, _permutation(pivots, permutation_size=x.shape[-2])


@on_matrices("qr")
def _qr(x: Any, *, pivoting: bool, full_matrices: bool, outs: Any) -> Any:
    mode = "full" if full_matrices else "economic"
    return _each_matrix(lambda linalg, a: linalg.qr(a, mode=mode, pivoting=pivoting), outs, _finite(x))


@on_matrices("eigh", ignores="sort_eigenvalues")
def _eigh(x: Any, *, lower: bool, outs: Any) -> Any:
    return _each_matrix(lambda linalg, a: linalg.eigh(a, lower=lower, driver="evd")[::-1], outs, _finite(x))


@on_matrices("svd")
def _svd(x: Any, *, full_matrices: bool, compute_uv: bool, outs: Any) -> Any:
    def solve(linalg: Any, matrix: Any) -> Any:
        decompose = functools.partial(linalg.svd, matrix, full_matrices)
        if not compute_uv:
            return [decompose(compute_uv=False)]
        left, values, right = decompose()
        return values, left, right

    return _each_matrix(solve, outs, _finite(x))


@on_matrices("eig", ignores="enable_eigvec_derivs")
def _eig(x: Any, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, outs: Any) -> Any:
    def solve(linalg: Any, matrix: Any) -> Any:
        found = linalg.eig(matrix, left=compute_left_eigenvectors, right=compute_right_eigenvectors)
        return found if len(outs) > 1 else [found]

    return _each_matrix(solve, outs, _finite(x))
