"""The commands, each run as a user would run it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
from checks import signers
from sandbox import ROOT, Sandbox, finished, until

from compilefarm._storage.entry import Entry
from compilefarm._storage.store import Store

MODULE = ["-m", "compilefarm"]
MODEL = """\
    import argparse, os, sqlite3, time
    import jax, jax.numpy as jnp, numpy as np, compilefarm as cf
    from checks import sign, x
    argparse.ArgumentParser().parse_args()
    print("noise on import")
    GAIN, TABLE = 2, np.ones((600, 600), np.float32)
    @cf.jit(static_argnames="n", salt="mine")
    def repeat(a, n):
        print("noise while tracing")
        return jnp.tile(a, n) * GAIN
    def step(a):
        return jnp.tanh(a) + 1
    def unrolled(a):
        for _ in range(50):
            a = step(a)
        return a + (a[0] * TABLE).sum()
    def rolled(a):
        return jax.lax.fori_loop(0, 50, lambda i, b: step(b), a)
    def broken(a):
        return a.missing
    def slow(a):
        sign()
        while os.path.exists("hold"): time.sleep(0.05)
        return -a
    def impure(a):
        return a * np.random.random()
    def jobs():
        return {"repeat": (repeat, [cf.Spec(x, n=n) for n in range(1, 5)]), "step": (step, x)}
    mixed = {"<img src=x onerror=document.title=1>\\x1b": (broken, x), "step": (step, x), "impure": (impure, x), "rolled": (rolled, x)}
    waiting = {"step": (step, x), "slow": (slow, x)}
    heavy = {"unrolled": (unrolled, x), "gradient": (jax.grad(lambda a: unrolled(a).sum()), x), **mixed}
    if __name__ == "__main__":
        repeat(x, n=3)
        print(repeat.reports[0].route)
"""


@pytest.fixture
def box(box):
    box.write("model.py", MODEL)
    return box


def cli(box, *arguments, **options):
    return box.run(*arguments, python=MODULE, **options)


def taken(result):
    return {job["name"]: job["route"] for job in json.loads(result.stdout)["jobs"]}


def test_what_is_built_is_found_by_check_by_a_manifest_and_by_the_program(box):
    assert "not in the cache" in cli(box, "build", "model.py", "--check", "-k", "step", status=1).stdout
    assert not box.entries()
    assert taken(cli(box, "build", "model.py", "--json", "-k", "repeat*", "-j1")) == dict.fromkeys(
        ["repeat", "repeat[1]", "repeat[2]", "repeat[3]"], "worker"
    )
    box.write(
        "deep/farm.toml",
        '[jobs.step]\nfunction = "../model.py:repeat"\nargs = ["f32[3]"]\nkwargs.n = "n"\nsweep.n = [2, 3]',
    )
    both = cli(box, "build", "model:jobs", "deep/farm.toml", "--json", "-k", "step")
    assert taken(both) == {"step": "worker", "deep/farm.toml:step[n=2]": "cached", "deep/farm.toml:step[n=3]": "cached"}
    assert re.match(r"5 jobs in .* s: 5 cached\. .* saved (?!0\.0)", cli(box, "build", "model.py", "--check").stdout)
    assert box.run(python=["model.py"]).stdout.endswith("cached\n")


def test_a_build_loads_nothing_and_can_write_a_bundle(box):
    box.script("""
        from compilefarm._cli import main
        from compilefarm._jax import executable
        executable.deserialize = None
        sys.exit(main(["build", "model.py", "-k", "step"]))
    """)
    assert "1 worker" in box.run().stdout
    cli(box, "build", "model.py", "--output", "out.bundle", "--cache", "other")
    assert (box.home / "other").is_dir()
    (box.home / "model.py").unlink()
    box.script("assert cf.load('out.bundle')['repeat'](x, n=2).tolist() == [2, 4, 6] * 2").run()


def test_an_interrupted_build_resumes_and_a_timeout_points_to_explain(box):
    box.write("hold", "")
    process = subprocess.Popen(
        [sys.executable, *MODULE, "build", "model.py:waiting", "-j1"],
        cwd=box.home,
        env=box.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    until(lambda: signers(box.home / "tracers"))
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finished(process, 130).stderr
    assert "compilefarm explain" in cli(box, "build", "model.py:waiting", "--timeout", "1", status=1).stdout
    (box.home / "hold").unlink()
    assert taken(cli(box, "build", "model.py:waiting", "--json")) == {"step": "cached", "slow": "worker"}


def test_a_job_that_runs_unusually_long_points_to_explain_once(farm, monkeypatch, caplog):
    monkeypatch.setattr("compilefarm._driver.dispatch._UNUSUALLY_LONG", 0.2)
    farm.compile_all({"slow": lambda a: time.sleep(1.5) or a}, (1.0,))
    (message,) = caplog.messages
    assert message.startswith("slow: still") and "compilefarm explain" in message


def test_a_cache_that_takes_nothing_fails_the_build(box):
    box.cache.touch()
    assert "not using the cache" in cli(box, "build", "model.py", "-k", "step", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "COMMAND"),
        ("build modle.py", "Did you mean 'model.py'"),
        ("build missing.toml", "missing.toml: No such file"),
        ("build model.py:job", "Did you mean 'jobs'"),
        ("build model.py:GAIN", "gives a int"),
        ("explain model:step", "calling model:step raised TypeError"),
        ("explain", "give either targets, or --run"),
        ("explain --run nothing.py", "no such script"),
        ("build model.py -k nothing", "no job matches 'nothing'"),
        ("build model.py -j -1", "'-1' is not 0 or more"),
        ("build model.py --timeout nan", "not a positive number"),
        ("build model.py --report nowhere/r.html", "--report: nowhere/r.html"),
        ("cache prune --max-size big", "--max-size: 'big'"),
        ("cache prune --older-than 5ms", "--older-than: '5ms'"),
        ("cache info --cache model.py", "cannot be read"),
    ],
)
def test_wrong_usage_is_status_2_without_a_traceback(box, arguments, said):
    result = cli(box, *arguments.split(), status=2)
    assert said in result.stderr and "Traceback" not in result.stderr and result.stdout == ""


def test_explain(box):
    cli(box, "build", "model.py", "-k", "repeat[1]")
    cli(box, "build", "model.py", "-k", "step")
    box.write("model.py", MODEL.replace("GAIN, TABLE = 2,", "GAIN, TABLE = 3,"))
    before = box.entries()
    text = cli(box, "explain", "model.py:heavy", "model.py", status=1).stdout
    sections = {section.partition(":")[0]: section for section in text.split("\n\n")}
    assert box.entries() == before and "noise" not in text
    assert "would hit" in sections["step"]
    assert "would miss: `model.GAIN` changed" in sections["repeat[1]"]
    assert "would go local: tracing has side effects" in sections["impure"]
    assert "would fail: AttributeError" in text
    assert re.search(r"50 +model.py:12  return jnp.tanh", sections["unrolled"])
    assert "model.py:16 captures a constant of 1.44 MB (float32[600, 600])" in sections["unrolled"]
    for name in "unrolled", "gradient":
        assert "The loop at model.py:14 is unrolled: its 50 steps" in sections[name]
    assert "model.py:12" in sections["rolled"] and "unrolled" not in sections["rolled"]
    assert "repeat (model.py:7): 4 signatures differ only in the static argument `n`" in text


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("report"))
    box.write("model.py", MODEL)
    return cli(box, "build", "model.py:mixed", "--report", "report.html", status=1).stdout, box.home / "report.html"


@pytest.mark.xdist_group("report")
def test_the_summary_and_the_page_keep_names_as_text(report):
    text, page = report[0], report[1].read_text()
    assert re.match(r"4 jobs in .*2 worker", text) and "1 went local" in text
    assert re.search(r"title=1>\?: AttributeError.*\n    at .*model.py:20, in broken", text)
    assert "<img" not in page and not re.search(r"(src|href)=[\"']|url\(|@import", page)


@pytest.mark.xdist_group("report")
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(report, tmp_path):
    probe = """<script>
    const column = n => [...document.querySelectorAll("tbody tr")].map(row => row.cells[n].dataset.number ?? row.cells[n].textContent);
    const after = n => (document.querySelectorAll("th button")[n].click(), column(n));
    const bars = [...document.querySelectorAll(".lane .compile")].filter(bar => bar.getBoundingClientRect().width >= 1);
    document.documentElement.textContent = encodeURIComponent(JSON.stringify([after(1), after(1), after(3), bars.length, document.images.length]));
    </script>"""
    (tmp_path / "page.html").write_text(report[1].read_text() + probe)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    up, down, seconds, bars, images = json.loads(urllib.parse.unquote(re.search("%5B[^<]*", dom.stdout)[0]))
    assert up == down[::-1] == ["failed", "local", "worker", "worker"]
    assert seconds == sorted(seconds, key=float, reverse=True)
    assert (bars, images) == (3, 0)


def test_the_cache_commands_need_no_jax_and_keep_what_is_not_ours(box):
    store = Store(str(box.cache))
    for number in range(4):
        store.write("programs", f"{number:032x}", Entry.of({"name": f"job {number}\x1b"}, os.urandom(1000)))
    paths = box.entries()
    for age, path in enumerate(paths):
        os.utime(path, (0, time.time() - age * 86400))
    strangers = [
        box.cache / "notes",
        paths[0].with_name("notes"),
        paths[0].with_name(f"{paths[0].name}.{'0' * 16}.tmp"),
    ]
    for path in strangers:
        path.write_text("keep")
    paths[0].with_name("f" * 32).symlink_to(strangers[0])
    for forbidden in "jax", "numpy", "pickle":
        box.write(f"{forbidden}.py", "raise SystemExit('imported')")

    def cache(*arguments, status=0):
        return cli(box, "cache", *arguments, status=status).stdout

    assert "build" in cli(box, "--help").stdout
    assert re.search(r"of 10 GB\nprograms +4 ", cache("info"))
    assert re.findall(r"job \d\?", cache("list")) == [f"job {number}?" for number in range(4)]
    assert cache("verify") == "4 entries, 0 damaged.\n"
    paths[1].write_bytes(paths[1].read_bytes()[:-1])
    os.utime(paths[1], (0, time.time() - 86400))
    assert str(paths[1]) in cache("verify", status=1) and "(damaged)" in cache("list")
    for arguments, left in (
        (["prune"], 4),
        (["prune", "--older-than", "2.5 days"], 3),
        (["prune", "--max-size", "1.5kB"], 1),
    ):
        cache(*arguments)
        assert [path.exists() for path in paths] == [True] * left + [False] * (4 - left)
    assert cache("clear").startswith("Removed 1 ")
    assert all(path.read_text() == "keep" for path in strangers)
    assert cache("clear", "--cache", "nowhere").startswith("Removed 0 ") and not (box.home / "nowhere").exists()


def test_the_installed_command_builds_the_manuals_manifest(box):
    page = (ROOT / "docs" / "cli.md").read_text()
    box.write("farm.toml", re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    box.write("model.py", "def predict(batch, rate, mode): return batch * rate * len(mode)")
    command = str(Path(sys.executable).with_name("compilefarm"))
    assert set(taken(box.run("build", "farm.toml", "--json", python=[command])).values()) == {"worker"}


DERIVATIVES = """
    [config]
    jax_enable_x64 = true

    [jobs.fit]
    function = "likelihood"
    transform = ["derivative", "vmap"]
    args = ["f64[n, 4]"]
    sweep = { likelihood = ["model:quartic", "model:cubic"], derivative = [[], "hessian"], n = [2] }
"""


def test_a_manifest_sweeps_functions_and_transformations_under_its_config(box):
    box.write(
        "model.py",
        "import jax.numpy as jnp\nONE = jnp.ones(4)\ndef quartic(p): return p**4 @ ONE\ndef cubic(p): return p**3 @ ONE",
    )
    box.write("farm.toml", DERIVATIVES)
    jobs = json.loads(cli(box, "build", "--json", "farm.toml").stdout)["jobs"]
    assert [job["route"] for job in jobs] == ["worker"] * 4
    assert jobs[1]["name"] == "fit[likelihood=model:quartic, derivative=hessian, n=2]"
    box.script("""
        jax.config.update("jax_enable_x64", True)
        import model
        for made, first in (jax.vmap(jax.hessian(model.quartic)), 12), (jax.vmap(model.cubic), 4):
            function = cf.jit(made)
            assert (function(np.ones((2, 4))).ravel()[0], routes(function)) == (first, ["cached"])
    """).run()
    for old, new, status, words in [
        ("jax_enable_x64 = true", "", 0, "64-bit arrays are built as 32-bit"),
        ("x64", "x46", 2, "config.jax_enable_x46: JAX has no such option. Did you mean 'jax_enable_x64'?"),
        ('"vmap"', '"vmpa"', 2, "Did you mean 'vmap'?"),
    ]:
        box.write("other.toml", DERIVATIVES.replace(old, new))
        assert words in cli(box, "build", "other.toml", "-k", "cubic, derivative=[]", "-j0", status=status).stderr
    assert "differ in [config]" in cli(box, "build", "farm.toml", "model.py", status=2).stderr
    assert "compilefarm explain --run model.py" in cli(box, "explain", "model.py", status=2).stderr
