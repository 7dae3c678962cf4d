"""The one hash behind keys and checksums. It guards against accidents; the cache's trust rule handles malice."""

from collections.abc import Mapping

import xxhash

Hasher = xxhash.xxh3_128


def digest(data: bytes | memoryview | str) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def digest_parts(parts: Mapping[str, str]) -> str:
    return digest("\0".join([*parts, *parts.values()]))
