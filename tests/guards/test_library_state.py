"""An installed library is configured in some way after its function has been cached."""

import pytest
from clusters import install

from compilefarm._guards import tables

# The library's source, in which `gain()` gives 1, and what the program does to make it give 2.
CONFIGURED = {
    "a deep setting": ("C = {'a': [{'b': [{'c': [1]}]}]}\ndef gain(): return C['a'][0]['b'][0]['c'][0]", "lib.C['a'][0]['b'][0]['c'][0] = 2"),
    "a function's attribute": ("def gain(): return gain.k\ngain.k = 1", "lib.gain.k = 2"),
    "a registered class's attribute": ("class A: k = 1\nALL = [A]\ndef gain(): return ALL[0].k", "lib.A.k = 2"),
    "a table of classes that is iterated": ("T = {int: 1}\ndef gain(): return len(T)", "lib.T[type('Mine', (), {})] = 1"),
    "one sentinel for another": ("A, B = object(), object()\nM = A\ndef gain(): return 1 + (M is B)", "lib.M = lib.B"),
    "a table named as a cache": ("k_cache = {}\ndef gain(): return k_cache.get('k', 1)", "lib.k_cache['k'] = 2"),
    "a memo table": (
        "_cache = {}\ndef gain():\n if 0 not in _cache: _cache[0] = 1\n return _cache[0]",
        "lib._cache[0] = 2",
    ),
    "NumPy's style for polynomials": (
        "import numpy as np\ndef gain(): return 1 + str(np.polynomial.Polynomial([1, 2, 3])).isascii()",
        "np.polynomial.set_default_printstyle('ascii')",
    ),
    "a data file": ("def gain(): return int(open(__file__ + '.k').read())", "open(lib.__file__ + '.k', 'w').write('2')"),
    "a builtin": ("def gain(): return abs(1)", "import builtins; builtins.abs = lambda v, old=abs: 2 if v is 1 else old(v)"),
    "a virtual subclass": ("import abc\nclass A(abc.ABC): pass\ndef gain(): return 1 + issubclass(int, A)", "lib.A.register(int)"),
    "swapped code": ("def k(): return 1\ndef gain(): return k()", "lib.k.__code__ = lib.k.__code__.replace(co_code=(c := (lambda: 2).__code__).co_code, co_consts=c.co_consts)"),
    "another base": ("class A: k = 1\nclass B(A): k = 2\nclass C(A): pass\ndef gain(): return C.k", "lib.C.__bases__ = (lib.B,)"),
    "an enum member's attribute": ("import enum\nE = enum.Enum('E', 'A')\nE.A.k = 1\ndef gain(): return E.A.k", "lib.E.A.k = 2"),
    "an object's dict": ("class C: pass\nc = C()\nc.k = 1\nD = vars(c)\ndef gain(): return D['k']", "lib.c.k = 2"),
    "a renamed key": ("D = {'slow': True}\ndef gain(): return 1 + ('fast' in D)", "lib.D['fast'] = lib.D.pop('slow')"),
    "a renamed attribute": (
        "class C: pass\nc = C()\nc.slow = True\ndef gain(): return 1 + hasattr(c, 'fast')",
        "del lib.c.slow; lib.c.fast = True",
    ),
    "a value in another slot": (
        "class C: __slots__ = 'fast', 'slow'\nc = C()\nc.slow = True\ndef gain(): return 1 + hasattr(c, 'fast')",
        "del lib.c.slow; lib.c.fast = True",
    ),
    "an item in the next list": ("L = [['x'], []]\ndef gain(): return 1 + len(L[1])", "lib.L[1].append(lib.L[0].pop())"),
    "a file's permissions": ("import os\ndef gain(): return 1 + os.access('main.py', os.X_OK)", "os.chmod('main.py', 0o700)"),
    "a thread's setting": ("import threading\nL = threading.local()\nL.k = 1\ndef gain(): return L.k", "lib.L.k = 2"),
    "another import": ("import sys\ndef gain(): return 1 + ('wave' in sys.modules)", "import wave"),
    "a blocked import": ("def gain():\n try: import json\n except ImportError: return 2\n return 1", "sys.modules['json'] = None"),
    "a flag in sys": ("import sys\ndef gain(): return 1 + hasattr(sys, 'ps1')", "sys.ps1 = '>>> '"),
    "a flag in builtins": ("def gain():\n import builtins\n return getattr(builtins, 'K', 1)", "import builtins; builtins.K = 2"),
    "a pytree": (
        "import dataclasses, jax\n@dataclasses.dataclass\nclass C: a: int; b: int\ndef gain(): return len(jax.tree.leaves(C(1, 2)))",
        "jax.tree_util.register_dataclass(lib.C)",
    ),
    "a pytree of Python's": (
        "import types, jax\ndef gain(): return len(jax.tree.leaves(types.SimpleNamespace()))",
        "import types; jax.tree_util.register_pytree_node(types.SimpleNamespace, lambda _: ((1, 2), None), max)",
    ),
    "an abstract class of Python's": (
        "import numbers\ndef gain(): return 1 + isinstance([], numbers.Real)", "import numbers; numbers.Real.register(list)",
    ),
    "a reducer": (
        "import copy, types\ndef gain(): return copy.copy(types.SimpleNamespace(k=1)).k",
        "import copyreg, types; copyreg.pickle(types.SimpleNamespace, lambda n: (type(n), (), {'k': 2}))",
    ),
    "the limit on a field": (
        "import csv\ndef gain():\n try: return len([*csv.reader(['long'])])\n except csv.Error: return 2",
        "import csv; csv.field_size_limit(2)",
    ),
    "a module found by name": (
        "import importlib\ndef gain(): return getattr(importlib.import_module('jax.nn'), 'sel' + 'u')(1.0) // 1",
        "jax.nn.selu = lambda a: 2",
    ),
    "an equal default of JAX's": (
        "import jax\ndef gain(): return 1 + (jax.nn.leaky_relu.__wrapped__(jax.numpy.int32(1)).dtype == 'complex64')",
        "jax.nn.leaky_relu.__wrapped__.__defaults__ = (0.01 + 0j,)",
    ),
    "a custom derivative of JAX's": (
        "import jax\ndef gain(): return jax.grad(jax.nn.relu)(1.0)",
        "jax.nn.relu.defjvps(lambda tangent, answer, a: 2 * tangent)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CONFIGURED)
def test_the_answer_follows_the_setting(box, name):
    source, setting = CONFIGURED[name]
    install(box.home / "site-packages", "lib", "1", source)
    box.script(f"""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        open(lib.__file__ + ".k", "w").write("1")
        def f(a): return a * lib.gain()
        with cf.Farm(workers=1) as farm:
            assert [routes(farm.compile_all(f, (x,))) for _ in range(2)] == [["worker"], ["cached"]]
            {setting}
            assert farm.compile_all(f, (x,))(x)[0] == 2
    """).run()


# What the user's function computes, and what makes that 2. Before that it is something else.
OF_THE_PROCESS = {
    "1 + hasattr(sys, 'ps1')": "sys.ps1 = '>>> '",
    "1 + isinstance(np.ones(1), collections.abc.Sequence)": "collections.abc.Sequence.register(np.ndarray)",
    "1 + (tempfile.gettempdir() == '.')": "tempfile.tempdir = '.'",
    "len(logging.getLevelName(25))": "logging.addLevelName(25, 'OK')",
    "1 + len(logging.getLogger('app').handlers)": "logging.getLogger('app').addHandler(logging.NullHandler())",
    "1 + (logging.getLoggerClass() is not logging.Logger)": "logging.setLoggerClass(type('L', (logging.Logger,), {}))",
    "1 + functools.partial(logging.getLogger('db').hasHandlers)()": "logging.getLogger('db').addHandler(logging.NullHandler())",
    "1 + (logging.root.filter(None) is False)": "logging.root.addFilter(lambda record: False)",
    "1 + (multiprocessing.get_start_method(True) == 'spawn')": "multiprocessing.set_start_method('spawn')",
    "1 + (jax.config.jax_traceback_filtering == 'off')": "jax.config.update('jax_traceback_filtering', 'off')",
    "len(open('accent', errors='replace').read())": "locale.setlocale(locale.LC_CTYPE, 'C')",
}


def test_the_answer_follows_pythons_own_settings(box):
    box.script(f"""
        import collections.abc, functools, locale, logging, multiprocessing, tempfile
        open("accent", "wb").write("\\u00e9".encode())
        with cf.Farm(workers=1) as farm:
            for traced, setting in {OF_THE_PROCESS}.items():
                f = eval(f"lambda a: a * ({{traced}})")
                assert farm.compile_all(f, (x,))(x)[0] != 2, traced
                exec(setting)
                assert farm.compile_all(f, (x,))(x)[0] == 2, traced
    """).run(PYTHONUTF8="0", LC_ALL="C.UTF-8")


@pytest.mark.parametrize("limit", [None, 8])
def test_a_value_that_a_library_has_memoised_here_counts(box, limit):
    source = f"import functools\nK = 1\n@functools.lru_cache({limit})\ndef gain(): return K"
    install(box.home / "site-packages", "lib", "1", source)
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        lib.K = int(sys.argv[1]); lib.gain(); lib.K = 1
        assert cf.compile_all(lambda a: a * lib.gain(), (x,))(x)[0] == int(sys.argv[1])
    """)
    box.run(2), box.run(1), box.run(2)


@pytest.mark.parametrize(
    ("memo", "key"),
    [
        ("@functools.cache\ndef gain(key): return K", "float"),
        ("@functools.lru_cache(8)\ndef gain(key): return K", "Mine"),
        ("@functools.cache\ndef gain(key): return K", "mine"),
        ("_cache = {}\ndef gain(key):\n if key not in _cache: _cache[key] = K\n return _cache[key]", "mine"),
    ],
)
def test_so_does_one_whose_key_is_an_object(box, memo, key):
    install(box.home / "site-packages", "lib", "1", f"import functools\nK = 1\n{memo}")
    box.script(f"""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        class Mine: pass
        mine, gain = Mine(), int(sys.argv[1])
        lib.K = gain; lib.gain({key}); lib.K = 1
        lib.gain(Mine())  # An entry under an equal key must not hide the first.
        function = cf.compile_all(lambda a: a * lib.gain({key}), (x,))
        assert function(x)[0] == gain
        print(*routes(function))
    """)
    assert [box.run(gain).stdout.strip() in ("worker", "cached") for gain in (2, 1, 1, 2)] == [False, True, True, False]


@pytest.mark.parametrize("traced", ["from plugin import K", "from own import K", "import own; K = own.read()"])
def test_a_module_that_tracing_imports_sees_this_processs_settings(box, traced):
    install(box.home / "site-packages", "settings", "1", "K = 1")
    install(box.home / "site-packages", "plugin", "1", "from settings import K")
    box.write("own.py", "import settings as s\nK = s.K\ndef read(): return s.K")
    box.script(f"""
        sys.path.append(os.path.abspath("site-packages"))
        import settings
        settings.K = int(sys.argv[1])
        def f(a): {traced}; return a * K
        if sys.argv[2] == "auto":
            cf.enable(retrace="auto")
        function = jax.jit(f) if sys.argv[2] == "auto" else cf.compile_all(f, (x,))
        assert function(x)[0] == settings.K and (settings.K == 2 or routes(function) == [sys.argv[2]])
    """)
    box.run(1, "worker"), box.run(1, "cached"), box.run(2, "auto"), box.run(2, "local")


def test_a_library_is_imported_in_the_environment_that_the_trace_set(box):
    install(box.home / "site-packages", "plugin", "1", "import os\nK = int(os.environ.get('K', 1))")
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        def f(a):
            os.environ["K"] = "2"
            import plugin
            return a
        went(cf.compile_all(f, (x,)), sys.argv[1])
        assert sys.modules["plugin"].K == 2
    """)
    box.run("worker"), box.run("cached")


def test_what_tracing_imports_is_imported_on_a_hit(box):
    install(box.home / "site-packages", "plugin", "1", "")
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        def f(a):
            import plugin
            return a
        went(cf.compile_all(f, (x,)), sys.argv[1])
        assert "plugin" in sys.modules
    """)
    box.run("worker"), box.run("cached")


MEMOISING = [
    "def f(n):\n if n not in cache: cache[n] = n * 2\n return cache[n]",
    "def f(n, m):\n key = n, 'tag', m\n found = cache.get(key)\n if not found: found = cache[key] = n * m\n return found",
    "def f(n, *rest):\n try: return cache[n, rest]\n except KeyError: return cache.setdefault((n, rest), n * len(rest))",
]
NOT_MEMOISING = [
    "def f(n): return cache.get(n, 1)",
    "def f(n): return cache.setdefault(n, len(cache))",
    "def f(n): return cache.setdefault(n, cache.get(n - 1, 0) + 1)",
    "def f(n):\n cache[n] = min(cache) if cache else 1",
    "def f(n, seed): return cache.setdefault(n, n * seed)",
    "def f(a): return cache.setdefault(a.size, a.sum())",
    "def f(n):\n m, n = n, n // 2\n return cache.setdefault(n, m)",
    "def f(n):\n other[n] = cache",
]


@pytest.mark.parametrize("source", MEMOISING + NOT_MEMOISING)
def test_a_dict_is_a_memo_table_only_if_its_key_decides_its_entry(source):
    exec(source, names := {})
    assert tables.memoises_in(names["f"].__code__, "cache") == (source in MEMOISING)


def test_a_table_that_is_only_named_as_a_cache_is_read_and_written_here(box):
    install(
        box.home / "site-packages",
        "lib",
        "1",
        "_cache = {}\ndef number(word): return _cache.setdefault(word, len(_cache))",
    )
    box.script("""
        sys.path.append(os.path.abspath("site-packages"))
        import lib
        earlier = list(map(lib.number, sys.argv[1:]))
        assert cf.jit(lambda a: a * lib.number("cat"))(x)[0] == len(earlier) == lib._cache["cat"]
    """)
    box.run(), box.run("dog", "hen")
