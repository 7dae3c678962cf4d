"""NumPyro and BlackJAX."""

from .rules import Rules, State

RULES = Rules(
    reviewed="numpyro blackjax multipledispatch",
    bookkeeping={
        "multipledispatch": "_ordering",  # It is sorted at the first call.
        "numpyro": "_cache",  # `cached_by` gives a function this memo table at its first call.
    },
    carried=(
        State("numpyro.distributions.distribution", "_VALIDATION_ENABLED"),
        State("numpyro.distributions.distribution", "Distribution._validate_args"),
        State("numpyro.util", "_DISABLE_CONTROL_FLOW_PRIM"),
    ),
    handlers={State("numpyro.primitives", "_PYRO_STACK"): "a NumPyro handler"},
)
