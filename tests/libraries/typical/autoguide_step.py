import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal


def model():
    numpyro.sample("seen", dist.Normal(numpyro.sample("mean", dist.Normal()), 1), obs=0.5)


svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
state = svi.init(jax.random.key(0))


@jax.jit
def step(state):
    return svi.update(state)[0]
