import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

args = argparse.Namespace(rate=1e-3, classes=10, out=f"runs/{id(nn)}")


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = nn.avg_pool(nn.relu(nn.Conv(4, (3, 3))(images)), (2, 2), (2, 2))
        return nn.Dense(args.classes)(hidden.reshape(len(hidden), -1))


images, labels = jnp.linspace(0, 1, 2 * 36).reshape(2, 6, 6, 1), jnp.array([3, 7])
schedule = optax.warmup_cosine_decay_schedule(0.0, args.rate, 2, 100)
state = train_state.TrainState.create(
    apply_fn=CNN().apply, params=CNN().init(jax.random.key(0), images)["params"], tx=optax.adamw(schedule)
)


@jax.jit
def step(state):
    def loss(params):
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))
