import ast
import re
import sys
import tomllib
from importlib import resources

from sandbox import ROOT

import compilefarm as cf

SOURCE = ROOT / "src" / "compilefarm"
LAYERS = [
    "_cli",
    "_pytest",
    "_api",
    "_diagnosis",
    "_driver",
    "_executors",
    "_steps",
    "_shipping",
    "_storage",
    "_guards",
    "_fingerprint",
    "_libraries",
    "_interpreter",
    "_jax",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_public_names():
    names = [
        "CompileError",
        "Farm",
        "Function",
        "Report",
        "Spec",
        "compile_all",
        "enable",
        "jit",
        "load",
        "no_compile",
        "save",
        "summary",
    ]
    assert [name for name in dir(cf) if not name.startswith("_")] == names == sorted(cf.__all__)
    assert all(getattr(cf, name).__doc__ for name in names)
    assert all(path.name.startswith("_") for path in SOURCE.iterdir() if path.name != "py.typed")


def test_the_package_says_that_it_is_typed():
    assert resources.files(cf).joinpath("py.typed").is_file()


def test_importing_it_and_opening_a_farm_import_no_jax(box):
    program = """
import sys, threading, compilefarm as cf, psutil
assert threading.active_count() == 1 and not psutil.Process().children()
with cf.Farm():
    assert len(psutil.Process().children()) == 1
assert not psutil.Process().children()
assert not {"jax", "numpy", "multiprocess", "dill"} & set(sys.modules)
"""
    box.run(python=["-c", program])
    assert not box.cache.exists()


def test_private_jax_is_named_in_one_package():
    private = re.compile(r"jax\._src|(from|import) jaxlib|private\.(?!backend_started)\w+")
    users = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"_jax"}


def test_imports_point_down_the_layers():
    for path in SOURCE.glob("*/**/*.py"):
        above = LAYERS[: LAYERS.index(path.relative_to(SOURCE).parts[0])]
        assert not [name for name in imports(path) if name.lstrip(".").partition(".")[0] in above], path


def test_what_is_imported_is_what_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    used = {name.partition(".")[0] for path in SOURCE.rglob("*.py") for name in imports(path)}
    declared |= {
        "pytest",
        "distributed",
        "cryptography",
        "obstore",
        "boto3",
        "google",
    }  # Only pytest imports the plugin. Others are extras, or used if they are there.
    declared.remove("flatbuffers")  # jax.export needs it to serialize, and does not require it.
    assert used - {"", "annotationlib", "numpy", "scipy", *sys.stdlib_module_names} == declared
