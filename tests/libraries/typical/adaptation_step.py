import blackjax
import jax
import jax.numpy as jnp
from jax.scipy import stats

observed = jnp.linspace(8, 12, 20)
state = {"location": jnp.ones((), jnp.float32), "log_scale": jnp.ones((), jnp.float32)}


def log_density(position):
    return stats.norm.logpdf(observed, position["location"], jnp.exp(position["log_scale"])).sum()


warmup = blackjax.window_adaptation(blackjax.hmc, log_density, num_integration_steps=4)


@jax.jit
def step(position):
    (adapted, parameters), _ = warmup.run(jax.random.key(0), position, num_steps=25)
    return blackjax.hmc(log_density, **parameters).step(jax.random.key(1), adapted)[0].position
