"""The one hash behind keys and checksums. It guards against accidents; the cache's trust rule handles malice."""

from collections.abc import Mapping

import xxhash

Hasher, digest_bytes = xxhash.xxh3_128, xxhash.xxh3_128_digest


def digest(data: bytes | memoryview | str) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def digest_parts(parts: Mapping[str, str]) -> str:
    return digest("\0".join([*parts, *parts.values()]))
