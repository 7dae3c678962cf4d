"""Writes what this version stores, for tests/fixtures. Run it to add a new format; never replace an old one's files.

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


def main(folder):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps this machine's paths out of the files.
    space = {"__name__": "model"}
    exec(compile(SOURCE, "model.py", "exec"), space)
    spec = cf.Spec({"x": np.array([1, 2, 4], np.float32)}, 0.5, power=2)
    cf.compile_all(space["step"], spec, cache=folder / "cache")
    function = cf.compile_all(space["step"], spec, cache=False)
    cf.save({"step": function}, folder / f"jax-{jax.__version__}.bundle")
    (folder / f"python-{sys.version_info.major}.{sys.version_info.minor}.pickle").write_bytes(pickle.dumps(function))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
