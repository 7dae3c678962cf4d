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
from compilefarm._guards import operands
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


class Slotted:
    __slots__ = ("base", "rate")

    def __init__(self):
        self.base, self.rate = 10, 2e-3


NAMES = {"np": np, "math": math, "Defaults": Defaults, "RATE": 1e-3, "NAME": "train", "MISSING": object()}
LOCALS = {"rate": 1e-3, "nan": math.nan, "name": "train", "view": BLOCK[1:], "pair": (1.5, 2), "one": 1, "none": None}
LOCALS |= {"slotted": Slotted(), "table": {"rate": 1e-3, "tied": [BLOCK]}}
ASKING = """
    nan is np.nan; math.inf is not view.sum(); rate is RATE; table["rate"] is Defaults.rate; name is NAME; rate is rate
    pair is pair; abs(rate) is abs(nan); (rate if one else none) is RATE; rate is (RATE if one else none)
    rate is rate is rate; np.nan in pair; rate in (None, np.nan); type(table) is set
    view.base; view[1:].base; table["tied"][0].base; getattr(view, "base", None); view.flags.owndata
"""
NOT_ASKING = """
    RATE is None; RATE is True; rate is MISSING; rate is Defaults.mode; rate is np.nan; rate is name; one is one
    rate is none; slotted.rate is rate; view is abs(view); table["tied"][0] is view; type(rate) is type(nan)
    rate.__class__ is nan.__class__; (rate if one else nan) is None; rate == RATE; rate in (RATE, NAME)
    rate is name is pair; isinstance(rate, set), np.nan; slotted.base; table["base"]; print("base"); getattr(slotted, "base")
"""


def expressions(text):
    return [each for line in text.strip().splitlines() for each in line.strip().split("; ")]


@pytest.mark.parametrize("body", expressions(ASKING) + expressions(NOT_ASKING))
def test_only_what_a_copy_answers_otherwise_is_refused(body):
    suspended = eval(f"lambda {', '.join(LOCALS)}: (yield ({body}))", NAMES)(**LOCALS)
    questions = operands.questions_of(suspended.gi_code, NAMES, is_users=True)
    assert any(each.may_differ(suspended.gi_frame) for each in questions) == (body in expressions(ASKING))


@pytest.mark.slow
def test_a_trace_gets_this_processs_answer_about_identity_and_memory(farm):
    def with_a_default(a, fill=np.nan):
        return a * (1 + (fill is np.nan))

    rate = float("0.5")

    def with_locals(a, rates=(None, rate)):
        for each in rates:  # Only the second round compares numbers.
            a = a * (1 + (each is rate))
        return a

    whole, slotted = np.arange(8.0), Slotted()
    view = whole[2:4]
    many_names = "".join(f"0 > a.ndim and a.name{number}, " for number in range(300))  # `base` gets a large number.
    asking = [with_a_default, with_locals, lambda a: a * view.base.sum(), lambda a: a * (1 + (whole.base is None))]
    asking.append(eval(f"lambda a: ({many_names} a * view.base.size)[-1]", {"view": view}))
    harmless = [lambda a: a * slotted.base + view.sum(), lambda a, b=None: a * (1 + (a is b)) + (rate is slotted.rate)]
    for function, compiled in zip(asking + harmless, farm.compile_all(asking + harmless, (x,)), strict=True):
        identical(compiled(x), jax.jit(function)(x))
        assert (compiled.reports[0].code == "process_dependent") == (function in asking)


@pytest.mark.parametrize(("is_frozen", "text"), [(False, "{3, 1, 2}"), (True, "frozenset({3, 1, 2})")])
def test_a_copy_of_a_set_prints_in_its_order(is_frozen, text):
    assert str(makers.ordered_set(is_frozen, [3, 1, 2])) == text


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


HOLDER = """
import jax.numpy as jnp
NAMES, GROUPS, ONE = set("abcdefg"), {"all": set("abcdefg")}, {"all": {"a"}, "sizes": {3, 1, 2}}
class Packer:
    names = frozenset("abcdefg")
    def pack(self, d): return jnp.stack([d[name] for name in self.names])
def in_a_class(d): return Packer().pack(d)
def in_a_table(d): return jnp.stack([d[name] for name in GROUPS["all"]])
def in_a_default(d, names=frozenset("abcdefg")): return jnp.stack([d[name] for name in names])
def in_a_module(d):
    import lib
    return jnp.stack([d[name] for name in lib.NAMES])
LAYERS = {jnp.sin, jnp.cos, jnp.tanh, lambda a: a * 2}
def of_objects(d): return jnp.stack([layer(d["a"]) for layer in LAYERS])
def steady(d): return jnp.stack([d[name] * size for name in ONE["all"] for size in ONE["sizes"]])
"""


def test_a_set_that_a_library_holds_at_any_depth_is_iterated_in_this_processs_order(box):
    install(box.home / "site-packages", "lib", "1", HOLDER)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        d = {name: np.float32(ord(name)) for name in "abcdefg"}
        functions = [lib.steady, lib.in_a_class, lib.in_a_table, lib.in_a_default, lib.in_a_module, lib.of_objects]
        for function, compiled in zip(functions, cf.compile_all(functions, (d,), workers=1)):
            identical(compiled(d), jax.jit(function)(d))
            print(compiled.reports[0].code in ("hash_seed", "process_dependent"))
    """)
    assert box.run(PYTHONHASHSEED="random").stdout.split() == ["False", *["True"] * 5]
    for seed in "12":
        assert box.run(PYTHONHASHSEED=seed).stdout.split() == [*["False"] * 5, "True"]


def test_a_trace_that_asks_about_an_output_stream_is_run_here(box):
    box.script("""
        sys.stdout.reconfigure(encoding="latin-1")
        compiled = cf.compile_all(lambda a: a * len(sys.stdout.encoding), (x,))
        assert compiled(x)[0] == len("latin-1") and "`encoding`" in compiled.reports[0].reason
    """).run()


@pytest.mark.slow
def test_an_array_that_a_trace_freezes_is_frozen_here(farm):
    table = np.arange(3.0)
    for route in "worker", "cached":
        table.setflags(write=True)
        went(farm.compile_all(lambda a: (table.setflags(write=False), a * table.sum()), (x,)), route)
        assert not table.flags.writeable
