"""Flax, and the libraries that it is used with."""

from .rules import Rules, State

# By the name of a type, what makes another object of it. A `FlaxId` is a counter, of which only sameness matters, and a
# new one cannot collide with those that the worker has given out.
MADE_ANEW = {"flax.ids.FlaxId": ("flax.ids", "uuid")}

RULES = Rules(
    reviewed="flax optax chex haiku",
    bookkeeping={
        "flax": "uuid _STATE_DICT_REGISTRY update_context_stacks",  # For the last, see `wrappers.around_a_trace`.
        "haiku": "frame_ids",  # A counter, of which only sameness matters.
    },
    carried=(
        State("flax.core.spmd", "_axis_rules.rules", empty_by_default=True),
        State("flax.configurations", "config._values"),
        State("flax.nnx.variablelib", "VARIABLE_CONTEXT.variable_hijax_stack", empty_by_default=True),
        State("flax.nnx.variablelib", "VARIABLE_CONTEXT.variable_ref_stack", empty_by_default=True),
        State("flax.nnx.variablelib", "VARIABLE_CONTEXT.eager_shard_stack", empty_by_default=True),
        State("flax.nnx.graphlib", "GRAPH_CONTEXT.graph_mode_stack", empty_by_default=True),
        State("flax.nnx.graphlib", "GRAPH_CONTEXT.graph_updates_stack", empty_by_default=True),
    ),
    handlers={State("flax.linen.module", "_global_interceptor_stack._storage"): "a Flax method interceptor"},
    variables={"flax": "FLAX_ NNX_"},
)
