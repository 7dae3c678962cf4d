"""Composes small programs at random, and compares compilefarm's answers with jit's across fresh processes.

    python scripts/differential.py [COUNT [SEED]]

A program holds a few numbers, each in one of the ways in HOLDERS, and reads each through one of READERS. Two processes
that share a cache run it. Each sets the numbers, makes a request, changes some, and makes another.
"""

import collections
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

# Each has its definitions, an expression that reads the number, and a statement that sets it to `k`. @ makes names unique.
HOLDERS = {
    "global": ("K@ = 1", "K@", "globals()['K@'] = k"),
    "dict item": ("D@ = {'k': 1, 'other': 0}", "D@['k']", "D@['k'] = k"),
    "dict that escapes": ("D@ = {'k': 1}", "sum(D@.values())", "D@['k'] = k"),
    "list": ("L@ = [[1]]", "L@[0][0]", "L@[0][0] = k"),
    "namespace": ("N@ = argparse.Namespace(k=1, out='a')", "N@.k", "N@.k = k"),
    "asdict": ("C@ = dataclasses.make_dataclass('C@', ['k'])(1)", "dataclasses.asdict(C@)['k']", "C@.k = k"),
    "property": ("class P@:\n  _k = 1\n  k = property(lambda self: self._k)\np@ = P@()", "p@.k", "p@._k = k"),
    "__getattr__": ("class G@:\n  def __getattr__(self, n): return self.__dict__['held']\ng@ = G@(); g@.held = 1", "g@.k", "g@.held = k"),
    "class attribute": ("class A@: k = 1\nclass B@(A@): pass\nb@ = B@()", "b@.k", "A@.k = k"),
    "closure": ("def make@(k=1): return lambda: k\nc@ = make@()", "c@()", "c@.__closure__[0].cell_contents = k"),
    "default": ("def d@(k=1): return k", "d@()", "d@.__defaults__ = (k,)"),
    "array": ("W@ = np.ones(300)", "float(W@[299])", "W@[299] = k"),
    "environment": ("", "int(os.environ.get('K@', 1))", "os.environ['K@'] = str(k)"),
    "file": ("", "int(open('k@.txt').read())", "pathlib.Path('k@.txt').write_text(str(k))"),
    "context variable": ("V@ = contextvars.ContextVar('v', default=1)", "V@.get()", "V@.set(k)"),
    "memo table": ("M@ = {}; S@ = [1]", "M@.setdefault('k', S@[0])", "S@[0] = k"),
    "lru_cache": ("S@ = [1]\nm@ = functools.cache(lambda: S@[0])", "m@()", "S@[0] = k"),
    "counter": ("T@ = [1]\ndef t@():\n  T@[0] += 1\n  return T@[0]", "t@()", "T@[0] += k - 1"),
    "installed global": ("import lib@", "lib@.read()", "lib@.K = k"),
    "installed registry": ("import lib@", "lib@.look('k')", "lib@.TABLE['k'] = k"),
    "installed default": ("import lib@", "lib@.default()", "lib@.default.__defaults__ = (k,)"),
    "installed member": ("import lib@", "lib@.Policy().gain()", "lib@.Policy.k = k"),
    "installed singleton": ("import lib@", "lib@.current()", "lib@.POLICY.k = k"),
    "installed patch": ("import lib@; r@ = lib@.inner", "lib@.outer()", "lib@.inner = r@ if k == 1 else lambda: k"),
    "patch to JAX": ("r@ = jax.nn.softplus", "jnp.round(jax.nn.softplus(0.5))", "jax.nn.softplus = r@ if k == 1 else lambda _: k"),
    "decimal": ("", "len(str(decimal.Decimal(1) / 3))", "decimal.getcontext().prec = 27 + k"),
    "errstate": ("", "len(np.geterr()['under'])", "np.seterr(under=['ignore', 'warn', 'raise'][k % 3 - 1])"),
    "log level": ("", "logging.getLogger('l@').getEffectiveLevel()", "logging.getLogger('l@').setLevel(k)"),
}  # fmt: skip
# Each defines `f@`, a function of an array `a`, from the expression $.
READERS = {
    "directly": "def f@(a): return a * $",
    "helper": "def h@(): return $\ndef f@(a): return a * h@()",
    "method": "class Model@:\n  def run(self, a): return a * self.gain()\n  def gain(self): return $\nf@ = Model@().run",
    "partial": "f@ = functools.partial(lambda get, a: a * get(), lambda: $)",
    "jit": "f@ = jax.jit(lambda a: a * $)",
    "scan": "def s@(c, _): return c * $, None\ndef f@(a): return jax.lax.scan(s@, a, length=1)[0]",
    "grad": "f@ = jax.grad(lambda a: (a * a * $).sum())",
    "checkpoint": "f@ = jax.checkpoint(lambda a: a * $)",
    "custom_jvp": "j@ = jax.custom_jvp(lambda a: a)\nj@.defjvps(lambda t, *_: t * $)\ndef f@(a): return jax.jvp(j@, (a,), (a,))[1]",
    "table": "F@ = {'go': lambda a: a * $}\ndef f@(a): return F@['go'](a)",
}  # fmt: skip
IMPORTS = "import argparse, contextvars, dataclasses, decimal, functools, logging, os, pathlib, jax, jax.numpy as jnp, numpy as np"
LIBRARY = """
K, TABLE = 1, {'k': 1}
class Policy:
    k = 1
    def gain(self): return self.k
POLICY = Policy()
def read(): return K
def look(name): return TABLE[name]
def default(k=1): return k
def current(): return POLICY.gain()
def inner(): return 1
def outer(): return inner()
"""
RUNNER = """
import importlib, json, sys, jax, numpy as np, compilefarm as cf
sys.path.append("site-packages")
x, results = np.ones(1, np.float32), []
first_trace = sys.argv[1] == "jit" and jax.make_user_context()
with cf.Farm(workers=1) as farm:
    for number, settings in enumerate(json.loads(sys.argv[2])):
        program = importlib.import_module(f"program{number}")
        for values in settings:
            program.configure(values)
            if first_trace:
                with first_trace(len(results)):
                    results.append((np.asarray(jax.jit(program.f)(x)).tolist(), None))
            elif sys.argv[1] == "auto":
                cf.enable(retrace="auto")
                jax.clear_caches()
                results.append((np.asarray(jax.jit(program.f)(x)).tolist(), "auto"))
            else:
                function = farm.compile_all(program.f, (x,))
                results.append((np.asarray(function(x)).tolist(), function.reports[0].route))
        program.configure([1] * len(values))
print(json.dumps(results))
"""
PROGRAMS_A_PROCESS = 25


def compose(chance, number):
    """A program's source, and the names of its libraries."""
    lines, setters, names = [IMPORTS], [], []
    for place, holder in enumerate(chance.sample(sorted(HOLDERS), chance.randint(1, 3))):
        (definitions, read, write), name = HOLDERS[holder], f"{number}_{place}"
        reader = READERS[chance.choice(sorted(READERS))].replace("$", read)
        lines.append(f"# {holder}\n{definitions}\n{reader}".replace("@", name))
        setters.append(f"  k = values[{place}]; {write}".replace("@", name))
        names.append(name)
    lines += [f"def f(a): return [{', '.join(f'f{name}(a)' for name in names)}]", "def configure(values):", *setters]
    return "\n".join(lines) + "\n", names


def compare(folder, count, seed):
    """The programs whose answers differed from jit's, and how often each route was taken."""
    chance, programs = random.Random(seed), []
    (folder / "site-packages").mkdir()
    for number in range(count):
        source, names = compose(chance, number)
        (folder / f"program{number}.py").write_text(source)
        for name in names:
            (folder / "site-packages" / f"lib{name}.py").write_text(LIBRARY)
        programs.append((source, len(names)))
    wrong, routes = [], collections.Counter()
    for process in range(2):
        settings = [[[chance.choice([1, 1, 1, 2, 3]) for _ in range(size)] for _ in range(2)] for _, size in programs]
        theirs = _run(folder, "jit", settings, process)
        for way in "compile_all", "auto":
            ours = _run(folder, way, settings, process)
            for index, ((expected, _), (got, route)) in enumerate(zip(theirs, ours, strict=True)):
                routes[route] += 1
                if got != expected:
                    source, given = programs[index // 2][0], settings[index // 2]
                    wrong.append(f"{source}# {given}: {route} gave {got}, not {expected}")
    return wrong, routes


def _run(folder, way, settings, process):
    variables = {"COMPILEFARM_CACHE": str(folder / way), "PYTHONHASHSEED": str(process), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", RUNNER, way, json.dumps(settings)]
    ran = subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(ran.stdout)


def main(count=300, seed=0):
    wrong, routes = [], collections.Counter()
    for first in range(0, count, PROGRAMS_A_PROCESS):
        with tempfile.TemporaryDirectory() as folder:
            found, taken = compare(Path(folder), min(PROGRAMS_A_PROCESS, count - first), f"{seed} {first}")
        wrong, routes = wrong + found, routes + taken
    print(*wrong, f"{count} programs, {routes.total()} requests, {len(wrong)} wrong: {dict(routes)}", sep="\n\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
