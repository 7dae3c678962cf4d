import jax
import jax.numpy as jnp
import optax

config = {"rate": 1e-2, "decay": 0.9, "log": f"logs/{id(jax)}.txt"}
params = {"hidden": jnp.full((3, 3), 0.1), "output": jnp.full(3, 0.2)}
schedule = optax.join_schedules([optax.linear_schedule(0, 1e-2, 2), optax.cosine_decay_schedule(1e-2, 20)], [2])
groups = {"hidden": optax.inject_hyperparams(optax.adam)(schedule), "output": optax.sgd(1e-2, momentum=0.9)}
optimizer = optax.chain(optax.clip(1.0), optax.multi_transform(groups, {name: name for name in params}))
state = jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), (params, optimizer.init(params)))


@jax.jit
def step(state):
    params, moments = state
    grads = jax.grad(lambda p: optax.l2_loss(jax.nn.relu(p["hidden"]) @ p["output"]).sum() * config["decay"])(params)
    updates, moments = optimizer.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments
