import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state


class Classifier(nn.Module):
    widths: tuple[int, ...] = (8, 3)

    def setup(self):
        self.layers = [nn.remat(nn.Dense)(width) for width in self.widths]
        self.norm, self.dropout = nn.BatchNorm(), nn.Dropout(0.1)

    @property
    def depth(self):
        return len(self.widths)

    def __call__(self, features, train):
        hidden = self.norm(nn.relu(self.layers[0](features)), use_running_average=not train)
        return self.layers[self.depth - 1](self.dropout(hidden, deterministic=not train))


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


model, features, labels = Classifier(), jnp.linspace(0, 1, 20).reshape(5, 4), jnp.arange(5) % 3
variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), features, False)
state = State.create(apply_fn=model.apply, tx=optax.sgd(0.1, 0.9), key=jax.random.key(1), **variables)


@jax.jit
def step(state):
    key, dropout = jax.random.split(state.key)

    def loss(params):
        collections = {"params": params, "batch_stats": state.batch_stats}
        logits, updates = state.apply_fn(collections, features, True, rngs={"dropout": dropout}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updates

    grads, updates = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, key=key, **updates)
