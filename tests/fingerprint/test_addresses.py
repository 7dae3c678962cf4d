"""Installed code that keeps the `id` of an object. A worker's copy of that object has another."""

import jax
import numpy as np
import pytest
from clusters import install
from hypothesis import given, settings
from hypothesis import strategies as st

from compilefarm._fingerprint import addresses
from compilefarm._fingerprint.bytecode import nested
from compilefarm._fingerprint.narrowing import KeyGraph
from compilefarm._fingerprint.walk import fingerprint
from compilefarm._guards import order
from compilefarm._reasons import Fallback

SPELLINGS = [id, lambda o: f"node{id(o)}_0", lambda o: hex(id(o)), lambda o: f"{id(o):X}", object.__repr__]
HOLDERS = [
    lambda name: {name: 1},
    lambda name: {name},
    lambda name: [0, (1, name)],
    lambda name: dict.fromkeys([*range(300), name]),
    lambda name: jax.tree_util.Partial(max, name),
]
HELD = [[], np.ones(2), type("Class", (), {}), np.add]


def search(value):
    addresses.require_none(fingerprint(KeyGraph(), {"it": value}))


@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("spell", SPELLINGS)
def test_an_address_is_found(spell, place):
    with pytest.raises(Fallback, match=r"holds the id\(\) of a"):
        search(HOLDERS[place](spell(HELD[place % 4])))


@settings(max_examples=15)
@given(st.lists(st.integers() | st.integers(0, 64).map(lambda n: 2**n) | st.text("0123456789abcdefx ")))
def test_other_numbers_and_strings_pass(values):
    search(values)


LIBRARY = """
class Marks:
    def __init__(self): self.marked = set()
    def mark(self, item): self.marked.add(id(item))
    def gain(self, item): return 1 + (id(item) in self.marked)
def distinct(items): return len({id(item) for item in items})
"""


def test_the_answer_is_jits_whichever_side_took_the_address(box):
    install(box.home / "site-packages", "lib", "1", LIBRARY)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        item, before, during = [], lib.Marks(), lib.Marks()
        before.mark(item)
        reads, writes = cf.jit(lambda a: a * before.gain(item)), cf.jit(lambda a: (during.mark(item), a)[1])
        counts = cf.jit(lambda a: a * lib.distinct([item, item]))
        assert reads(x)[0] == 2 and writes(x)[0] == counts(x)[0] == 1 and during.gain(item) == 2
        assert all("a builtins.list" in each.reports[0].reason for each in (reads, writes))
        farmed(counts)
    """)
    box.run(), box.run()


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        ("id(a) % 1000", True),
        ("min(a, key=id)", True),
        ("sorted(a, key=hash, reverse=True)", True),
        ("hash(a)", True),
        ("{id(each): each for each in a}", False),
        ("id(a) in set(map(id, a))", False),
        ("a[id(a)]", False),
        ("id(a) == id(a) or sorted(a, key=len)", False),
    ],
)
def test_installed_code_may_tell_objects_apart_and_no_more(body, is_refused):
    found = [order.installed_dependence(code, {}) for code in nested(eval(f"lambda a: {body}").__code__)]
    assert any(found) == is_refused


def test_a_keras_model_is_described_without_being_saved(box):
    box.write("site-packages/keras/__init__.py", "")
    box.write("site-packages/keras/src/saving/keras_saveable.py", """
        class KerasSaveable:
            def __reduce__(self): raise SystemExit("it was saved")
    """)  # fmt: skip
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        from keras.src.saving.keras_saveable import KerasSaveable
        model = KerasSaveable()
        model.seen = {id(model)}
        function = cf.compile_all(lambda a: a * len(vars(model)), (x,))
        assert "a set holds the id() of a keras" in function.reports[0].reason
    """).run()
