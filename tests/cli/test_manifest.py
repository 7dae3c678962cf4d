"""The manifest reader, in this process."""

import json
import re
import sys
import tomllib
import unicodedata

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compilefarm._cli import manifest, shapes, toml
from compilefarm._errors import UsageError

CLEAN = """\
# Jobs for the café.
[jobs."prédire"]
function = "network:predict"
args = [{ w = "f32[größe, 3]", b = ["bf16[]", 2] }, 0.5]
kwargs = { mode = "mode", axes = [0, 1] }
static_argnames = ["mode", "axes"]
sweep = { "größe" = [1, 8], mode = ["fast", "f32[1]"] }
"""
NETWORK = """
import jax
def predict(params, rate, mode="slow", axes=()): pass
jitted, number = jax.jit(predict, static_argnames="mode"), 3
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "network.py").write_text(NETWORK)
    (tmp_path / "faulty.py").write_text("\nimport nowhere")

    def read(content):
        (tmp_path / "farm.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (spec._title, spec.args, spec.kwargs)
            for request in manifest.read(str(tmp_path / "farm.toml"))
            for spec in request.specs
        ]

    yield read
    sys.modules.pop("network", None)


def test_what_a_manifest_means(read):
    jobs = read(CLEAN)
    assert [title for title, _, _ in jobs] == [
        f"prédire[größe={n}, mode={m}]" for n in (1, 8) for m in ("fast", "f32[1]")
    ]
    params = {"w": jax.ShapeDtypeStruct((8, 3), np.float32), "b": [jax.ShapeDtypeStruct((), jax.numpy.bfloat16), 2]}
    assert jobs[3][1:] == ((params, 0.5), {"mode": "f32[1]", "axes": (0, 1)})


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n  ").rstrip(),
        CLEAN.replace(" = ", "\u00a0=\u00a0"),
        CLEAN.replace('"f32[größe, 3]"', '" FLOAT32 [ größe,3, ] "'),
        CLEAN.replace('"prédire"', "prédire").replace('"größe"', "größe"),
        CLEAN.replace("f32[größe", unicodedata.normalize("NFD", "f32[größe")),
        CLEAN.replace("network:predict", " network.py : predict "),
    ],
    ids=range(10),
)
def test_it_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("f32[größe", "f33[größe", r"jobs.prédire.args\[0\].w: 'f33' is not a dtype. Did you mean 'f32'"),
        ("größe, 3", "grosse, 3", r"args\[0\].w: 'grosse' is not a size"),
        ("größe, 3", "größe, -3", "'-3' is not a size"),
        ("größe, 3]", "größe, 3", "is not an array"),
        ("größe, 3", "2, 3", "sweep.größe: no argument uses it"),
        ("[1, 8]", "[1.5]", "größe is '1.5' in the sweep"),
        ("[1, 8]", "[]", "sweep: größe has no values"),
        ("[1, 8]", "[1, 8", "line 7"),
        ("sweep", "sweeps", "jobs.prédire.sweeps: unknown key. Did you mean 'sweep'"),
        ("function =", "Function =", "Did you mean 'function'"),
        ("function =", "# ", "it has no function"),
        ("[jobs.", "[job.", "job: unknown key. Did you mean 'jobs'"),
        ('[jobs."prédire"]', "[jobs]", "jobs.function: it is not a table"),
        (":predict", ":predcit", "function: network has no 'predcit'. Did you mean 'predict'"),
        (":predict", ":number", "not a function"),
        (":predict", ".predict", "names no function"),
        (":predict", ":jitted", r"jitted with static_argnames=\['mode'\]"),
        ("network:", "netwrok:", "no module 'netwrok' .* Did you mean 'network'"),
        ("network:", "faulty:", "importing faulty raised ModuleNotFoundError.*faulty.py:2"),
        ('"mode", "axes"]', '"mode", "axis"]', "jax.jit refuses its options"),
        ('["mode", "axes"]', "[1]", "static_argnames: it must be a list of names"),
        ('"mode", "axes"]', '"axes"]', "kwargs.mode: 'fast' is not an array.*make the argument static"),
        ("0.5]", "2020-01-01]", r"args\[1\]: it is a date"),
        ('"network:predict"', "\u201cnetwork:predict\u201d", "straight quotes"),
        (CLEAN, "", "it has no jobs"),
        ("0.5]", "[" * 100_000, "line 4 nests deeper than the limit of 32"),
        ("kwargs", "a." * 400_000 + "a", "line 5 nests deeper"),
        ("0.5]", "0.5]" + " " * 2**20, "limit of 1 MiB"),
        ("0.5]", "9" * 9000 + "]", "digits"),
        ("[1, 8]", "[1, 8], " + ", ".join(f"v{i} = [1, 2, 3]" for i in range(60)), "limit of 100,000 jobs"),
    ],
    ids=lambda value: value[:12],
)
def test_a_mistake_is_named_with_its_file_and_key(read, old, new, said):
    assert old in CLEAN
    with pytest.raises(UsageError, match=f"farm.toml: .*{said}"):
        read(CLEAN.replace(old, new))


def test_another_encoding_is_named(read):
    with pytest.raises(UsageError, match="line 1 is not UTF-8"):
        read(CLEAN.encode("cp1252"))


spaces = st.text(" \t\u00a0", max_size=2)


@given(st.sampled_from(sorted(shapes.DTYPES)), st.lists(st.integers(0, 10**9), max_size=5), spaces, st.booleans())
def test_a_shape_reads_back(name, shape, space, upper):
    text = f"{space}{name.upper() if upper else name}{space}[{space}{f'{space},{space}'.join(map(str, shape))}]{space}"
    assert shapes.parse(text, {}) == (shapes.DTYPES[name], tuple(shape))
    assert name == "key" or jax.numpy.dtype(shapes.DTYPES[name]).name == shapes.DTYPES[name]


@given(st.text() | st.from_regex(r"(f32|n|s)?\[?[\dns ,_.\-\[²]{0,8}\]?", fullmatch=True))
def test_any_text_is_a_shape_or_is_clearly_refused(text):
    try:
        assert all(type(size) is int and size >= 0 for size in shapes.parse(text, {"n": 2, "s": "text"}).shape)
    except ValueError as error:
        assert re.search("is not|limit", str(error))


@given(st.dictionaries(st.text(max_size=5), st.text() | st.lists(st.text(max_size=5), max_size=2)))
def test_tidying_never_changes_a_string(table):
    def spell(value):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "")

    text = "\n".join(f"{spell(f'{n}{key}')} = {spell(value)} # é [" for n, (key, value) in enumerate(table.items()))
    text += "\nlong = '''é\u00a0'\n[''''\nmore = \"\"\"é\"\\\"\n{\"\"\""
    assert tomllib.loads(toml._tidied(text)) == tomllib.loads(text)
