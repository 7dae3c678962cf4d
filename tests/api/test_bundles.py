import concurrent.futures
import dataclasses
import json
import os
import zipfile

import jax
import jax.numpy as jnp
import pytest
from checks import x
from hypothesis import given, settings
from hypothesis import strategies as st
from sandbox import FOUR_CPUS

import compilefarm as cf
from compilefarm import _unmocked

KINDS = """
    import dataclasses, enum, typing, jax
    class Mode(enum.Enum):
        FAST = 1
    class Pair(typing.NamedTuple):
        left: jax.Array
        right: typing.Any
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Tagged:
        value: jax.Array
        tag: str = dataclasses.field(metadata={"static": True})
"""
CALLS = """
    from kinds import *
    devices = jax.devices()
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices[::-1]), "i"), jax.P("i"))
    explicit = jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P("i"))
    calls = {
        "trees": [cf.Spec(Pair(x, {"k": 2.0}), Mode.FAST, scale=Tagged(x[:n], "t")) for n in (1, 3)],
        "ünïcode / keys": [cf.Spec(jax.random.key(0), 3)],
        "placed": [cf.Spec(jax.device_put(np.ones(4, "f"), place)) for place in (devices[2], rows, explicit)],
        "pinned": [cf.Spec(np.ones(4, "f"))],
    }
    def results(functions):
        return [functions[name](*call.args, **call.kwargs) for name in calls for call in calls[name]]
    def summary(functions):
        leaves, tree = jax.tree.flatten(results(functions))
        return repr([tree, *((jax.typeof(v), jax.typeof(v).weak_type, v.committed, str(v.sharding.devices_indices_map(v.shape)), str(v)) for v in leaves)])
"""
SAVE = """
    weights = np.arange(3000.0)
    plain = {
        "trees": jax.jit(lambda pair, mode, scale: Pair(Tagged(pair.left * scale.value * mode.value, "out"), pair.right), static_argnums=1),
        "ünïcode / keys": jax.jit(lambda key, n: (jax.random.split(key), (n * weights).sum(), jnp.linalg.inv(n * jnp.eye(2)))),
        "placed": jax.jit(lambda a: a * 2),
        "pinned": jax.jit(lambda a: a + 1, out_shardings=rows),
    }
    cf.save(cf.compile_all(plain, calls, cache=False), "all.bundle")
    open("expected", "w").write(summary(plain))
"""
LOAD = """
    with no_jax_compiles():
        functions = cf.load("all.bundle")
        results(functions)
    assert summary(functions) == open("expected").read(), summary(functions)
    for name, function in functions.items():
        assert len(function.reports) == len(calls[name])
        went(function, *sys.argv[1:])
"""


def test_a_bundle_runs_without_source_here_and_on_another_target(box):
    box.write("kinds.py", KINDS)
    box.script(CALLS, SAVE).run(**FOUR_CPUS)
    box.script(CALLS, LOAD).run("cached", **FOUR_CPUS)
    assert not box.cache.exists()
    elsewhere = {"XLA_FLAGS": FOUR_CPUS["XLA_FLAGS"] + " --xla_cpu_prefer_vector_width=128"}
    box.run("worker", "retraced", **elsewhere)
    box.run("cached", **elsewhere)
    box.script("""
        with raises(ValueError, match="all.bundle: placed .* no device cpu:2"):
            cf.load("all.bundle")
        del sys.modules["kinds"].Tagged
        with raises(ValueError, match="all.bundle: trees .*Tagged"):
            cf.load("all.bundle")
    """).run()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "small.bundle"
    function = cf.compile_all(jax.jit(lambda batch: batch * 2, donate_argnums=0), (x,), workers=0, cache=False)
    cf.save({"double": function}, path)
    return path


def test_the_manifest_is_readable(bundle):
    with zipfile.ZipFile(bundle) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        assert sorted(manifest["sha256"]) == sorted(set(archive.namelist()) - {"manifest.json"})
    assert manifest["target"]["jax"] == jax.__version__
    assert manifest["functions"]["double"]["jobs"][0]["arguments"] == {"batch": "float32[3]"}


def test_a_loaded_function_donates_nests_saves_again_and_refuses_other_signatures(bundle, tmp_path):
    double, given = cf.load(bundle)["double"], jnp.array(x)
    assert (double(given).tolist(), given.is_deleted(), double.__name__) == ([2, 4, 6], True, "double")
    assert jax.jit(lambda a: double(a) + 1)(x).tolist() == [3, 5, 7]
    with pytest.raises(TypeError, match=r"`batch` is float32\[2\], and was float32\[3\]"):
        double(x[:2])
    cf.save({"again": double}, tmp_path / "again.bundle")
    assert cf.load(tmp_path / "again.bundle")["again"](x).tolist() == [2, 4, 6]


@settings(max_examples=40)
@given(data=st.data())
def test_damage_is_refused_by_name_or_does_no_harm(bundle, data):
    whole, damaged = bundle.read_bytes(), bundle.with_name("damaged.bundle")
    at = data.draw(st.integers(0, len(whole) - 1))
    damaged.write_bytes(data.draw(st.sampled_from([whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]])))
    try:
        assert cf.load(damaged)["double"](x).tolist() == [2, 4, 6]
    except ValueError as error:
        assert "damaged.bundle is damaged" in str(error)


class Unequal:
    pass


def test_what_cannot_be_bundled_is_named_and_the_old_file_stays(farm, tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Local:
        value: jax.Array

    settings = {"k": 1}
    cases = {
        "host callback": (lambda a: jax.debug.print("{}", a), (x,)),
        "Local": (Local, (x,)),
        "Unequal": (jax.jit(lambda a, s: a, static_argnums=1), (x, Unequal())),
        "no signature": (abs, []),
        "another program": (lambda a: a * settings["k"], (x,)),
    }
    functions, path = farm.compile_all(cases), tmp_path / "out" / "old.bundle"
    settings["k"] = 2
    path.parent.mkdir(), path.write_text("old")
    for words, function in functions.items():
        with pytest.raises(cf.CompileError, match=f"culprit: .*{words}"):
            cf.save({"culprit": function}, path)
    with pytest.raises(TypeError, match="'plain' is a PjitFunction"):
        cf.save({"plain": jax.jit(abs)}, path)
    assert (os.listdir(path.parent), path.read_text()) == (["old.bundle"], "old")


def test_a_save_that_fails_midway_leaves_the_old_file(bundle, monkeypatch):
    functions, before = cf.load(bundle), bundle.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_unmocked.os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*small\.bundle"):
        cf.save(functions, bundle)
    assert bundle.read_bytes() == before and not list(bundle.parent.glob("*.tmp"))


def test_arguments_go_by_keyword_or_position_and_defaults_are_filled_in(farm):
    def predict(batch, gain=2.0, *, mode="sum"):
        return getattr(batch * gain, mode)()

    specs = [cf.Spec(x), cf.Spec(x[:2], gain=3.0, mode="sum")]
    cf.save({"p": farm.compile_all(jax.jit(predict, static_argnames="mode"), specs)}, b"p.bundle")
    loaded = cf.load(b"p.bundle")["p"]
    with cf.no_compile():
        calls = [loaded(batch=x), loaded(x, 2.0, mode="sum"), loaded(x[:2], 5.0), loaded(x[:2]), loaded(x[:2], 5.0)]
    assert calls == [12, 12, 15, 6, 15] and jax.jit(lambda a: loaded(gain=4.0, batch=a))(x[:2]) == 12
    for args, kwargs in ((x, 3.0), {}), ((x,), {"mode": "max"}), ((x,), {"batch": x}), ((), {}):
        with pytest.raises(TypeError, match=r"(?s)saved for:.*float32\[3\].*float32\[2\]"):
            loaded(*args, **kwargs)


def test_a_function_among_static_data_must_be_alike(farm):
    def scaler(gain):
        return lambda a: a * gain

    apply = jax.jit(lambda a, how: how(a), static_argnums=1)
    cf.save({"apply": farm.compile_all(apply, (x, scaler(2)))}, "apply.bundle")
    loaded = cf.load("apply.bundle")["apply"]
    assert loaded(x, scaler(2))[0] == 2
    for other in scaler(3), lambda a: a + 2:
        with pytest.raises(TypeError, match="no source for this call"):
            loaded(x, other)


def test_saving_respects_the_file_that_is_there(farm, tmp_path):
    functions, long = farm.compile_all({"f": lambda a: a + 1}, (x,)), tmp_path / ("n" * 255)
    long.touch(0o640)
    cf.save(functions, long)
    assert long.stat().st_mode & 0o777 == 0o640
    os.mkfifo("pipe")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        loading = threads.submit(cf.load, "pipe")
        cf.save(functions, "pipe")
        assert loading.result()["f"](x)[0] == 2 and (tmp_path / "pipe").is_fifo()


def test_every_missing_field_is_named(farm):
    cf.save(farm.compile_all({"f": lambda a: a + 1}, (x,)), "whole.bundle")
    with zipfile.ZipFile("whole.bundle") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    function = manifest["functions"]["f"]
    for holder in manifest, function, function["options"], function["jobs"][0], function["jobs"][0]["inputs"][0]:
        for field in list(holder):
            value = holder.pop(field)
            with zipfile.ZipFile("cut.bundle", "w") as archive:
                for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
                    archive.writestr(name, data)
            holder[field] = value
            with pytest.raises(ValueError, match=f"cut.bundle is damaged.*lacks `.*{field}`"):
                cf.load("cut.bundle")


def test_inspect_lists_a_bundle_without_jax_or_unpickling(bundle, box):
    box.write(
        "main.py",
        """
        import pickle, sys
        from compilefarm._cli import main
        pickle.loads = pickle.Unpickler = sys.modules["jax"] = None
        sys.exit(main(sys.argv[1:]))
    """,
    )
    found = json.loads(box.run("inspect", str(bundle), "--json").stdout)
    assert found["target"]["jax"] == jax.__version__
    text = box.run("inspect", str(bundle)).stdout
    assert all(f"{name}(" in text for name in found["functions"]) and "float32[3]" in text
    box.write("notes.txt", "no bundle")
    for name in "notes.txt", "missing":
        assert name in box.run("inspect", name, status=2).stderr
