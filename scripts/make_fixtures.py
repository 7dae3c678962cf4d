"""Writes what the installed compilefarm stores, for tests/fixtures. Add files for a new format; never replace old ones.

Usage: make_fixtures.py FOLDER
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import compilefarm as cf

SOURCE = """
import dataclasses, functools, jax, jax.numpy as jnp
@dataclasses.dataclass(frozen=True, repr=False)
class Settings:
    gain: float
SETTINGS, OFFSET = Settings(2.0), jnp.arange(3.0)
@functools.cache
def weights():
    return jnp.eye(3).shape[0]
@functools.partial(jax.jit, static_argnames="power")
def step(batch, rate, power):
    solved = jnp.linalg.solve(jnp.diag(batch["x"]), batch["x"] ** power)
    return {"y": solved * SETTINGS.gain + OFFSET, "rate": rate * weights()}
"""
# It reaches an object of every kind that has a maker of its own, so that its pickle holds all the frozen names.
EVERYTHING = """
import contextvars, flax.ids, logging, os, sys, threading, typing, numpy as np
@functools.singledispatch
def double(value):
    return 2 * value
def make(gain):
    return lambda: gain
step.note, GAIN, TABLE = "an attribute", make(1), np.zeros(1 << 17, np.uint8)[::2]
OTHERS = [
    contextvars.ContextVar("v"), flax.ids.uuid(), logging.getLogger("model"), open(os.devnull, "w"), sys.stderr,
    threading.Lock(), typing.TypeVar("T"), {1, 2}, jax.tree.structure([0]), jax.random.key(0),
    jax.devices()[0], jax.devices()[0].client, double, jnp, jax.config._value_holders["jax_pprint_use_color"],
]
@functools.partial(jax.jit, static_argnames="power")
def everything(batch, rate, power):
    return step(batch, rate * GAIN() * bool(OTHERS) + int(TABLE[0]), power)
"""
SPEC = cf.Spec({"x": np.array([1, 2, 4], np.float32)}, 0.5, power=2)


def model():
    space = {"__name__": "model"}
    exec(compile(SOURCE + EVERYTHING, "model.py", "exec"), space)
    return space


def main(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps this machine's paths out of the files.
    function = cf.compile_all(model()["everything"], SPEC, cache=folder / "cache")
    assert function.reports[0].route == "worker", function.reports
    bundle = folder / f"jax-{jax.__version__}.bundle"
    cf.save({"step": function}, bundle)
    functions = [cf.compile_all(model()["everything"], SPEC, cache=False), cf.load(bundle)["step"]]
    (folder / f"names-python-{sys.version_info.major}.{sys.version_info.minor}.pickle").write_bytes(
        pickle.dumps(functions)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
