"""Assertions for tests and for the programs that they run. None of them takes compilefarm's word for anything."""

import contextlib

import jax
import numpy as np
import pytest
from tracers import sign as sign
from tracers import signers as signers

x = np.array([1, 2, 3], np.float32)
_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: _compiles.append(event) if "backend_compile" in event else None
)


def identical(got, expected):
    """The same classes, dtypes, weak types, placement and bits."""
    (got_leaves, got_tree), (expected_leaves, expected_tree) = jax.tree.flatten(got), jax.tree.flatten(expected)
    assert got_tree == expected_tree
    for ours, theirs in zip(got_leaves, expected_leaves, strict=True):
        if not isinstance(theirs, jax.Array):
            assert ours == theirs
            continue
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert ours.committed == theirs.committed
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        if jax.dtypes.issubdtype(ours.dtype, jax.dtypes.prng_key):
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes(), (ours, theirs)


def routes(function):
    return [report.route for report in function.reports]


def went(function, *allowed):
    assert function.reports
    assert set(routes(function)) <= set(allowed), function.reports


def farmed(function):
    went(function, "worker", "retraced", "cached")
    assert all("key" in report.seconds for report in function.reports)
    assert not any("tracing" in report.reason or "worker" in report.reason for report in function.reports), (
        function.reports
    )


@contextlib.contextmanager
def no_jax_compiles():
    count = len(_compiles)
    yield
    assert len(_compiles) == count, "JAX compiled something in this process"


def need_nnx():
    """Flax NNX uses private names of JAX's, so a new JAX can leave it unable to import until Flax catches up."""
    pytest.importorskip("flax.nnx", exc_type=ImportError)
