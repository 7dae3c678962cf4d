"""A bundle's file: a zip with a JSON manifest that lists a checksum for every other member. See docs/formats.md."""

import contextlib
import hashlib
import json
import os
import zipfile
from typing import Any

from .._format import BUNDLE_VERSION

_MANIFEST = "manifest.json"


def write(path: str, manifest: dict[str, Any], members: dict[str, bytes]) -> None:
    """A reader sees the old file or the whole new one."""
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    text = json.dumps({"compilefarm bundle": BUNDLE_VERSION, **manifest, "sha256": checksums}, indent=1)
    target = os.path.realpath(path)
    unfinished = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(unfinished, "xb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_MANIFEST, text)
                for name, data in members.items():
                    archive.writestr(name, data, zipfile.ZIP_STORED if name.endswith(".executable") else None)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, target)
    except OSError as error:
        raise OSError(error.errno, f"cannot save the bundle ({error.strerror})", path) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)


def read(path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                is_later = manifest["compilefarm bundle"] > BUNDLE_VERSION
                members = {} if is_later else {name: archive.read(name) for name in manifest["sha256"]}
            for name, data in members.items():
                if hashlib.sha256(data).hexdigest() != manifest["sha256"][name]:
                    raise ValueError(f"the checksum of {name} does not match")
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a bundle ({error}). Copy it or save it again.") from error
    if is_later:
        raise ValueError(f"{path} was saved by a later compilefarm. Upgrade it to load this.")
    return manifest, members
