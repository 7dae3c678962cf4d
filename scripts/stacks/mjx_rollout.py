"""A batch of small robots, stepped by MuJoCo MJX."""

import jax
import mujoco
from mujoco import mjx

XML = """
<mujoco><option timestep="0.005"/>
<worldbody><geom type="plane" size="5 5 .1"/>
<body pos="0 0 .6"><freejoint/><geom type="capsule" size=".07 .2"/>
 <body pos="0 0 -.25"><joint name="a" axis="0 1 0" range="-60 60"/><geom type="capsule" fromto="0 0 0 .2 0 -.1" size=".04"/>
  <body pos=".2 0 -.1"><joint name="b" axis="0 1 0" range="-60 60"/><geom type="sphere" pos=".1 0 0" size=".06"/></body></body></body>
</worldbody><actuator><motor joint="a" gear="3"/><motor joint="b" gear="3"/></actuator></mujoco>"""
GAIN = 0.5
m = mujoco.MjModel.from_xml_string(XML)
mx = mjx.put_model(m)
d0 = mjx.make_data(m)


def policy(d):
    return -GAIN * d.qpos[-2:]


def step(mx, d):
    return mjx.step(mx, d.replace(ctrl=policy(d)))


def make_batch(n):
    keys = jax.random.split(jax.random.key(0), n)
    return jax.vmap(lambda k: d0.replace(qvel=0.1 * jax.random.normal(k, (m.nv,))))(keys)


jit_step = jax.jit(jax.vmap(step, in_axes=(None, 0)))
if __name__ == "__main__":
    batch = make_batch(16)
    for _ in range(100):
        batch = jit_step(mx, batch)
    print(float(batch.qpos[:, 2].mean()))
