"""Which code depends on its process, through the order of a set, `hash` or `id`."""

import pytest

from compilefarm._fingerprint.bytecode import nested
from compilefarm._guards.order import process_dependence

DEPENDS = [
    "for k in set(p): q.append(k)",
    "for k in {'a', 'b'}: q.append(k)",
    "for k in {p, q}: g(k)",
    "return [k for k in set(p)]",
    "return list({k for k in p})",
    "return [*{k.lower() for k in p if k}]",
    "s = set(p)\n return [q[k] for k in s]",
    "s = set()\n for k in p: s.add(k)\n return tuple(s)",
    "s = {1}\n s.add(p)\n return tuple(s)",
    "s = frozenset(p)\n t = s - q\n return g(q, t)",
    "s = set(p)\n return g(s, q)",
    "s = set(p)\n return (lambda: list(s))()",
    "s = set(p)\n return s.pop()",
    "return set(p)",
    "q.names = set(p)",
    "return dict(zip(set(p), q))",
    "return sorted(set(p), key=len)",
    "return max(set(p), key=q.get)",
    "return sum(set(p))",
    "return [k for k in p.keys() & q.keys()]",
    "v = p.keys()\n return list(v - q)",
    "return list(p.union(q))",
    "return list(map(set, p))",
    "return list(q or set(p))",
    "return list(set(p) if q else p)",
    "return list(s := set(p))",
    "q.update(set(p))",
    "return p * hash(q)",
    "return p * q.__hash__()",
    "return sorted(p, key=id)",
]
DOES_NOT = [
    "return p in {'a', 'b'}",
    "return p not in set(q)",
    "return [k for k in sorted(set(p))]",
    "return sorted({k for k in p})",
    "return sorted(p.keys() & q.keys())",
    "return sorted(set(p) - set(q))",
    "return len(set(p)) + len({p, q})",
    "assert set(p) == set(q), f'{set(p) - set(q)}'",
    "s = set(p)\n return [k for k in q if k in s]",
    "s = set(p)\n return any(k in s for k in q)",
    "s = set()\n for k in p:\n  if k not in s: s.add(k); q.append(k)",
    "s = set(p) - set(q)\n if s: raise ValueError(f'{s}')",
    "return set(p).issubset(q) or set(q).issuperset(set(p))",
    "return isinstance(p, set)",
    "return [k for k in {1, 2, 3}] + [k for k in {4, 5}]",
    "return list(set(range(p)))",
    "return g(p, mutable={'stats'})",
    "return g(p, axis_names={'i', 'j'})",
    "return [k for k in p.keys()] + [v for _, v in q.items()]",
    "return p.id + p.hash",
]


def dependence(body):
    space = {}
    exec(f"def f(p, q):\n {body}", space)
    return [found for code in nested(space["f"].__code__) if (found := process_dependence(code, {}))]


@pytest.mark.parametrize("body", DEPENDS)
def test_it_depends_on_its_process(body):
    assert dependence(body)


@pytest.mark.parametrize("body", DOES_NOT)
def test_it_does_not(body):
    assert not dependence(body)
