import jax
import jax.numpy as jnp
import optimistix as optx

times = jnp.linspace(0, 1, 8)
solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
state = jnp.array([1.0, 1.0], jnp.float32)


def residuals(guess, observed):
    return guess[0] * jnp.exp(-guess[1] * times) - observed


@jax.jit
def step(guess):
    fitted = optx.least_squares(residuals, solver, guess, args=2 * jnp.exp(-3 * times)).value
    return optx.root_find(lambda y, _: jnp.tanh(y + fitted) - y, optx.Newton(1e-5, 1e-5), fitted).value
