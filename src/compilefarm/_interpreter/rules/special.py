"""Special functions, through SciPy. It is slow to import, so that waits for the first use."""

import functools
import math
from typing import Any

import numpy as np

from .elementwise import elementwise

_IN_SCIPY = {
    "lgamma": "gammaln",
    "zeta": "zeta",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
}
_IN_SCIPY |= {"igamma": "gammainc", "igammac": "gammaincc", "regularized_incomplete_beta": "betainc"}
_FEW = 64
# From M. Giles, "Approximating the erfinv function" (2010), which XLA uses too: for the centre, and for the tails.
_CENTRE = 2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3, -4.17768164e-3
_TAILS = -2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3, 9.43887047e-3
_CENTRE_ENDS, _TAILS_END = (0.246640727, 1.50140941), (1.00167406, 2.83297682)


def _scipy(name: str, *operands: Any) -> Any:
    from scipy import special

    with special.errstate(all="ignore"):
        return getattr(special, name)(*operands).astype(operands[-1].dtype)


def _error_function(name: str, x: Any) -> Any:
    """Most networks need a few values of it to initialise their weights, and those are not worth importing SciPy."""
    return _scipy(name, x) if x.size > _FEW else np.vectorize(getattr(math, name), [x.dtype])(x)


for _name, _in_scipy in _IN_SCIPY.items():
    elementwise(_name)(functools.partial(_scipy, _in_scipy))
elementwise("erf")(functools.partial(_error_function, "erf"))
elementwise("erfc")(functools.partial(_error_function, "erfc"))
elementwise("digamma")(lambda x: np.where(x == 0, np.nan, _scipy("psi", x)))


@elementwise("erf_inv")
def _inverse_erf(x: Any) -> Any:
    """Every normal random number needs it, so single precision does without SciPy."""
    if x.dtype != np.float32:
        return _scipy("erfinv", x)

    def polynomial(at: Any, *coefficients: float) -> Any:
        return functools.reduce(lambda total, each: total * at + each, coefficients)

    w = -np.log1p(-x * x)
    slope = np.where(
        w < 5, polynomial(w - 2.5, *_CENTRE, *_CENTRE_ENDS), polynomial(np.sqrt(w) - 3, *_TAILS, *_TAILS_END)
    )
    return np.where(abs(x) == 1, np.inf, slope) * x
