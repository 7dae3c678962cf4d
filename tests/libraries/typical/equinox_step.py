import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float


class Scaled(eqx.Module):
    gain: eqx.AbstractVar[Array]

    @abc.abstractmethod
    def __call__(self, features): ...


class Model(Scaled):
    body: eqx.nn.MLP
    gain: Float[Array, ""] = eqx.field(converter=jnp.asarray)
    name: str = eqx.field(static=True, default="model")

    def __init__(self, key):
        self.body, self.gain = eqx.nn.MLP(3, 1, 4, 1, activation=jax.nn.tanh, key=key), jnp.float32(2)

    def __call__(self, features: Float[Array, " 3"]):
        return self.gain * self.body(features)


model, optimizer = Model(jax.random.key(0)), optax.adam(0.1)
state = model, optimizer.init(eqx.filter(model, eqx.is_array)), "a static value"


@eqx.filter_jit
def step(state):
    model, optimizer_state, note = state
    grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(jnp.eye(3)) ** 2))(model)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return eqx.apply_updates(model, updates), optimizer_state, note
