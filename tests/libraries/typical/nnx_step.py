import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Count(nnx.Variable):
    pass


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)])
        self.dropout, self.calls = nnx.Dropout(0.1, rngs=rngs), Count(jnp.zeros((), jnp.int32))

    def __call__(self, features):
        self.calls[...] += 1
        return self.layers[1](self.dropout(nnx.relu(self.layers[0](features))))


network = Network(nnx.Rngs(0))
graph, state = nnx.split((network, nnx.Optimizer(network, optax.adam(0.1), wrt=nnx.Param)))


@jax.jit
def step(state):
    network, optimizer = nnx.merge(graph, state)
    optimizer.update(network, nnx.grad(lambda network: jnp.mean(network(jnp.ones((2, 4))) ** 2))(network))
    return nnx.state((network, optimizer))
