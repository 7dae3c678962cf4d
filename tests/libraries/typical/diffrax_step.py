import diffrax
import jax
import jax.numpy as jnp

term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
solver, controller = diffrax.Dopri5(), diffrax.PIDController(rtol=1e-4, atol=1e-6)
state = jnp.array([1.0, 2.0])


@jax.jit
def step(y0):
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, y0, args=0.5, stepsize_controller=controller).ys[-1]
