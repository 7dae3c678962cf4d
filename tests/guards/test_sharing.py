"""Objects that show each other's contents, or that hold more than a copy of them would."""

import argparse
import collections
import sys
import types
import warnings

import jax
import numpy as np
import pytest
from checks import routes, x

SETTING = """
class Attributes(dict):
    def __init__(self): self.__dict__ = self
class Plain: pass
kept, table, ordered, args = {}, {"k": 1}, collections.OrderedDict(k=1), Plain()
args.k = 1
records = np.ones(2, [("k", "f")])
def later(read): return jax.experimental.io_callback(lambda: np.float32(read()), np.float32(0))
"""
# What comes before, what the trace computes, what the program does after the first call, and what it then looks at.
CASES = {
    "an object's dict": ("own = vars(args)", "own.update(k=7) or args.k", "", "args.k"),
    "a dict's object": ("own = vars(args)", "setattr(args, 'k', 7) or own['k']", "", "args.k"),
    "a namespace's dict": ("n = argparse.Namespace(k=1); own = vars(n)", "own.update(k=7) or n.k", "", "n.k"),
    "its own dict": ("c = Attributes(); c.k = 1", "c.update(k=7) or c.k", "", "c.k"),
    "one dict for two": ("b = Plain(); b.__dict__ = vars(args)", "setattr(b, 'k', 7) or args.k", "", "args.k"),
    "a class's dict": ("Plain.k = 1; own = vars(Plain)", "setattr(Plain, 'k', 7) or own['k']", "", "Plain.k"),
    "a function's dict": ("later.k = 1; own = vars(later)", "own.update(k=7) or later.k", "", "later.k"),
    "values": ("seen = table.values()", "table.update(n=5) or sum(seen)", "", "table"),
    "ordered items": ("seen = ordered.items()", "ordered.update(n=5) or len(seen)", "", "ordered"),
    "a proxy": ("seen = types.MappingProxyType(table)", "table.update(k=7) or seen['k']", "", "table"),
    "keys in a callback": ("", "later(lambda seen=table.keys(): len(seen))", "table['n'] = 5", "0"),
    "an object's dict in a callback": ("", "later(lambda own=vars(args): own['k'])", "args.k = 7", "0"),
    "a stored proxy": ("", "kept.update(p=types.MappingProxyType(table)) or 1", "table['n'] = 5", "dict(kept['p'])"),
    "a stored object's dict": ("", "kept.update(n=(n := Plain()), own=vars(n)) or 1", "kept['n'].k = 7", "kept['own']"),
    "a stored dict of its own": ("", "kept.update(a=Attributes()) or 1", "kept['a'].k = 7", "dict(kept['a'])"),
    "a stored view": ("", "kept.update(w=(w := np.zeros(4)), v=w[:2]) or 1", "kept['w'][:] = 7", "kept['v'].tolist()"),
    "a stored row": ("", "kept.update(r=records[0]) or 1", "records['k'] = 7", "kept['r'].tolist()"),
    "a view of bytes": ("b = bytearray(1)", "kept.update(v=np.frombuffer(b, 'u1')) or 1", "b[0] = 7", "int(kept['v'][0])"),
    "a row": ("row = records[0]", "row.__setitem__('k', 7) or records['k'][0]", "", "records.tolist()"),
    "a set's past": ("free = {1, 2, 3}; free.add(free.pop())", "free.pop()", "", "free"),
    "an exception's cause": ("e = KeyError(); e.__cause__ = OSError()", "1 + bool(e.__cause__)", "", "0"),
    "a long long": ("q = np.ones(3, np.longlong)", "1 + (q.dtype.type is np.longlong)", "", "0"),
}  # fmt: skip


def outcome(jit, before, traced, after, shown):
    names = {"__name__": "case", "np": np, "jax": jax, "types": types, "argparse": argparse, "collections": collections}
    exec(f"{SETTING}\n{before}\ndef f(a): return a * ({traced})", names)
    first = (function := jit(names["f"]))(x).tolist()
    exec(after, names)
    return first, function(x).tolist(), eval(shown, names)


@pytest.mark.parametrize("name", CASES)
def test_the_program_sees_what_it_would_under_jit(farm, name):
    for _ in range(2):
        assert outcome(lambda f: farm.compile_all(f, (x,)), *CASES[name]) == outcome(jax.jit, *CASES[name])


def test_a_hit_needs_the_same_sharing(farm):
    traced, shared = "own.update(k=7) or args.k", "own = vars(args)"
    for before, expected in (f"{shared}.copy()", 1), (shared, 7):
        assert outcome(lambda f: farm.compile_all(f, (x,)), before, traced, "", "0")[0][0] == expected


def test_sharing_costs_nothing_unless_it_is_written_to(farm):
    args, kept = argparse.Namespace(k=2), {}
    own = vars(args)
    for route in "worker", "cached":
        kept.clear()
        function = farm.compile_all(lambda a: kept.update(n=types.SimpleNamespace(k=1)) or a * args.k * own["k"], (x,))
        assert routes(function) == [route] and function(x)[0] == 4 and kept["n"].k == 1


def test_the_recursion_limit_counts_if_it_is_asked_for(farm):
    usual = sys.getrecursionlimit()
    try:
        for limit in usual, usual + 1:
            sys.setrecursionlimit(limit)
            assert farm.compile_all(lambda a: a * sys.getrecursionlimit(), (x,))(x)[0] == limit
    finally:
        sys.setrecursionlimit(usual)


def test_a_trace_that_catches_warnings_has_this_processs_filters(farm):
    def counts(a):
        with warnings.catch_warnings(record=True) as caught:
            warnings.warn("counted", stacklevel=1)
        return a * len(caught)

    for action, count in ("always", 1), ("ignore", 0):
        with warnings.catch_warnings(action=action):
            assert farm.compile_all(counts, (x,))(x)[0] == count


def test_a_warning_keeps_its_arguments(farm):
    with pytest.warns(UserWarning) as caught:
        farm.compile_all(lambda a: warnings.warn(UserWarning("text", 3), stacklevel=1) or a, (x,))
    assert [each.message.args for each in caught] == [("text", 3)]


def test_a_warning_names_the_present_file_and_line(farm):
    for file, line in ("one.py", 1), ("one.py", 2), ("two.py", 2):
        code = compile("\n" * (line - 1) + "lambda a: warn('here') or a", file, "eval")
        with pytest.warns(UserWarning) as caught:
            farm.compile_all(eval(code, {"__name__": "case", "warn": warnings.warn}), (x,))
        assert [(each.filename, each.lineno) for each in caught] == [(file, line)]


@pytest.mark.parametrize(
    ("traced", "is_local"),
    [
        ("import late; late.SEEN.append(1)", True),
        ("import late; late.SEEN = [1]; import later", True),
        ("import late; jax.debug.callback(lambda seen=late.SEEN: seen.append(1))", True),
        ("import late, registers; early.SEEN", True),
        ("import late, later", False),
    ],
)
def test_what_a_trace_does_to_a_module_that_it_imports_is_done_once(box, traced, is_local):
    box.write("early.py", "SEEN = []"), box.write("late.py", "SEEN = []")
    box.write("later.py", "import late; late.SEEN[:] = [1]")
    box.write("registers.py", "import early; early.SEEN.append(1)")
    box.script(f"""
        import early
        def f(a): {traced}; return a
        (function := cf.compile_all(f, (x,)))(x), jax.effects_barrier()
        import late
        assert early.SEEN + late.SEEN == [1] and ("trace" in function.reports[0].seconds or not {is_local})
        print(*routes(function))
    """)
    box.run()
    assert (box.run().stdout == "cached\n") != is_local
