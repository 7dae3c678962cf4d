import haiku as hk
import jax
import jax.numpy as jnp
import optax


def forward(images, is_training):
    hidden = hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(images), is_training)
    return hk.nets.MLP([8, 3])(hk.dropout(hk.next_rng_key(), 0.1, jax.nn.relu(hidden)))


network, images, optimizer = hk.transform_with_state(forward), jnp.eye(4), optax.rmsprop(1e-2)
params, statistics = network.init(jax.random.key(0), images, True)
state = params, statistics, optimizer.init(params)


@jax.jit
def step(state):
    def loss(params):
        logits, statistics = network.apply(params, state[1], jax.random.key(1), images, True)
        return (logits**2).mean(), statistics

    grads, statistics = jax.grad(loss, has_aux=True)(state[0])
    updates, moments = optimizer.update(grads, state[2])
    return optax.apply_updates(state[0], updates), statistics, moments
