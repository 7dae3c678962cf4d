"""Jobs that between them use a GPU's native libraries and its kinds of placement."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

matrix = (np.eye(64) + np.sin(np.arange(64 * 64)).reshape(64, 64) / 200).astype(np.float32)
large, heard = np.arange(1 << 17, dtype=np.float32), []


def sparse(a):
    from jax.experimental import sparse

    return sparse.csr_matvec(sparse.CSR.fromdense(a, nse=a.size), a[0])


def callbacks(a):
    jax.debug.callback(heard.append, a[0, 0])
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(a.shape, a.dtype), a)


def doubled(a):
    return 2 * a


def jobs():
    gpus = jax.devices()
    functions = {
        "product": lambda a: a @ a,
        "convolution": lambda a: lax.conv(a[None, None], a[None, None, :3, :3], (1, 1), "SAME"),
        "inverse": lambda a: jnp.linalg.inv(a),
        "cholesky": lambda a: jnp.linalg.cholesky(a),
        "qr": lambda a: jnp.linalg.qr(a),
        "svd": lambda a: jnp.linalg.svd(a),
        "eigh": lambda a: jnp.linalg.eigh(a),
        "eig": lambda a: jnp.linalg.eigvals(a),
        "tridiagonal": lambda a: lax.linalg.tridiagonal_solve(a[0].at[0].set(0), a[1] + 3, a[2].at[-1].set(0), a),
        "fft": lambda a: jnp.fft.rfft2(a),
        "sort": lambda a: (jnp.sort(large * a[0, 1]), lax.top_k(a, 3)),
        "random": lambda a: a + jax.random.normal(jax.random.key(0), a.shape),
        "loop": lambda a: lax.while_loop(lambda b: b[0, 0] < 100, doubled, a),
        "by platform": lambda a: lax.platform_dependent(a, cuda=doubled, default=jnp.negative),
        "by backend": lambda a: a * (2 if jax.default_backend() == "gpu" else 3),
        "donation": jax.jit(doubled, donate_argnums=0),
        **{function.__name__: function for function in (sparse, callbacks)},
    }
    placements = {
        **{str(gpu): gpu for gpu in gpus},
        "mesh": jax.NamedSharding(jax.sharding.Mesh(np.array(gpus[::-1]), "i"), jax.P()),
        "pinned": jax.sharding.make_single_device_sharding(gpus[0], memory_kind="pinned_host"),
    }
    placed = {name: (lambda a: a + 1, (jax.device_put(matrix, place),)) for name, place in placements.items()}
    return {name: (function, (matrix,)) for name, function in functions.items()} | placed
