import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive, log_likelihood

errors, effects = jnp.array([15.0, 10.0, 16.0]), jnp.array([28.0, 8.0, -3.0])
state = jax.random.key(0), jnp.zeros((), jnp.float32)


def schools(observed=None):
    mean, spread = numpyro.sample("mean", dist.Normal(0, 5)), numpyro.sample("spread", dist.HalfCauchy(5))
    with (
        numpyro.plate("schools", 3),
        numpyro.handlers.reparam(config={"effect": numpyro.infer.reparam.LocScaleReparam(0)}),
    ):
        numpyro.sample("seen", dist.Normal(numpyro.sample("effect", dist.Normal(mean, spread)), errors), obs=observed)


@jax.jit
def step(state):
    key, draw = jax.random.split(state[0])
    samples = Predictive(schools, num_samples=5)(draw)
    return key, log_likelihood(schools, samples, effects)["seen"].sum()
