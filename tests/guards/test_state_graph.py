"""Installed state is read whole: any change shows, at any depth, and equal values read alike."""

import copy
import inspect
import reprlib
import types

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from compilefarm._guards.guard import UNREADABLE, Page
from compilefarm._guards.outlines import Outliner
from compilefarm._guards.state_graph import Reading, StateGraph

HOLDERS = [
    lambda inner: [0, inner],
    lambda inner: (inner,),
    lambda inner: {"key": inner},
    lambda inner: {int: inner},
    lambda inner: {"tuning_cache": {"key": inner}},
    lambda inner: types.SimpleNamespace(field=inner),
    lambda inner: [*range(3000), inner],
]
# Each is a value, and a change to it in place.
LEAVES = [
    (lambda: [1], lambda leaf: leaf.append(2)),
    (lambda: {"a": 1, "b": 2}, lambda leaf: leaf.update(a=leaf.pop("a"))),
    (lambda: {1}, lambda leaf: leaf.add(2)),
    (lambda: np.zeros(3), lambda leaf: leaf.fill(1)),
    (lambda: np.random.default_rng(0), lambda leaf: leaf.normal()),
    (lambda: types.SimpleNamespace(rate=1), lambda leaf: setattr(leaf, "rate", 1.0)),
]


def graph():
    return StateGraph("library", Outliner())


@given(st.lists(st.sampled_from(HOLDERS), max_size=8), st.sampled_from(LEAVES))
def test_a_change_at_any_depth_shows(holders, leaf):
    make, change = leaf
    value = innermost = make()
    for holder in holders:
        value = holder(value)
    watching = graph()
    before = str(watching.read(value))
    assert before == str(graph().read(copy.deepcopy(value))) and watching.is_current()
    change(innermost)
    assert before != str(graph().read(value)) and not watching.is_current()


def test_reading_an_installed_function_does_not_look_like_a_change_to_it():
    function = types.FunctionType(reprlib.recursive_repr.__code__, vars(reprlib), None, ("...",))
    outliner, watching = Outliner(), graph()
    outliner.of(function), watching.read(function)
    assert watching.is_current()
    assert not inspect.get_annotations(function) and outliner.is_current()
    function.__defaults__ = ("etc.",)
    assert not outliner.is_current() and not watching.is_current()


def test_what_has_no_fingerprint_is_unreadable():
    assert graph().read({"rows": (row for row in [1])}).digest.startswith(UNREADABLE)


WORDS = st.text("abc /:", min_size=1)


@given(WORDS, st.dictionaries(WORDS, WORDS), st.booleans())
def test_a_reading_survives_a_page(digest, entries, has_a_secret):
    page = Page([("state", "library::name", str(Reading(digest, entries)))], ["library"], has_a_secret)
    assert Page.decode(page.encode()) == page
    assert Reading.parse(page.guards[0][2]) == Reading(digest, entries)
