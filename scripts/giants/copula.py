"""The Hessian of one long scalar log-likelihood."""

import jax
import numpy as np
from workloads.likelihoods import log_likelihood


def job(size=16):
    theta = np.linspace(0.4, 0.9, 3 * size, dtype=np.float32)
    return jax.hessian(log_likelihood(size, 0.3)), (theta, [0.3 + 0.02 * i for i in range(size)], {"time": 1.5})
