import collections
import dis
import inspect
import itertools
import sys
import types

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from compilefarm._fingerprint import bytecode
from compilefarm._fingerprint.graph import Graph
from compilefarm._fingerprint.walk import fingerprint
from compilefarm._shipping import pickler

atoms = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary(max_size=3)
)
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(atoms, inner, max_size=3)
        | st.lists(inner, max_size=3).map(collections.deque)
    ),
    max_leaves=6,
)
any_array = arrays.arrays(
    arrays.scalar_dtypes().filter(lambda dtype: dtype.isnative), arrays.array_shapes(min_dims=0, min_side=0)
)


def digest(value):
    return fingerprint(Graph(), {"value": value}).digest


@given(values, values)
def test_values_have_equal_fingerprints_only_if_they_are_spelled_alike(first, second):
    assert (digest(first) == digest(second)) == (repr(first) == repr(second))


@given(values)
def test_a_value_keeps_its_fingerprint_when_it_travels(value):
    assert digest(pickler.loads(pickler.dumps(value))) == digest(value)


@given(any_array)
def test_an_array_counts_by_content_however_it_is_laid_out(array):
    spread = np.zeros((*array.shape, 2), array.dtype)[..., 0]
    spread[...] = array
    assert digest(spread) == digest(array.copy())
    for view in spread, array.T:
        assert digest(pickler.loads(pickler.dumps(view))) == digest(view)


@given(any_array.filter(np.size), st.data())
def test_every_byte_of_an_array_counts(array, data):
    other = array.copy()
    other.reshape(-1).view(np.uint8)[data.draw(st.integers(0, array.nbytes - 1))] ^= 1
    assert digest(other) != digest(array)


def test_a_chain_of_calls_longer_than_the_recursion_limit_is_walked_and_sent():
    count, space = sys.getrecursionlimit() + 100, {"f0": jax.numpy.sin}
    exec("\n".join(f"def f{n + 1}(a): return f{n}(a)" for n in range(count)), space)
    assert digest(pickler.loads(pickler.dumps(space[f"f{count}"]))) == digest(space[f"f{count}"])


def test_something_that_only_claims_to_be_a_module_spoils_no_key(monkeypatch):
    class Library:
        __slots__ = ()
        __class__ = types.ModuleType

    monkeypatch.setitem(sys.modules, "native.lib", Library())
    assert fingerprint(Graph(), {"a sentinel": object()}).digest


def test_the_globals_found_in_a_body_are_those_that_dis_shows():
    long = compile("\n".join(f"local.a{i}; g{i}.b{i}.c; g{i}(h)" for i in range(300)), "long", "exec")
    functions = [value for module in (jax.numpy, jax.lax, dis) for value in vars(module).values()]
    codes = [inspect.unwrap(value).__code__ for value in functions if type(value) is types.FunctionType]
    for code in itertools.chain(*map(bytecode.nested, [long, *codes])):
        steps, expected = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"], set()
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                attributes = itertools.takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :])
                expected.add((step.argval, *(each.argval for each in attributes)))
        found = {(use.root, *use.attributes) for use in bytecode.reach_of_body(code)}
        assert expected <= {path[:length] for path in found for length in range(len(path) + 1)}, code
