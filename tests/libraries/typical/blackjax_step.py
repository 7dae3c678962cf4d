import blackjax
import jax
import jax.numpy as jnp
from jax.scipy import stats

observed = jnp.array([0.5, 1.5, 2.0])


def log_density(position):
    return stats.norm.logpdf(observed, position["mean"], jnp.exp(position["log_scale"])).sum()


nuts = blackjax.nuts(log_density, step_size=0.1, inverse_mass_matrix=jnp.ones(2))
state = nuts.init({"mean": jnp.float32(1), "log_scale": jnp.float32(0)}), jax.random.key(0)


@jax.jit
def step(state):
    chain, key = state
    key, draw = jax.random.split(key)
    return nuts.step(draw, chain)[0], key
