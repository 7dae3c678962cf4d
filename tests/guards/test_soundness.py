"""Every way to reach a value, in three processes: cold, warm after a move, and after the value has changed."""

import json
import shutil

import pytest
from sandbox import Sandbox
from ways import FAST, SLOW, UNSTEADY

ROWS = FAST | UNSTEADY | {name: source for name, (source, _) in SLOW.items()}
RUNNER = """
    import importlib, json
    results = {}
    with cf.Farm(workers=1) as farm:
        for number, name in enumerate(json.load(open("rows.json"))):
            module = importlib.import_module(f"row{number}")
            try:
                function = farm.compile_all({name: module.f}, (np.ones(1, np.float32),), salt=name)[name]
                getattr(module, "undo", int)()
                report = function.reports[0]
                results[name] = [float(function(np.ones(1, np.float32))[0]), report.route, report.reason]
            except Exception as error:
                results[name] = [repr(error), None, None]
    print(json.dumps(results))
"""
PLAIN_RUNNER = """
    import importlib, json
    cf.enable(retrace="auto")
    results = {}
    for number, name in enumerate(json.load(open("rows.json"))):
        module = importlib.import_module(f"row{number}")
        results[name] = float(jax.jit(module.f)(np.ones(1, np.float32))[0])
        getattr(module, "undo", int)()
    print(json.dumps(results))
"""


def run_with(box, k, runner=RUNNER, **variables):
    for number, source in enumerate(ROWS.values()):
        for mark, text in ("$K", k), ("$H", f"helper{number}"), ("$M", f"row{number}"), ("$D", "data"):
            source = source.replace(mark, str(text))
        module, _, helper = source.partition("\n---\n")
        padding = "# A comment.\n\n" * int(variables["PYTHONHASHSEED"])
        box.write(f"row{number}.py", f"{padding}import jax, jax.numpy as jnp, numpy as np\n{module}\n")
        box.write(f"helper{number}.py", helper)
        if k == 3:
            box.write(f"helper{number}_only_3.py", "")
    box.write("rows.json", json.dumps(list(ROWS)))
    box.write("data", str(k))
    box.write("r-packages/data", str(k)), box.write("sized/file", "k" * k)
    (box.home / "link").unlink(missing_ok=True), (box.home / "link").symlink_to(str(k))
    for name in [f"several/{i}" for i in range(k)] + ["only_3"] * (k == 3):
        box.write(name, "")
    variables |= {"GAIN": str(k)} | ({"ONLY_3": ""} if k == 3 else {})
    return json.loads(box.script(runner).run(k, **variables).stdout)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("ways"))
    cold = run_with(box, 2, PYTHONHASHSEED="1")
    box.home = shutil.move(box.home, box.home.with_name("another home"))
    box.cache = shutil.move(box.cache, box.cache.with_name("another cache"))
    warm = run_with(box, 2, PYTHONHASHSEED="2", HOME=str(box.home))
    return cold, warm, run_with(box, 3, PYTHONHASHSEED="2", HOME=str(box.home))


pytestmark = pytest.mark.xdist_group("ways")


@pytest.mark.parametrize("name", ROWS)
def test_the_answer_follows_the_value(runs, name):
    assert [run[name][0] for run in runs] == [2, 2, 3], [run[name] for run in runs]


def test_the_answers_follow_the_values_under_auto(box):
    for k, seed in (2, "1"), (2, "2"), (3, "2"):
        answers = run_with(box, k, PLAIN_RUNNER, PYTHONHASHSEED=seed)
        assert {name: answer for name, answer in answers.items() if answer != k} == {}


@pytest.mark.parametrize("name", FAST)
def test_it_is_built_in_a_worker_and_then_cached(runs, name):
    cold, warm, _ = (run[name] for run in runs)
    assert cold[2] == "it has not been built before"
    assert warm[1] == "cached", warm


@pytest.mark.parametrize("name", SLOW)
def test_a_slower_route_says_why(runs, name):
    for _, route, reason in (run[name] for run in runs):
        assert route != "cached"
        assert SLOW[name][1] in reason
