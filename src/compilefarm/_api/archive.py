"""A bundle's file: a zip whose JSON manifest has a checksum for every other member. See internals/formats.md."""

import hashlib
import io
import json
import zipfile
from typing import Any

from .._files import replacing
from .._format import BUNDLE_VERSION

_MANIFEST = "manifest.json"
_LEAF = {"dtype": str, "shape": [int], "weak": bool, "sharding": dict | None}
_JOB = {"files": str, "arguments": {str: str}, "inputs": [_LEAF], "outputs": [_LEAF], "x64": bool}
_OPTIONS = dict.fromkeys(("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"), list)
_FUNCTION = {
    "parameters": [str],
    "options": _OPTIONS | {"compiler_options": dict},
    "jobs": [_JOB | {"placement": str, "program": str}],
}
_SHAPE = {"target": {str: str}, "functions": {str: _FUNCTION}, "sha256": {str: str}}
_PARTS = ("trees", "wiring", "executable", "stablehlo")


def write(path: str, manifest: dict[str, Any], members: dict[str, bytes]) -> None:
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    text = json.dumps({"compilefarm bundle": BUNDLE_VERSION, **manifest, "sha256": checksums}, indent=1)
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_MANIFEST, text)
            for name, data in members.items():
                archive.writestr(name, data, zipfile.ZIP_STORED if name.endswith(".executable") else None)
    except OSError as error:
        raise OSError(error.errno, f"cannot save the bundle ({error.strerror})", path) from error


def read(path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the other members. This runs nothing from the file."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read())) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                _check(manifest, {"compilefarm bundle": int})
                if manifest["compilefarm bundle"] <= BUNDLE_VERSION:
                    return manifest, _members(archive, manifest)
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a bundle ({error}). Copy it or save it again.") from error
    raise ValueError(f"{path} was saved by a later compilefarm. Upgrade it to load this.")


def _members(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> dict[str, bytes]:
    _check(manifest, _SHAPE)
    functions = manifest["functions"].values()
    names = [f"{job['files']}.{part}" for function in functions for job in function["jobs"] for part in _PARTS]
    if manifest["compilefarm bundle"] > 1:
        _check(manifest, {"functions": {str: {"extras": str}}})
        names += [function["extras"] for function in functions]
    members = {name: archive.read(name) for name in names}
    for name, data in members.items():
        if hashlib.sha256(data).hexdigest() != manifest["sha256"].get(name):
            raise ValueError(f"the checksum of {name} does not match")
    return members


def _check(value: Any, shape: Any, where: str = "") -> None:
    """A shape is a type, a list of one shape, or a dict of shapes in which `str` stands for every key."""
    if not isinstance(value, type(shape) if isinstance(shape, list | dict) else shape):
        raise ValueError(f"`{where[1:] or _MANIFEST}` is {json.dumps(value)[:40]}")
    if isinstance(shape, list):
        value, shape = dict(enumerate(value)), {str: shape[0]}
    if isinstance(shape, dict):
        for key, inner in (dict.fromkeys(value, shape[str]) if str in shape else shape).items():
            if key not in value:
                raise ValueError(f"its manifest lacks `{f'{where}.{key}'[1:]}`")
            _check(value[key], inner, f"{where}.{key}")
