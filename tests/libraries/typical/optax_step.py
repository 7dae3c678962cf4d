import jax
import jax.numpy as jnp
import optax

schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, warmup_steps=2, decay_steps=10)
decayed = optax.inject_hyperparams(optax.adamw)(schedule, mask={"weight": True, "bias": False})
optimizer = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), decayed), every_k_schedule=2)
params = {"weight": jnp.ones(3), "bias": jnp.zeros(())}
state = params, optimizer.init(params)


@jax.jit
def step(state):
    params, optimizer_state = state
    grads = jax.grad(lambda p: optax.l2_loss(p["weight"] + p["bias"]).sum())(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state
