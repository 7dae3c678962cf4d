"""Every example in the README and the docs runs, and every link leads somewhere."""

import re
import shlex

import pytest
from sandbox import ROOT

from compilefarm import _cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("internals/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}
# What the examples take for granted.
FILES = {
    "model.py": "def predict(batch, scale, mode): return batch * scale\njobs = {'double': (lambda a: a * 2, (1.0,))}",
    "train.py": "import sys; assert sys.argv[1:] == ['--epochs', '3']",
    "package/module.py": "",
    "dask_jobqueue.py": """
        import distributed
        class SLURMCluster(distributed.LocalCluster):
            def __init__(self, **options):
                super().__init__(1, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0")
            def scale(self, n=1, jobs=None):
                return super().scale(n)
    """,
}


@pytest.fixture
def box(box):
    for name, text in FILES.items():
        box.write(name, text)
    return box


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(box, name):
    box.write("main.py", EXAMPLES[name])
    result = box.run(python=["-m", "pytest"] * ("def test_" in EXAMPLES[name]) + ["main.py"], COMPILEFARM_INTERPRET="")
    assert result.stderr == ""
    if name.startswith("README"):
        assert (result.stdout, box.run().stdout) == ("worker\n", "cached\n")


def test_commands_and_the_manifest(box):
    text = "".join(page.read_text() for page in PAGES)
    box.write("farm.toml", re.search(r"^```toml\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1])
    commands = re.findall(r"(?:^|^RUN |- run: )compilefarm ((?:build|run|cache) [^&#\n]*)", text, re.MULTILINE)
    assert len(commands) >= 7
    for arguments in map(shlex.split, [*commands, "build farm.toml"]):
        if "--cluster" in arguments:  # The cluster's own tests run it, with a real address.
            assert _cli._parser().parse_args(arguments).cluster
        else:
            box.run(*arguments, python=["-m", "compilefarm"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
