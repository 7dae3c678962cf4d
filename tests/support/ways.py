"""The ordinary ways in which a Python function reaches a value.

Each row is a module in which `f(a)` gives `a * $K`. After `---` comes a second module, named `$H`.
The file `$D` and the variable GAIN hold `$K` as well. In `FAST` rows a second run must be `cached`.
"""

FAST = {
    # Variables
    "constant": "def f(a): return a * $K",
    "global": "K = $K\ndef f(a): return a * K",
    "global set later": "K = 0\ndef f(a): return a * K\nK = $K",
    "default": "def f(a, k=$K): return a * k",
    "keyword default": "def f(a, *, k=$K): return a * k",
    "closure": "def make(k): return lambda a: a * k\nf = make($K)",
    "closure of a closure": "def make(k):\n g = lambda: k\n return lambda a: a * g()\nf = make($K)",
    "recursive closure": "def make(k):\n def g(a, n=2): return g(a, n - 1) if n else a * k\n return g\nf = make($K)",
    "comprehension": "K = $K\ndef f(a): return sum(a * K for _ in range(1))",
    "nested function": "K = $K\ndef f(a):\n def g(): return K\n return a * g()",
    "nested class": "K = $K\ndef f(a):\n class C: k = K\n return a * C.k",
    "shadowed builtin": "if $K == 3: abs = lambda v: 3\ndef f(a): return a * abs(-2)",
    "global that may be absent": "if $K == 3: K = 3\ndef f(a):\n try: return a * K\n except NameError: return a * 2",
    "globals()": "K = $K\ndef f(a): return a * globals()['k'.upper()]",
    "order of globals()": "if $K == 2: k2 = 2; k3 = 3\nelse: k3 = 3; k2 = 2\n"
    "def f(a): return a * next(v for n, v in globals().items() if n[0] == 'k')",
    "eval": "K = $K\ndef f(a): return a * eval('K')",
    "exec'd function": "space = {'K': $K}\nexec('def f(a): return a * K', space)\nf = space['f']",
    "function attribute": "def f(a): return a * f.k\nf.k = $K",
    "function's name": "def g(): pass\ng.__name__ = 'g' * $K\ndef f(a): return a * len(g.__name__)",
    "function's docstring": "def g(): pass\ng.__doc__ = '$K'\ndef f(a): return a * int(g.__doc__)",
    "annotation": "def g(v: $K): pass\ndef f(a): return a * g.__annotations__['v']",
    "type of a number": "K = 1 if $K == 2 else True\ndef f(a): return a * (3 if K is True else 2)",
    "sign of zero": "import math\nZ = 0.0 if $K == 2 else -0.0\ndef f(a): return a * (2.5 - math.copysign(0.5, Z))",
    "identity": "A = []\nB = A if $K == 2 else []\ndef f(a): return a * (2 if A is B else 3)",
    "sentinel": "A, B = object(), object()\nM = A if $K == 2 else B\ndef f(a): return a * (2 if M is A else 3)",
    "library's sentinel": "import dataclasses as d\nM = d.MISSING if $K == 2 else d.KW_ONLY\n"
    "def f(a): return a * (2 if M is d.MISSING else 3)",
    "match statement": "K = $K\ndef f(a):\n match K:\n  case 2: return a * 2\n  case _: return a * 3",
    # Containers
    "list": "L = [0, [$K]]\ndef f(a): return a * L[1][0]",
    "list that holds itself": "L = [$K]\nL.append(L)\ndef f(a): return a * L[1][1][0]",
    "dict": "D = {'k': $K}\ndef f(a): return a * D['k']",
    "order of a dict": "D = dict.fromkeys([$K, 5 - $K])\ndef f(a): return a * next(iter(D))",
    "dict with a key named __module__": "D = {'__module__': $K}\ndef f(a): return a * D['__module__']",
    "table of functions": "T = {'g': lambda: $K}\ndef f(a): return a * T['g']()",
    "set, by membership": "S = {'p', 'q', 'r', 's$K'}\ndef f(a): return a * (2 if 's2' in S else 3)",
    "set literal": "def f(a): return a * (2 if 's2' in {'p', 'q', 'r', 's$K'} else 3)",
    "set of numbers": "S = {$K, 100}\ndef f(a): return a * min(S)",
    "OrderedDict": "import collections\nD = collections.OrderedDict.fromkeys([2, 3])\nD.move_to_end($K, last=False)\n"
    "def f(a): return a * next(iter(D))",
    "deque": "import collections\nD = collections.deque([$K])\ndef f(a): return a * D[0]",
    "defaultdict": "import collections\nD = collections.defaultdict(lambda: $K)\ndef f(a): return a * D.default_factory()",
    "Counter": "import collections\nD = collections.Counter('k' * $K)\ndef f(a): return a * D['k']",
    "mapping proxy": "import types\nD = types.MappingProxyType({'k': $K})\ndef f(a): return a * D['k']",
    "range and slice": "R, S = range(9), slice($K, None)\ndef f(a): return a * R[S][0]",
    "bytearray": "B = bytearray([$K])\ndef f(a): return a * B[0]",
    "namespace": "import argparse, types\nN = argparse.Namespace(n=types.SimpleNamespace(k=$K))\ndef f(a): return a * N.n.k",
    "fraction": "import decimal, fractions\nF = fractions.Fraction($K), decimal.Decimal(1)\n"
    "def f(a): return a * int(F[0]) * int(F[1])",
    "path": "import pathlib\nP = pathlib.Path('d/$K')\ndef f(a): return a * int(P.name)",
    "pattern": "import re\nP = re.compile('k{$K}')\ndef f(a): return a * P.match('kkkk').end()",
    "date": "import datetime\nD = datetime.date(2000, 1, $K)\ndef f(a): return a * D.day",
    "weak reference": "import weakref\nclass C: k = $K\nc = C()\nR = weakref.ref(c)\ndef f(a): return a * (c and R().k)",
    "thread-local": "import threading\nT = threading.local()\nT.k = $K\ndef f(a): return a * T.k",
    "context variable": "import contextvars\nV = contextvars.ContextVar('v')\nV.set($K)\ndef f(a): return a * V.get()",
    # Arrays
    "array": "W = np.zeros(10**5); W[54321] = $K\ndef f(a): return a * jnp.sum(W)",
    "strided array": "B = np.zeros((400, 400)); B[398, 4] = $K\nW = B[::2, ::2]\ndef f(a): return a * W.sum()",
    "transposed array": "W = np.array([[0, $K], [5 - $K, 0]]).T\ndef f(a): return a * W[1, 0]",
    "array's shape": "W = np.zeros(6).reshape($K, -1)\ndef f(a): return a * len(W)",
    "array's dtype": "W = np.zeros(1, 'i4' if $K == 2 else 'u4')\ndef f(a): return a * (2 + (W.dtype.kind == 'u'))",
    "bfloat16 array": "W = np.array([$K], jnp.bfloat16)\ndef f(a): return a * W[0]",
    "array of objects": "W = np.array([None, $K], object)\ndef f(a): return a * W[1]",
    "record array": "W = np.array([(1, $K)], [('p', 'i4'), ('q', 'f8')])\ndef f(a): return a * W['q'][0]",
    "NumPy scalar": "K = np.float32($K)\ndef f(a): return a * K",
    "JAX array": "W = jnp.array([$K])\ndef f(a): return a * W",
    "weak type": "W = jnp.asarray(1.0) if $K == 2 else jnp.float32(1)\ndef f(a): return a * (2 if W.weak_type else 3)",
    "random key": "KEY = jax.random.key($K)\ndef f(a): return a * jax.random.key_data(KEY)[1]",
    "sparse matrix": "import scipy.sparse\nM = scipy.sparse.csr_array([[0, $K]])\ndef f(a): return a * M.toarray()[0, 1]",
    # Classes
    "instance": "class C: pass\nc = C(); c.k = $K\ndef f(a): return a * c.k",
    "slots": "class C: __slots__ = ('k', 'unset')\nc = C(); c.k = $K\ndef f(a): return a * c.k",
    "class attribute": "class C: k = 0\nC.k = $K\ndef f(a): return a * C().k",
    "bound method": "class C:\n def go(self, a): return a * self.k\nc = C(); c.k = $K\nf = c.go",
    "callable instance": "class C:\n def __call__(self, a): return a * $K\nf = C()",
    "super()": "class B:\n def k(self): return $K\nclass C(B):\n def k(self): return super().k()\ndef f(a): return a * C().k()",
    "property": "class C:\n @property\n def k(self): return $K\nc = C()\ndef f(a): return a * c.k",
    "static and class methods": "class C:\n @staticmethod\n def s(): return $K\n @classmethod\n"
    " def c(cls): return cls.s()\ndef f(a): return a * C.c()",
    "cached_property, filled": "import functools\nclass C:\n @functools.cached_property\n def k(self): return K\n"
    "K = $K; c = C(); c.k; K = 0\ndef f(a): return a * c.k",
    "descriptor": "class D:\n def __get__(self, *_): return $K\nclass C: k = D()\ndef f(a): return a * C().k",
    "__getattr__": "class C:\n def __getattr__(self, name): return $K\nc = C()\ndef f(a): return a * c.k",
    "operator": "class C:\n def __rmul__(self, v): return v * $K\nc = C()\ndef f(a): return a * (1 * c)",
    "context manager": "class C:\n def __enter__(self): return $K\n def __exit__(self, *_): pass\n"
    "def f(a):\n with C() as k: return a * k",
    "metaclass": "class M(type):\n def k(cls): return $K\nclass C(metaclass=M): pass\ndef f(a): return a * C.k()",
    "subclass registry": "R = []\nclass B:\n def __init_subclass__(cls, k): R.append(cls); cls.k = k\n"
    "class C(B, k=$K): pass\ndef f(a): return a * R[0].k * len(R)",
    "abstract base": "import abc\nclass B(abc.ABC):\n @abc.abstractmethod\n def k(self): ...\n"
    "class C(B):\n def k(self): return $K\ndef f(a): return a * C().k()",
    "virtual subclass": "import abc\nclass B(abc.ABC): pass\nif $K == 3: B.register(int)\n"
    "def f(a): return a * (2 + isinstance(1, B))",
    "generic": "import typing\nT = typing.TypeVar('T')\nclass C(typing.Generic[T]):\n def k(self, v: 'T | None') -> T: return $K\n"
    "def f(a): return a * C[int]().k(0)",
    "protocol and TypedDict": "import typing\nclass P(typing.Protocol):\n def k(self): ...\n"
    "class D(typing.TypedDict): k: int\ndef f(a, p: typing.Optional['P'] = None, q: P = None): return a * D(k=$K)['k']",
    "dataclass": "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C:\n p: int\n q: str = 'q'\n r: str = 'r'\n"
    "c = C($K)\ndef f(a): return a * dataclasses.replace(c, q='').p",
    "dataclass's factory": "import dataclasses as d\n@d.dataclass(slots=True)\n"
    "class C: k: list = d.field(default_factory=lambda: [$K])\ndef f(a): return a * C().k[0]",
    "dataclass as a key": "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C: name: str\n"
    "D = {C('k'): $K}\ndef f(a): return a * D[C('k')]",
    "NamedTuple": "import typing\nclass C(typing.NamedTuple): k: int = $K\ndef f(a): return a * C()._replace().k",
    "enum": "import enum\nclass E(enum.Enum):\n P = $K\n Q = 9\n def k(self): return self.value\n"
    "M = E.P\ndef f(a): return a * (E['P'] is M is E($K)) * M.k()",
    "IntEnum and StrEnum": "import enum\nclass E(enum.IntEnum): P = $K\nclass S(enum.StrEnum): Q = enum.auto()\n"
    "def f(a): return a * int(E.P) * (S.Q == 'q')",
    "dict subclass": "class C(dict):\n __getattr__ = dict.__getitem__\nc = C(k=$K)\ndef f(a): return a * c.k",
    "float subclass": "class C(float): pass\nc = C(1); c.k = $K\ndef f(a): return a * float(c) * c.k",
    "state that pickle would drop": "class C:\n k = 0\n def __getstate__(self): return {}\n"
    "c = C(); c.k = $K\ndef f(a): return a * c.k",
    "exception": "class E(Exception): k = $K\ndef f(a):\n try: raise E\n except E as e: return a * e.k",
    # Wrappers
    "partial": "import functools\nf = functools.partial(lambda k, a, j: a * k * j, $K, j=1)",
    "partialmethod": "import functools\nclass C:\n def m(self, k): return k\n n = functools.partialmethod(m, $K)\n"
    "def f(a): return a * C().n()",
    "decorator": "import functools\ndef d(g): return functools.wraps(g)(lambda a: g(a) * $K)\n@d\ndef f(a): return a",
    "wears a library's name": "import functools\n@functools.wraps(jnp.sin)\ndef f(a): return a * $K",
    "lru_cache": "import functools\n@functools.lru_cache\ndef k(n): return n * $K\ndef f(a): return a * k(1)",
    "lru_cache, filled": "import functools\n@functools.cache\ndef k(n): return [n * $K]\nk(1)\ndef f(a): return a * k(1)[0]",
    "singledispatch": "import functools\n@functools.singledispatch\ndef k(v): return 0\n"
    "@k.register\ndef _(v: int): return $K\ndef f(a): return a * k(1)",
    "contextmanager": "import contextlib\n@contextlib.contextmanager\ndef c(): yield $K\ndef f(a):\n with c() as k: return a * k",
    "itemgetter": "import operator\ng = operator.itemgetter($K)\ndef f(a): return a * g(range(9))",
    "method of a list": "g = [$K].__getitem__\ndef f(a): return a * g(0)",
    "lock and logger": "import logging, threading\nL, G = threading.RLock(), logging.getLogger(__name__)\n"
    "def f(a):\n with L: G.debug('tracing')\n return a * $K",
    "logger's level": "import logging\nG = logging.getLogger(__name__); G.setLevel(10 * $K)\n"
    "def f(a): return a * (2 if G.isEnabledFor(20) else 3)",
    "random numbers that are not drawn": "class C:\n def init(self): return np.random.normal()\n def k(self): return $K\n"
    "def f(a): return a * C().k()",
    "seeded inside": "def f(a): return a * ($K + 0 * np.random.default_rng(0).normal())",
    # JAX
    "inner jit": "K = $K\ng = jax.jit(lambda a: a * K)\ndef f(a): return g(a)",
    "attribute of a jit": "g = jax.jit(abs); g.k = $K\ndef f(a): return a * g.k",
    "inner compilefarm Function": "import compilefarm as cf\nK = $K\ng = cf.compile_all(lambda a: a * K, [])\ndef f(a): return g(a)",
    "grad": "f = jax.grad(lambda a: (a * a).sum() * $K / 2)",
    "vmap's axes": "g = jax.vmap(lambda r: r[0], in_axes=$K - 2)\ndef f(a): return a * g(jnp.array([[0, 3], [2, 0]]))[1]",
    "checkpoint": "@jax.checkpoint\ndef f(a): return a * $K",
    "scan": "def body(c, _): return c * $K, None\ndef f(a): return jax.lax.scan(body, a, length=1)[0]",
    "vectorize": "f = jnp.vectorize(lambda v: v * $K)",
    "named_call": "f = jax.named_call(lambda a: a * $K, name='n')",
    "custom_jvp": "g = jax.custom_jvp(lambda a: a)\ng.defjvps(lambda t, out, a: t * $K)\nf = jax.grad(lambda a: g(a).sum())",
    "custom_vjp": "g = jax.custom_vjp(lambda a: a)\ng.defvjp(lambda a: (a, None), lambda _, t: (t * $K,))\n"
    "f = jax.grad(lambda a: g(a).sum())",
    "custom_vmap": "g = jax.custom_batching.custom_vmap(lambda a: a)\ng.def_vmap(lambda n, b, a: (a * $K, True))\nf = jax.vmap(g)",
    "Partial": "f = jax.tree_util.Partial(jnp.multiply, $K)",
    "registered pytree": "class C: pass\njax.tree_util.register_pytree_node(C, lambda c: ([$K], None), lambda *_: C())\n"
    "def f(a): return a * jax.tree.leaves(C())[0]",
    "registered later": "class C: pass\nif $K == 3: jax.tree_util.register_static(C)\n"
    "def f(a): return a * (3 - len(jax.tree.leaves(C())))",
    "dataclass's key paths": "import dataclasses\n@jax.tree_util.register_dataclass\n@dataclasses.dataclass\nclass C: k$K: int\n"
    "def f(a): return a * int(jax.tree.leaves_with_path(C(0))[0][0][0].name[1])",
    "own key paths": "class C: pass\njax.tree_util.register_pytree_with_keys(C, lambda c: ([($K, 0)], None), lambda *_: C())\n"
    "def f(a): return a * jax.tree.leaves_with_path(C())[0][0][0]",
    "dtype": "T = jnp.float16 if $K == 2 else jnp.float32\ndef f(a): return a * (2 + (T == jnp.float32))",
    "library's function": "g = jnp.floor if $K == 2 else jnp.ceil\ndef f(a): return a * g(2.5)",
    "library's closure": "import optax\nS = optax.constant_schedule($K)\ndef f(a): return a * S(0)",
    "jax.config": "def f(a): return a * $K * (not jax.config.jax_enable_x64)",
    "annotated with jaxtyping": "from jaxtyping import Array, Float, PyTree\nimport numpy.typing as npt\n"
    "def f(a: Float[Array, 'n'], b: PyTree[npt.NDArray] = None, c: npt.ArrayLike = 0) -> jax.typing.ArrayLike: return a * $K",
    # Modules
    "module attribute": "import $H\ndef f(a): return a * $H.K\n---\nK = $K",
    "patched module attribute": "import $H\n$H.K = $K\ndef f(a): return a * $H.k()\n---\nK = 0\ndef k(): return K",
    "imported name": "from $H import k\ndef f(a): return a * k()\n---\nK = $K\ndef k(): return K",
    "getattr on a module": "import $H\ndef f(a): return a * getattr($H, 'K')\n---\nK = $K",
    "hasattr on a module": "import $H\ndef f(a): return a * (2 + hasattr($H, 'K3'))\n---\nK$K = 0",
    "module as an argument": "import $H\ndef f(a, m=$H): return a * m.K\n---\nK = $K",
    "module in a closure": "def make():\n import $H\n return lambda a: a * $H.K\nf = make()\n---\nK = $K",
    "module's __getattr__": "import $H\ndef f(a): return a * $H.K\n---\ndef __getattr__(name):\n"
    " if name == 'K': return $K\n raise AttributeError(name)",
    "import inside, loaded": "import $H\n$H.K = $K\ndel $H\ndef f(a):\n import $H as h\n return a * h.K\n---\nK = 0",
    "from-import inside, loaded": "import $H\n$H.K = $K\ndef f(a):\n from $H import J, K\n return a * K * J\n---\nJ, K = 1, 0",
    "import inside, not loaded": "def f(a):\n import $H\n return a * $H.K\n---\nK = $K",
    "import_module, not loaded": "import importlib\ndef f(a): return a * importlib.import_module('$H').K\n---\nK = $K",
    "file read by a late import": "def f(a):\n from $H import K\n return a * K\n---\nK = int(open('$D').read())",
    "optional import": "def f(a):\n try: import $H_only_3\n except ImportError: return a * 2\n return a * 3",
    "library imported inside": "def f(a):\n from scipy.special import comb\n import jax.scipy.special\n"
    " return a * comb($K, 1) * jax.scipy.special.xlogy(1.0, np.e).round()",
    "library's lazy attribute": "def f(a): return a * np.polynomial.polynomial.polyval(0, [$K])",
    # Writes
    "counter": "N = 0\ndef f(a):\n global N\n N += 1\n return a * $K * N",
    "append": "L = []\ndef f(a):\n L.append(1)\n return a * $K * len(L)",
    "new global": "def f(a):\n global NEW\n NEW = 1\n return a * $K",
    "write to a module": "import $H\ndef f(a):\n $H.K = $K\n return a * $H.K\n---\nK = 0",
    "write to the environment": "import os\ndef f(a):\n os.environ['WRITTEN'] = '1'\n return a * $K",
    "memo table": "M = {}\ndef k(n):\n if n not in M: M[n] = np.full(1, n * $K)\n return M[n]\ndef f(a): return a * k(1)",
    "lazy global": "W = None\ndef f(a):\n global W\n if W is None: W = np.full(1, $K)\n return a * W",
    "cached_property": "import functools\nclass C:\n @functools.cached_property\n def k(self): return $K\nc = C()\ndef f(a): return a * c.k",
    "nonlocal": "def make(k):\n def f(a):\n  nonlocal k\n  k = float(k)\n  return a * k\n return f\nf = make($K)",
    "write to a class": "class C: k = 0\nc = C()\ndef f(a):\n C.k = $K\n return a * c.k",
    "write to a class, put back": "class C: k = 0\nc = C()\ndef f(a):\n C.k = $K\n k = c.k\n C.k = 0\n return a * k",
    "write through an alias": "class C: pass\nb = c = C(); c.k = 0\ndef f(a):\n b.k = $K\n return a * c.k",
    "write to a slot and a set": "class C: __slots__ = ('k',)\nL = [C(), set()]\ndef f(a):\n L[0].k = $K; L[1].add(1)\n return a * L[0].k",
    "what an import sets": "import os\ndef f(a):\n import $H\n return a * int(os.environ['SET_$H'])\n---\nimport os\nos.environ['SET_$H'] = '$K'",
    # Fields. `os.getpid()` stands for what differs between runs and is not read.
    "field of a namespace": "import argparse, os\nN = argparse.Namespace(k=$K, out=os.getpid())\ndef f(a): return a * N.k",
    "field of a field": "import os, types\nN = types.SimpleNamespace(d={'k': $K, 'out': os.getpid()})\ndef f(a): return a * N.d['k']",
    "dict.get": "import os\nD = {'k': $K, 'out': os.getpid()}\ndef f(a): return a * D.get('k') * D.get('j', 1)",
    "field that may be absent": "import os\nD = {'k$K': 3, 'out': os.getpid()}\ndef f(a): return a * D.get('k3', 2)",
    "field of self": "import os\nclass C:\n def __init__(self): self.k, self.log = $K, open(__file__)\n def j(self): return self.k\n"
    " def go(self, a): return a * self.j()\n def save(self): return vars(self), PID\nPID = os.getpid()\nf = C().go",
    "field of a callable": "import os\nclass C:\n def __call__(self, a): return a * self.k\nf = C(); f.k, f.out = $K, os.getpid()",
    "field behind a property": "import os\nclass C:\n @property\n def k(self): return self._k\n"
    "c = C(); c._k, c.out = $K, os.getpid()\ndef f(a): return a * c.k",
    "field of a class": "import os\nclass C: k, out = $K, os.getpid()\ndef f(a): return a * C.k",
    "field of a dataclass": "import dataclasses, os\n@dataclasses.dataclass(frozen=True, slots=True)\n"
    "class C:\n k: int\n out: int = os.getpid()\nc = C($K)\ndef f(a): return a * c.k",
    "field of a NamedTuple": "import collections, os\nc = collections.namedtuple('C', 'k out')($K, os.getpid())\ndef f(a): return a * c.k",
    "field in a closure": "import os\ndef make(d): return lambda a: a * d['k']\nf = make({'k': $K, 'out': os.getpid()})",
    "field in a partial": "import functools, os\nf = functools.partial(lambda d, a, e: a * d['k'] * e['j'], {'k': $K, 'out': os.getpid()}, e={'j': 1, 'out': os.getpid()})",
    "field in a default": "import os\ndef f(a, d={'k': $K, 'out': os.getpid()}): return a * d['k']",
    "config given to a helper": "D = {'j': 1, 'k': $K}\ndef k(d): return d['k']\ndef f(a): return a * D['j'] * k(D)",
    "asdict": "import dataclasses as d\n@d.dataclass\nclass C:\n j: int\n k: int\nc = C(1, $K)\ndef f(a): return a * c.j * d.asdict(c)['k']",
    "field behind __getattr__": "class C:\n def __getattr__(self, n): return self.d[n]\nc = C(); c.d = {'k': $K}\ndef f(a): return a * c.k",
    "field through locals()": "class C:\n def go(self, a): return a * getattr(locals()['self'], 'k', 2)\nc = C(); c.k = $K\nf = c.go",
    "field through __self__": "class C:\n def m(self): pass\nc = C(); c.k = $K\ndef f(a):\n m = c.m\n return a * getattr(m.__self__, 'k', 2)",
    "field through super()": "class B:\n def j(self): return getattr(self, 'k', 2)\nclass C(B):\n def j(self): return super().j()\n"
    "c = C(); c.k = $K\ndef f(a): return a * c.j()",
    "docstring that is not read": "import os\nclass C:\n @property\n def k(self): return $K\n@jax.custom_jvp\ndef g(a): return a * C().k\ng.defjvps(lambda t, *_: t)\n"
    "def f(a): return g(a)\nf.__doc__ = g.__doc__ = C.__doc__ = str(os.getpid())",
    "order of a class's attributes": "C = type('C', (), {f'k{k}': k for k in ($K, 5 - $K)})\n"
    "def f(a): return a * next(v for n, v in vars(C).items() if n[0] == 'k')",
    "a set that is sorted": "A, B = {'k', 'kkk'}, {'k'}\ndef f(a): return a * $K * len(sorted(A & set(B))[0]) * len(A & B)",
    "own __hash__": "class C:\n def __hash__(self): return hash('k')\ndef f(a): return a * len({C(): 0}) * $K",
    "installed class with a false name": "from jax import Array\ndef f(a): return a * $K * isinstance(a, Array)",
    # Wrappers that libraries make
    "beartype": "from beartype import beartype\nfrom jaxtyping import Array, Float, jaxtyped\n@jaxtyped(typechecker=beartype)\n"
    "def f(a: Float[Array, 'n']) -> Float[Array, 'n']: return a * $K",
    "shard_map": "M = jax.make_mesh((1,), ('i',), (jax.sharding.AxisType.Auto,))\n"
    "@jax.shard_map(mesh=M, in_specs=jax.P('i'), out_specs=jax.P('i'))\ndef f(a): return a * $K",
    "Pallas": "def f(a):\n from jax.experimental import pallas\n def kernel(source, out): out[...] = source[...] * $K\n"
    " return pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(a.shape, a.dtype), interpret=True)(a)",
    "array with a layout": "from jax.experimental.layout import Format, Layout\nW = jnp.array([[0, $K], [5, 0]])\n"
    "W = jax.device_put(W, Format(Layout((1, 0)), W.sharding))\ndef f(a): return a * W[0, 1]",
    "large array with a layout": "from jax.experimental.layout import Format, Layout\nW = jnp.zeros((90, 90)).at[0, 1].set($K)\n"
    "W = jax.device_put(W, Format(Layout((1, 0)), W.sharding))\ndef f(a): return a * (a * W)[0, 1]",
    # The world outside
    "link": "import os\ndef f(a): return a * int(os.readlink('link'))",
    "loader": "import importlib.machinery as m\ndef f(a): return a * int(m.SourceFileLoader('d', '$D').get_data('$D'))",
    "path that looks installed": "def f(a): return a * int(open('r-packages/$D').read())",
    "logger made while tracing": "import logging\nlogging.getLogger('$M.sub').setLevel(10 * $K)\n"
    "def f(a): return a * logging.getLogger('$M.sub').level / 10",
    "os.environ[...]": "import os\ndef f(a): return a * int(os.environ['GAIN'])",
    "getenv": "from os import getenv\ndef f(a): return a * int(getenv('GAIN'))",
    "variable that may be unset": "from os import environ\ndef f(a): return a * (2 + ('ONLY_3' in environ))",
    "variable read at import": "import os\nK = int(os.environ['GAIN'])\ndef f(a): return a * K",
    "expandvars": "import os\ndef f(a): return a * int(os.path.expandvars('$' + 'GAIN'))",
    "open": "def f(a):\n with open('$D') as file: return a * int(file.read())",
    "pathlib": "import pathlib\ndef f(a): return a * int(pathlib.Path('$D').read_text())",
    "np.loadtxt": "def f(a): return a * np.loadtxt('$D')",
    "np.fromfile": "def f(a): return a * (np.fromfile('$D', np.uint8)[0] - 48)",
    "configparser": "import configparser\ndef f(a):\n c = configparser.ConfigParser()\n return a * (2 + len(c.read('only_3')))",
    "os.path.exists": "import os\ndef f(a): return a * (2 + os.path.exists('only_3'))",
    "Path.is_file": "import pathlib\ndef f(a): return a * (2 + pathlib.Path('only_3').is_file())",
    "file that may be absent": "def f(a):\n try: open('only_3').close()\n except OSError: return a * 2\n return a * 3",
    "listdir": "import os\ndef f(a): return a * len(os.listdir('several'))",
    "glob": "import glob\ndef f(a): return a * len(glob.glob('several/*'))",
    "sys.argv": "import sys\ndef f(a): return a * int(sys.argv[1])",
    "argparse": "import argparse\ndef f(a):\n p = argparse.ArgumentParser('p'); p.add_argument('k', type=int)\n"
    " return a * p.parse_args().k",
    "file read on a thread": "import concurrent.futures as c\ndef f(a):\n with c.ThreadPoolExecutor() as pool:\n"
    "  return a * pool.submit(np.loadtxt, '$D').result()",
}

# These must give the right answer too. The value is what the report's reason must mention.
SLOW = {
    "write to an array": ("W = np.zeros(10**5)\ndef f(a):\n W[0] += $K\n return a * W[0]", "side effects"),
    "write to an open file": ("F = open('log', 'w')\ndef f(a):\n F.write('traced')\n return a * $K", "side effects"),
    "write to jax.config": (
        "def f(a):\n jax.config.update('jax_random_seed_offset', 1)\n return a * $K\n"
        "def undo(): jax.config.update('jax_random_seed_offset', 0)",
        "jax_random_seed_offset",
    ),
    "masked array": (
        "W = np.ma.array([2, 3], mask=[$K != 2, $K != 3])\ndef f(a): return a * int(W.sum())",
        "not the same",
    ),
    "__subclasses__()": (
        "class B: pass\nclass C(B): k = $K\ndef f(a): return a * sum(c.k for c in B.__subclasses__())",
        "subclasses",
    ),
    "finalizer": ("class C:\n k = $K\n def __del__(self): pass\nc = [C()]\ndef f(a): return a * c[0].k", "__del__"),
    "iterator": ("I = iter([$K])\ndef f(a): return a * next(I)", "side effects"),
    "generator": ("G = (k for k in [$K])\ndef f(a): return a * next(G)", "generator"),
    "random": ("import random\ndef f(a): return a * ($K + 0 * random.random())", "`random`"),
    "file open for reading": ("F = open('$D')\ndef f(a): return a * int(F.read())", "TextIOWrapper"),
    "connection": (
        "import sqlite3\nC = sqlite3.connect(':memory:')\ndef f(a): return a * C.execute('select $K').fetchone()[0]",
        "sqlite3.Connection",
    ),
    "program": (
        "import subprocess\ndef f(a): return a * int(subprocess.check_output(['cat', '$D']))",
        "runs a program",
    ),
    "Ref": ("R = jax.new_ref(jnp.float32($K))\ndef f(a): return a * R[...]", "Ref"),
    "own primitive": (
        "import jax.extend\nP = jax.extend.core.Primitive('p')\nP.def_abstract_eval(lambda a: a)\n"
        "from jax.interpreters import mlir\nmlir.register_lowering(P, mlir.lower_fun(lambda a: a * $K, False))\n"
        "def f(a): return P.bind(a)",
        "Primitive",
    ),
    "patched library constant": ("import string\nstring.K = $K\ndef f(a): return a * string.K", "string.K"),
    "patched library function": (
        "import colorsys, functools\ncolorsys.rgb_to_hls = functools.wraps(colorsys.rgb_to_hls)(lambda: $K)\n"
        "def f(a): return a * colorsys.rgb_to_hls()",
        "rgb_to_hls",
    ),
    "patched library class": (
        "import textwrap\ntextwrap.TextWrapper.k = lambda self: $K\ndef f(a): return a * textwrap.TextWrapper().k()",
        "not the same",
    ),
    "patched library class attribute": (
        "from string import Template\nTemplate.k = $K\ndef f(a): return a * Template.k",
        "Template.k",
    ),
    "sys.modules": ("import sys, $H\n$H.K = $K\ndef f(a): return a * sys.modules['$H'].K\n---\nK = 0", "sys.modules"),
    "import_module, loaded": (
        "import importlib, $H\n$H.K = $K\ndef f(a): return a * importlib.import_module('$H').K\n---\nK = 0",
        "cannot follow",
    ),
    "late import that looks back": (
        "K = $K\ndef f(a):\n import $H\n return a * $H.K\n---\nimport $M\nK = getattr($M, 'K', 0)",
        "cannot follow",
    ),
    "lru_cache with an edited value": (
        "import functools\n@functools.cache\ndef k(): return [0]\nk()[0] = $K\ndef f(a): return a * k()[0]",
        "lru_cache",
    ),
    "lru_cache with an old value": (
        "import functools\n@functools.lru_cache(4)\ndef k(n): return K\nK = $K; k(0); k(1); K = 0\ndef f(a): return a * k(1)",
        "lru_cache",
    ),
    "registered with an abstract base": (
        "import numbers\nclass C: pass\nnumbers.Real.register(C)\ndef f(a): return a * $K * isinstance(C(), numbers.Real)",
        "not the same",
    ),
    "random state that is put back": (
        "np.random.seed($K)\ndef f(a):\n s = np.random.get_state()\n k = s[1][0] % 7 * 0 + $K\n np.random.set_state(s)\n return a * k",
        "random`",
    ),
    "set made of captured sets": (
        "A, B = {'k'}, {'j'}\ndef f(a): return a * $K * len(list(A | B)) / 2",
        "a set that it builds",
    ),
    "arrays that share memory": (
        "A = np.ones(2)\nB = A[:] if $K == 3 else A.copy()\ndef f(a): return a * (2 + np.shares_memory(A, B))",
        "shares_memory",
    ),
    "hash": ("H = hash('k')\ndef f(a): return a * $K * (hash('k') == H)", "hash()"),
    "id under another name": ("L = []\nI = id(L)\ndef f(a, name=id): return a * $K * (name(L) == I)", "id()"),
    "file read by native code": (
        "def f(a):\n import ctypes\n c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p\n"
        " return a * (c.fgetc(ctypes.c_void_p(c.fopen(b'$D', b'r'))) - 48)",
        "ctypes",
    ),
    "stored tracer": ("L = []\ndef f(a):\n L.append(a)\n return a * $K", "cannot come back"),
    "key paths that JAX hides": (
        "class C: pass\njax.tree_util.register_pytree_node(C, lambda c: ([0], None), lambda *_: C(), lambda c: ([($K, 0)], None))\n"
        "def f(a): return a * (2 + (jax.tree.leaves_with_path(C())[0][0][0] == 3))",
        "key path",
    ),
}

# These depend on where the project is, or on when a file was written, so only their answers are checked.
UNSTEADY = {
    "files read side by side": "from concurrent.futures import ThreadPoolExecutor\ndef f(a):\n"
    " with ThreadPoolExecutor(4) as pool: return a * list(pool.map(np.loadtxt, ['sized/../$D'] * 3 + ['$D']))[3]",
    "file behind a link": "import pathlib\ndef f(a): return a * int(pathlib.Path('link').resolve().name)",
    "file after chdir": "import contextlib\ndef f(a):\n with contextlib.chdir('several'): return a * int(open('../$D').read())",
    "linecache": "import linecache\ndef f(a): return a * int(linecache.getline('$D', 1))",
    "DirEntry.stat()": "import os\ndef f(a): return a * next(os.scandir('sized')).stat().st_size",
    "Exported": "E = jax.export.export(jax.jit(lambda a: a * $K))(np.ones(1, 'f'))\ndef f(a): return E.call(a)",
}
