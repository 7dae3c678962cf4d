"""What many functions share is held and packed once."""

import jax
import numpy as np
from checks import went, x
from hypothesis import given
from hypothesis import strategies as st

from compilefarm._fingerprint import tables
from compilefarm._storage.entry import Entry

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.tuples(inner, inner),
    max_leaves=3,
)


@given(
    st.lists(PLAIN, min_size=1, max_size=4), PLAIN, st.sampled_from([list, tuple, lambda items: dict(enumerate(items))])
)
def test_a_table_comes_back_the_same_and_any_change_shows(items, other, make):
    table, changed = make(items * 300), make([*(items * 300)[1:], other])
    assert repr(tables.unpacked(tables.packed(table))) == repr(table)
    assert repr(table) == repr(changed) or tables.packed(table) != tables.packed(changed)


def test_only_what_cannot_change_inside_is_a_table():
    assert [tables.packed([item] * 300) for item in ([], ((), [1]), np.ones(2), range(2))] == [None] * 4
    assert repr(tables.unpacked(tables.packed([np.float32(1.5)] * 300))) == repr([np.float32(1.5)] * 300)


def test_a_shared_table_is_read_changed_and_written(farm):
    table = {f"word{number}": float(number) for number in range(5000)}

    def ask(route):
        functions = farm.compile_all([lambda a, k=k: a * table[f"word{k}"] for k in (2, 3)], (x,))
        for function in functions:
            went(function, *route)
        return [function(x)[0] for function in functions]

    assert ask(["worker"]) == ask(["cached"]) == [2, 3]
    table["word3"] = 9.0
    assert ask(["worker", "retraced"]) == [2, 9]
    went(farm.compile_all(lambda a: a * table.setdefault(str(a.shape), 7.0), (x,)), "worker")
    assert table["(3,)"] == 7


def test_functions_that_capture_one_array_share_it(farm):
    weights = np.random.default_rng(0).random(1 << 18, np.float32)
    functions = farm.compile_all([lambda a, k=k: (a[0] * weights)[k] for k in range(3)], (x,))
    assert [float(function(x)) for function in functions] == weights[:3].tolist()
    assert sum(array.nbytes == weights.nbytes for array in jax.live_arrays()) <= 1


def test_a_large_entry_that_is_set_aside_is_whole():
    entry = Entry.of({}, np.random.default_rng(0).bytes(17 << 20))
    kept = entry.set_aside()
    assert type(kept.packed) is not bytes and (kept.body(), kept.encode()) == (entry.body(), entry.encode())
