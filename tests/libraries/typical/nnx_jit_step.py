import jax.numpy as jnp
import optax
from flax import nnx


class Model(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.out = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, inputs):
        return self.out(nnx.relu(self.dropout(self.norm(self.linear(inputs)))))


@nnx.jit
def train(model, optimizer, metrics):
    loss, grads = nnx.value_and_grad(lambda model: (model(jnp.eye(2)) ** 2).mean())(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)


model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(1e-2, 50)), wrt=nnx.Param)
graph, state = nnx.split((model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))))


def step(state):
    parts = nnx.merge(graph, state, copy=True)
    train(*parts)
    return nnx.state(parts)
