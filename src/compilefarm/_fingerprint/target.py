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
def _earlier_targets(backend: Any) -> list[dict[str, str]]:
    return [found | builds() | {"Python": found["Python"]} for found in jax_target.earlier_targets()]


def _all_targets() -> list[dict[str, str]]:
    return [target(), *_earlier_targets(jax.local_devices()[0].client)]


def is_ours(stored: Any) -> bool:
    return stored in _all_targets()


def program_keys(parts: dict[str, str]) -> list[str]:
    """The present one, and then those that the releases would have stored the program under."""
    present, *earlier = _all_targets()
    targets = present | host_of(parts), *earlier
    return [digest_parts(parts | each | {"version": PROGRAM_KEY_VERSION}) for each in targets]


def host_of(parts: dict[str, str]) -> dict[str, str]:
    """A GPU's target leaves the CPU out, so in such a process a program for the CPU has to name it."""
    return jax_target.host() if parts["devices"].startswith("cpu") and "the CPU" not in target() else {}
