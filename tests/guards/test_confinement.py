"""A worker changes none of the program's files by doing again what the program has done."""

import ctypes
import os
import sys

import pytest
from clusters import install

HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) >= 3
ENTRIES = {"jit": "jit = cf.jit", "auto": "cf.enable(retrace='auto'); jit = jax.jit"}
# What a library does as it is imported. The program then adds a line to the file `data/log`.
IMPORTS = {
    "opens a log": "os.makedirs('data', exist_ok=True); LOG = open('data/log', 'w')",
    "makes a log handler": "os.makedirs('data', exist_ok=True); logging.FileHandler('data/log', 'w')",
    "starts its folder afresh": "shutil.rmtree('data', ignore_errors=True); os.mkdir('data')",
    "rotates a log": "os.makedirs('data', exist_ok=True); open('data/log', 'a').close(); os.replace('data/log', 'old')",
    "keeps a cache": (
        "folder = pathlib.Path('data/cache'); folder.mkdir(parents=True, exist_ok=True)\n"
        "with tempfile.NamedTemporaryFile('w', dir=folder, delete=False) as file: file.write('2')\n"
        "os.replace(file.name, folder / 'gain'); assert (folder / 'gain').read_text() == '2'"
    ),
}
PROGRAM = """
    sys.path.append(os.path.abspath("site-packages"))
    import lab
    with open("data/log", "a") as log: log.write("results")
    function = jit(lab.model)
    assert function(x)[0] == 2
    print(*getattr(function, "reports", ()))
"""


def run(box, entry, at_import):
    source = f"import ctypes, logging, os, pathlib, shutil, tempfile\n{at_import}\ndef model(a): return a * 2"
    install(box.home / "site-packages", "lab", "1", source)
    (box.home / "tmp").mkdir()
    ran = box.script(ENTRIES[entry], PROGRAM).run(TMPDIR=str(box.home / "tmp"))
    assert (box.home / "data" / "log").read_text() == "results"
    assert os.listdir(box.home / "tmp") == []
    return ran.stdout


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", IMPORTS)
def test_an_import_that_writes_succeeds_and_changes_nothing(box, entry, name):
    assert "local" not in run(box, entry, IMPORTS[name])
    assert not [entry for entry in box.entries("functions") if b'"refusal"' in entry.read_bytes()]


@pytest.mark.skipif(not HAS_LANDLOCK, reason="only the kernel can stop native code")
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("how", ["ctypes.CDLL(None).creat(b'data/log', 0o600)", "os.system(': > data/log')"])
def test_the_kernel_stops_what_python_does_not_do(box, entry, how):
    run(box, entry, f"os.makedirs('data', exist_ok=True); {how}")


@pytest.mark.parametrize("variables", [{"COMPILEFARM_COMPILE": "here"}, {"COMPILEFARM_RETRACE": "verify"}])
def test_a_trace_that_both_sides_make_writes_its_file_once(box, variables):
    box.script("""
        def f(a):
            with open("notes", "a") as notes: notes.write(open("word").read())
            return a
        cf.compile_all(f, (x,))
        assert open("notes").read() == "once"
        open("word", "w").write(", more")
        cf.compile_all(f, (x,))
        assert open("notes").read() == "once, more"
    """).write("word", "once")
    box.run(**variables)
