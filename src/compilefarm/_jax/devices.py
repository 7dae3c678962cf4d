"""Devices by address, so that they can be named in another process."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._errors import Detour
from . import private

Address = tuple[str, int]

# A worker that sees only some of the parent's GPUs numbers them afresh. This is each one's address in the parent.
_aliases: dict[Any, Address] = {}


def address(device: Any) -> Address:
    return _aliases.get(device) or (device.platform, device.id)


def at(platform: str, number: int) -> Any:
    for device in jax.devices(platform):
        if address(device) == (platform, number):
            return device
    raise Detour(f"this process has no device {platform}:{number}")


def client(platform: str) -> Any:
    return jax.devices(platform)[0].client


def stand_in_for(addresses: Sequence[Address], on_listing: Callable[[], None]) -> None:
    """Let this worker's devices stand for those of the parent, and report any code that asks for all of them."""
    _aliases.update(zip(jax.devices(), addresses, strict=True))
    get_backend = private.bridge.get_backend

    def watched(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name in ("devices", "device_count", "local_device_count"):
            while caller.f_back and caller.f_globals is vars(private.bridge):
                caller = caller.f_back
            if caller.f_code.co_name == "make_mesh" or not caller.f_globals.get("__name__", "").startswith(_OURS):
                on_listing()
        return get_backend(*args, **kwargs)

    private.bridge.get_backend = watched
    private.bridge.local_devices = jax.local_devices = private.bridge.local_devices.__wrapped__


_OURS = ("jax.", "compilefarm.")
