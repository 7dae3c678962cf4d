"""Libraries' own jits, and static data that holds functions: live, from the cache and from a bundle."""

import pytest
from checks import need_nnx

# Each defines `step`, its `arguments`, and `train`, which gives the losses of three steps.
PROGRAMS = {
    "nnx.jit": """
        import optax
        from flax import nnx
        @nnx.jit
        def step(model, optimizer, batch):
            loss, grads = nnx.value_and_grad(lambda model: (model(batch) ** 2).sum())(model)
            optimizer.update(model, grads)
            return loss
        def arguments(rate=0.01):
            model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
            return model, nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param), x
        def train(step, *given): return [float(step(*given)) for _ in range(3)]
    """,
    "filter_jit": """
        import equinox as eqx
        @eqx.filter_jit
        def step(model, rate, batch):
            loss, grads = eqx.filter_value_and_grad(lambda model: (model(batch) ** 2).sum())(model)
            return eqx.apply_updates(model, jax.tree.map(lambda grad: -rate * grad, grads)), loss
        def arguments(rate=0.01): return eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), rate, x
        def train(step, model, rate, batch):
            losses = []
            for _ in range(3):
                model, loss = step(model, rate, batch=batch)
                losses.append(float(loss))
            return losses
    """,
    "TrainState": """
        import flax.linen as nn, optax
        from flax.training.train_state import TrainState
        def step(state, batch):
            loss, grads = jax.value_and_grad(lambda params: (state.apply_fn(params, batch) ** 2).sum())(state.params)
            return state.apply_gradients(grads=grads), loss
        def arguments(rate=0.01):
            model, tx = nn.Dense(2), optax.adam(optax.cosine_decay_schedule(rate, 10))
            return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=tx), x
        def train(step, state, batch):
            losses = []
            for _ in range(3):
                state, loss = step(state, batch)
                losses.append(float(loss))
            return losses
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_trains_as_it_did(box, name):
    if "nnx" in name:
        need_nnx()
    box.script(
        PROGRAMS[name],
        """
        if sys.argv[1] == "bundle":
            loaded = cf.load("step.bundle")["step"]
            with cf.no_compile():
                losses = train(loaded, *arguments())
            with raises(TypeError, match="It was saved for"):
                train(loaded, *arguments(0.02))
        else:
            function = cf.compile_all(step, arguments())
            losses = train(function, *arguments())
            went(function, sys.argv[1])
            cf.save({"step": function}, "step.bundle")
        assert losses == train(step if hasattr(step, "lower") else jax.jit(step), *arguments()) and losses[2] < losses[0]
        """,
    )
    box.run("worker"), box.run("cached"), box.run("bundle")
    box.run("bundle", XLA_FLAGS="--xla_cpu_enable_fast_min_max=false --xla_cpu_parallel_codegen_split_count=3")
