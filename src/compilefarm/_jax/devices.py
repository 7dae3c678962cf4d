"""Devices by address, so that they can be named in another process."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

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
    return jax.devices(platform)[0].client


def stand_in_for(addresses: Sequence[Address]) -> None:
    """Let this worker's devices stand for those of the parent."""
    _aliases.update(zip(jax.devices(), addresses, strict=True))


def listings() -> list[Any]:
    """The functions whose answer depends on how many devices a process sees."""
    return [getattr(jax, name) for name in _LISTINGS]


@contextlib.contextmanager
def posing() -> Iterator[None]:
    """In a worker whose devices stand in, name the caller's backend. A trace that sees through it is not certified."""
    original = jax.default_backend
    vars(jax)["default_backend"] = lambda: address(next(iter(_aliases)))[0]
    try:
        yield
    finally:
        vars(jax)["default_backend"] = original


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
