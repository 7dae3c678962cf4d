"""A hierarchical model in PyMC, sampled by NumPyro."""

import numpy as np
import pymc as pm

y = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
sigma = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
if __name__ == "__main__":
    with pm.Model():
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        eta = pm.Normal("eta", 0, 1, shape=8)
        theta = pm.Deterministic("theta", mu + tau * eta)
        pm.Normal("obs", theta, sigma, observed=y)
        idata = pm.sample(
            300,
            tune=300,
            chains=2,
            nuts_sampler="numpyro",
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
        )
    t = idata.posterior["theta"].values
    print(t.mean())
