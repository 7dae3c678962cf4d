"""Sizes in bytes, as people write them."""

import re

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str, subject: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{subject}: {text[:40]!r} is not a size. Write it like 500MB or 2GiB.")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    return int(number) * unit if number.isdigit() else round(float(number) * unit)


def format_size(size: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
