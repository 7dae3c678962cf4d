"""Importing this logs each call into XLA's compiler. JAX's own compile event fires on a cache hit too."""

from checks import sign
from jaxlib._jax import Client

_stock = Client.compile_and_load


def _logged(*args, **kwargs):
    sign("compilers")
    return _stock(*args, **kwargs)


Client.compile_and_load = _logged
