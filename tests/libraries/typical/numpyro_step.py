import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO

flips = jnp.array([1.0, 1, 0, 1])


def model(flips):
    fairness = numpyro.sample("fairness", dist.Normal(0, 1))
    with numpyro.plate("flips", len(flips)):
        numpyro.sample("seen", dist.Bernoulli(logits=fairness), obs=flips)


def guide(flips):
    scale = numpyro.param("scale", 1.0, constraint=constraints.positive)
    numpyro.sample("fairness", dist.Normal(numpyro.param("mean", 0.0), scale))


svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
state = svi.init(jax.random.key(0), flips)


@jax.jit
def step(state):
    return svi.update(state, flips)[0]
