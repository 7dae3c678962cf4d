"""The target with the builds behind it, and the program key."""

import functools
import sys
from typing import Any

import jax

from .._digest import digest, digest_parts
from .._format import PROGRAM_KEY_VERSION
from .._jax import target as jax_target
from .._reasons import Fallback
from .._unmocked import os
from . import packages


def builds() -> dict[str, str]:
    """The versions of Python and JAX. Two builds of jaxlib or of a device plugin may share a version number."""
    try:
        found = [packages.identity(top) for top in ("jax", *_plugins()) if packages.is_installed(top)]
    except Fallback:  # Part of JAX is an editable install, so nothing built now can be vouched for later.
        found = [os.urandom(16).hex()]
    return jax_target.versions() | {"the build of JAX or its plugins": digest(" ".join(found))}


@functools.cache
def _target(backend: Any) -> dict[str, str]:
    return jax_target.target() | builds()


def _plugins() -> list[str]:
    tops = {name for name in sys.modules.copy() if "." not in name}
    return sorted(top for top in tops if top.startswith(("jax_plugins", "jax_cuda", "jax_rocm", "libtpu")))


def target() -> dict[str, str]:
    return _target(jax.local_devices()[0].client)


@functools.cache
def _earlier_target(backend: Any) -> dict[str, str] | None:
    found = jax_target.first_releases()
    return found and found | builds()


def earlier_target() -> dict[str, str] | None:
    return _earlier_target(jax.local_devices()[0].client)


def is_ours(stored: Any) -> bool:
    return bool(stored and (stored == target() or stored == earlier_target()))


def program_key(parts: dict[str, str], for_target: dict[str, str] | None = None) -> str:
    return digest_parts(parts | (for_target or target()) | {"version": PROGRAM_KEY_VERSION})
