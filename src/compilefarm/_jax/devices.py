"""Devices by address, so that they can be named in another process."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from .._reasons import Code, Fallback

Address = tuple[str, int]

_LISTINGS = ("devices", "local_devices", "device_count", "local_device_count", "make_mesh")

# A worker may have only some of the parent's devices, or CPUs in their place.
# This is each one's address in the parent.
_aliases: dict[Any, Address] = {}


def address(device: Any) -> Address:
    return _aliases.get(device) or (device.platform, device.id)


def at(platform: str, number: int) -> Any:
    for device in _aliases if (platform, number) in _aliases.values() else jax.devices(platform):
        if address(device) == (platform, number):
            return device
    raise Fallback(Code.MISSING_DEVICE, f"{platform}:{number}")


def client(platform: str) -> Any:
    return at(platform, 0).client if (platform, 0) in _aliases.values() else jax.devices(platform)[0].client


def abstract_device(device: Any) -> Any:
    return jax.sharding.Mesh(np.array([device]), "axis").abstract_mesh.abstract_device


def stand_in_for(addresses: Sequence[Address], abstract: Any) -> None:
    """Let this worker's devices stand for those of the parent. `abstract` describes those, if they are no CPUs."""
    _aliases.update(zip(jax.devices(), addresses, strict=True))
    if abstract is None:
        return
    stock = vars(jax.sharding.Mesh)["abstract_mesh"]

    def abstract_mesh(mesh: Any) -> Any:
        found = stock.__get__(mesh, type(mesh))
        if mesh.empty or address(mesh.devices.flat[0])[0] == "cpu":
            return found
        return jax.sharding.AbstractMesh(found.axis_sizes, found.axis_names, found.axis_types, abstract_device=abstract)

    type.__setattr__(jax.sharding.Mesh, "abstract_mesh", property(abstract_mesh))
    # Lowering a callback asks for the backend, to keep the function with, and JAX refuses one of another platform.
    backend = next(iter(_aliases)).client
    type.__setattr__(mlir.ModuleContext, "get_backend", lambda _, optional=False: None if optional else backend)


def listings() -> list[Any]:
    """The functions whose answer depends on how many devices a process sees."""
    return [getattr(jax, name) for name in _LISTINGS]


@contextlib.contextmanager
def posing() -> Iterator[None]:
    """In a worker whose devices stand in, answer as the caller would. A trace that sees through it is not certified."""
    default, make_mesh = address(next(iter(_aliases)))[0], jax.make_mesh

    def listed(backend: str | None = None) -> list[Any]:
        wanted = "gpu" if backend in ("cuda", "rocm") else backend or default
        return [device for device in _aliases if address(device)[0] == wanted] or originals["devices"](backend)

    answers: dict[str, Any] = {"default_backend": lambda: default}
    if default != "cpu":
        answers |= {"devices": listed, "local_devices": lambda process_index=None, backend=None: listed(backend)}
        answers |= dict.fromkeys(["device_count", "local_device_count"], lambda backend=None: len(listed(backend)))
        answers["make_mesh"] = lambda *args, devices=None, **more: make_mesh(*args, devices=devices or listed(), **more)
    originals = {name: getattr(jax, name) for name in answers}
    vars(jax).update(answers)
    try:
        yield
    finally:
        vars(jax).update(originals)


@contextlib.contextmanager
def watching_listings(notice: Callable[[], None]) -> Iterator[None]:
    """In a worker that sees only some of the parent's devices, report code that asks for all of them."""
    originals = dict(zip(_LISTINGS, listings(), strict=True)) if _aliases else {}

    def watched(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        notice()
        return original(*args, **kwargs)

    vars(jax).update({name: functools.partial(watched, original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(jax).update(originals)
