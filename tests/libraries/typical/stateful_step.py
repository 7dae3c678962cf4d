import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from beartype import beartype
from jaxtyping import Array, Float, jaxtyped


class Model(eqx.Module):
    cell: eqx.nn.GRUCell
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.cell, self.norm = eqx.nn.GRUCell(2, 4, key=key), eqx.nn.BatchNorm(4, "batch", mode="batch")

    def __call__(self, sequence, statistics):
        last, _ = jax.lax.scan(lambda hidden, item: (self.cell(item, hidden), None), jnp.zeros(4), sequence)
        return self.norm(last, statistics)


@jaxtyped(typechecker=beartype)
def error(outputs: Float[Array, "batch 4"]) -> Float[Array, ""]:
    return ((outputs - jnp.arange(4)) ** 2).mean()


def loss(model, statistics):
    sequences = jnp.linspace(0, 1, 30).reshape(3, 5, 2)
    outputs, statistics = jax.vmap(model, (0, None), (0, None), axis_name="batch")(sequences, statistics)
    return error(outputs), statistics


model, statistics = eqx.nn.make_with_state(Model)(jax.random.key(0))
optimizer = optax.adamw(1e-2)
state = model, statistics, optimizer.init(eqx.filter(model, eqx.is_inexact_array))


@eqx.filter_jit
def step(state):
    model, statistics, moments = state
    grads, statistics = eqx.filter_grad(loss, has_aux=True)(model, statistics)
    updates, moments = optimizer.update(grads, moments, eqx.filter(model, eqx.is_inexact_array))
    return eqx.apply_updates(model, updates), statistics, moments
