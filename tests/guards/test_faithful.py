"""What a worker's copy of a value might lose: an array's strides, a number's identity, a set's order, a weak link."""

import math

import jax
import numpy as np
import pytest
from checks import farmed, identical, went, x
from clusters import install
from hypothesis import given
from hypothesis import strategies as st

from compilefarm._fingerprint import makers
from compilefarm._guards import identity
from compilefarm._shipping import pickler

BLOCK = np.random.default_rng(0).normal(size=(30, 40, 50)).astype("f")
VIEWS = [BLOCK, BLOCK.transpose(1, 0, 2), BLOCK[::-1], BLOCK[:, ::2], np.broadcast_to(BLOCK[0], (7, 40, 50))]


@given(
    st.permutations(range(3)),
    st.tuples(*[st.slices(6)] * 3),
    st.sampled_from(["f", "u1", ">i8", jax.dtypes.bfloat16]),
)
def test_a_copy_of_a_view_has_its_strides(order, slices, dtype):
    view = np.arange(216).astype(dtype).reshape(6, 6, 6).transpose(order)[slices]
    copy = pickler.loads(pickler.dumps(view))
    assert np.array_equal(copy, view) and copy.flags.forc == view.flags.forc
    assert view.flags.forc or (copy.strides, copy.dtype) == (view.strides, view.dtype)


@pytest.mark.slow
def test_numpy_rounds_on_a_view_as_it_does_here(farm):
    arrays = [each for view in VIEWS for each in (view, np.ascontiguousarray(view))]
    functions = [lambda a, array=array: a * array.sum() + array.ravel("K")[60] for array in arrays]
    for function, compiled in zip(functions, farm.compile_all(functions, (x,)), strict=True):
        farmed(compiled)
        identical(compiled(x), jax.jit(function)(x))


@pytest.mark.slow
def test_a_view_with_huge_gaps_is_traced_here(farm):
    column = np.zeros((3, 1 << 28), np.uint8)[:, 0]
    went(farm.compile_all(lambda a: a + column, (x,)), "local")


class Defaults:
    rate, mode = 1e-3, None


NAMES = {"np": np, "math": math, "Defaults": Defaults, "RATE": 1e-3, "NAME": "train", "MISSING": object()}


@pytest.mark.parametrize(
    ("body", "is_asked"),
    [
        *[(body, True) for body in ("a is np.nan", "math.inf is not a.clip", "a is RATE", "a[0] is Defaults.rate")],
        *[(body, True) for body in ("a is NAME", "np.nan in a", "a in (None, np.nan)", "type(a) is set")],
        *[(body, False) for body in ("RATE is None", "RATE is True", "Defaults.rate is MISSING", "a is Defaults.mode")],
        *[(body, False) for body in ("a is MISSING", "a == RATE", "a in (RATE, NAME)", "isinstance(a, set), np.nan")],
    ],
)
def test_only_the_identity_of_a_value_is_refused(body, is_asked):
    assert bool(identity.asked_by(eval(f"lambda a: ({body})").__code__, NAMES, is_users=True)) == is_asked


@pytest.mark.slow
def test_a_default_is_the_very_number_that_it_was_given(farm):
    def function(a, fill=np.nan):
        return a * (1 + (fill is np.nan))

    assert farm.compile_all(function, (x,))(x)[0] == 2


@pytest.mark.parametrize(("is_frozen", "text"), [(False, "{3, 1, 2}"), (True, "frozenset({3, 1, 2})")])
def test_a_copy_of_a_set_prints_in_its_order(is_frozen, text):
    assert str(makers.ordered_set(is_frozen, [3, 1, 2])) == text


def test_a_copy_of_a_set_pops_in_its_order():
    copy = makers.ordered_set(False, [3, 1, 2])
    assert [copy.pop() for _ in range(3)] == [3, 1, 2]
    with pytest.raises(KeyError):
        copy.pop()


LIBRARY = """
import weakref
class Child:
    def __init__(self, parent, salt): self._parent, self.hash_salt = parent and weakref.ref(parent), salt
    def __getstate__(self): return {"_parent": None, "hash_salt": 1}
    def gain(self): return self.hash_salt * (self._parent().gain if self._parent else 1)
"""


def test_what_an_installed_classs_hooks_drop_still_counts(box):
    install(box.home / "site-packages", "lib", "1", LIBRARY)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        class Parent: gain = 5
        children = lib.Child(parent := Parent(), 1), lib.Child(None, 5)
        functions = cf.compile_all([lambda a, child=child: a * child.gain() for child in children], (x,))
        assert [function(x)[0] for function in functions] == [5, 5]
    """).run()


PACKER = """
import jax.numpy as jnp
NAMES = frozenset("abcdefg")
def built(d): return jnp.stack([d[name] for name in set(d)])
def kept(d): return jnp.stack([d[name] for name in NAMES])
def derived(d, names): return jnp.stack([d[name] for name in names - {"a"}])
def blind(d): return jnp.stack([d[name] for name in sorted(set(d)) if name in NAMES])
"""


def test_a_library_iterates_a_set_in_this_processs_order(box):
    install(box.home / "site-packages", "lib", "1", PACKER)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        d, names = {name: np.float32(ord(name)) for name in "abcdefg"}, set("abcdefg")
        functions = [lib.blind, lib.built, lib.kept, lambda d: lib.derived(d, names)]
        for function, compiled in zip(functions, cf.compile_all(functions, (d,), workers=1)):
            identical(compiled(d), jax.jit(function)(d))
            print(compiled.reports[0].code == "hash_seed", routes(compiled) == ["cached"])
    """)
    refused, hit, missed = "True False", "False True", "False False"
    assert box.run(PYTHONHASHSEED="random").stdout.splitlines() == [missed, *[refused] * 3]
    for seed, expected in ("1", missed), ("1", hit), ("2", missed):
        assert box.run(PYTHONHASHSEED=seed).stdout.splitlines() == [hit, *[expected] * 3]
