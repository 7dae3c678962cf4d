"""Signed objects, and the Ed25519 keys that sign them. See internals/formats.md."""

import base64
import re
import struct
from collections.abc import Iterable

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from .._unmocked import open, os
from .entry import Damaged, Entry

_MAGIC = b"CFSIG1\n"
_ENVELOPE, _LENGTH = struct.Struct("<7s32s64s"), struct.Struct("<Q")
_PUBLIC, _SECRET = "compilefarm-public-", "compilefarm-secret-"

Secret = Ed25519PrivateKey


def _spell(prefix: str, raw: bytes) -> str:
    return prefix + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _read(prefix: str, text: str) -> bytes | None:
    found = re.fullmatch(prefix + r"([\w-]{43})", text, re.ASCII)
    raw = found and base64.urlsafe_b64decode(found[1] + "=")
    return raw if raw and _spell(prefix, raw) == text else None


def public_name(secret: Secret) -> str:
    return _spell(_PUBLIC, secret.public_key().public_bytes_raw())


def generate(path: str) -> str:
    """Write a new secret key, and return its public one. An existing file is never replaced."""
    secret = Secret.generate()
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(_spell(_SECRET, secret.private_bytes_raw()), file=file)
    return public_name(secret)


def read_secret(path: str) -> Secret:
    if os.path.basename(path).startswith(_SECRET):
        raise ValueError("COMPILEFARM_SIGNING_KEY holds a key. Put that in a file, and give the file's path")
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            raw = _read(_SECRET, file.read(1024).strip())
    except OSError as error:
        raise ValueError(f"COMPILEFARM_SIGNING_KEY: {path} cannot be read ({error.strerror}). Check the path") from None
    if raw is None:
        raise ValueError(f"COMPILEFARM_SIGNING_KEY: {path} is not a secret key. `compilefarm cache keygen` makes one")
    return Secret.from_private_bytes(raw)


def read_public(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for number, name in enumerate(names, 1):
        if _read(_PUBLIC, name) is None:  # It is not quoted, since it may be a secret one.
            raise ValueError(
                f"COMPILEFARM_TRUSTED_KEYS: item {number} is not a public key. Give what `compilefarm cache keygen` "
                "printed"
            )
    return names


def seal(name: str, entries: Iterable[Entry], secret: Secret) -> bytes:
    payload = b"".join(_LENGTH.pack(len(data)) + data for data in map(Entry.encode, entries))
    signature = secret.sign(_signed_bytes(name, payload))
    return _ENVELOPE.pack(_MAGIC, secret.public_key().public_bytes_raw(), signature) + payload


def unseal(name: str, data: bytes, trusted: Iterable[str]) -> list[Entry]:
    """Raises `Damaged`. Nothing past the envelope is parsed until the signature has been checked."""
    if len(data) < _ENVELOPE.size or not data.startswith(_MAGIC):
        raise Damaged("is not signed")
    (_, signer, signature), payload = _ENVELOPE.unpack_from(data), memoryview(data)[_ENVELOPE.size :]
    if _spell(_PUBLIC, signer) not in trusted:
        raise Damaged(f"is signed by {_spell(_PUBLIC, signer)}, which is not in COMPILEFARM_TRUSTED_KEYS")
    try:
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, _signed_bytes(name, payload))
    except InvalidSignature:
        raise Damaged("does not match its signature, so it has been cut short, altered or renamed") from None
    entries = []
    while payload:
        end = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
        entries.append(Entry.decode(bytes(payload[_LENGTH.size : end])))
        payload = payload[end:]
    return entries


def _signed_bytes(name: str, payload: bytes | memoryview) -> bytes:
    return b"".join([_MAGIC, name.encode(), b"\0", payload])
