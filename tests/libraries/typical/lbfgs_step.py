import jax
import jax.numpy as jnp
import optax


class Fit:
    def __init__(self, folder):
        self.folder, self.stiffness, self.solver = folder, 100.0, optax.lbfgs()

    def cost(self, point):
        return jnp.sum(self.stiffness * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2)

    def step(self, state):
        point, memory = state
        value, grad = optax.value_and_grad_from_state(self.cost)(point, state=memory)
        updates, memory = self.solver.update(grad, memory, point, value=value, grad=grad, value_fn=self.cost)
        return optax.apply_updates(point, updates), memory


fit = Fit(folder=f"fits/{id(jax)}")
state = jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), (jnp.zeros(3), fit.solver.init(jnp.zeros(3))))
step = jax.jit(fit.step)
