"""The Jacobian of a long chain of small matrix products."""

import jax
import numpy as np
from workloads.jacobians import linkage


def job(size=64):
    return jax.jacfwd(linkage(size)), (np.linspace(0, 1, size, dtype=np.float32),)
