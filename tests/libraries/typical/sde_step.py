import diffrax
import jax
import jax.numpy as jnp

state = jnp.array(1.0, jnp.float32)


@jax.jit
def step(start):
    noise = diffrax.VirtualBrownianTree(0, 1, tol=1e-2, shape=(), key=jax.random.key(0))
    terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: -y), diffrax.ControlTerm(lambda t, y, _: 0.1 * t, noise))
    return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 0.1, start, saveat=diffrax.SaveAt(dense=True)).evaluate(
        0.9
    )
