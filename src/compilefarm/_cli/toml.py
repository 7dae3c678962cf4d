"""Reads a TOML file as people save and type it."""

import codecs
import re
import tomllib
from typing import Any

from .._errors import UsageError

LARGEST = 1 << 20
DEEPEST = 32

# Each closing quote is optional, so that an unclosed string is passed over once and not tried again at every quote.
_STRING = "|".join(
    [
        r'"""(?:[^\\"]|\\[\s\S]|"(?!""))*+(?:"{3,5})?',
        r"'''(?:[^']|'(?!''))*+(?:'{3,5})?",
        r'"(?:[^"\\\n]|\\.)*+"?',
        r"'[^'\n]*+'?",
    ]
)
_TOKEN = re.compile(rf"(?P<word>[\w\u0300-\u036f-]++)|{_STRING}|#[^\n]*+|(?P<mark>[^ \t])")


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from error
    if len(data) > LARGEST:
        raise UsageError(f"{path}: it is larger than the limit of 1 MiB. Use sweeps, several files or a Python target.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    try:
        return tomllib.loads(_tidied(text))
    except ValueError as error:
        where = re.search(r"at line (\d+)", str(error))
        shown = f", which reads {text.split(chr(10))[int(where[1]) - 1].strip()[:60]!r}" if where else ""
        remedy = " Use straight quotes." if re.search("[\u2018\u2019\u201c\u201d]", text) else ""
        raise UsageError(f"{path}: {str(error)[:200]}{shown}.{remedy}") from error


def _tidied(text: str) -> str:
    """Quote names that are not ASCII, and mend odd spaces. Refuse deep nesting first: it is slow to parse."""
    depth = dots = 0

    def tidy(token: re.Match[str]) -> str:
        nonlocal depth, dots
        if mark := token["mark"]:
            depth = max(depth + (mark in "[{") - (mark in "]}"), 0)
            dots = dots + 1 if mark == "." else dots if mark.isspace() and mark != "\n" else 0
            if max(depth, dots) > DEEPEST:
                line = text.count("\n", 0, token.start()) + 1
                raise ValueError(f"line {line} nests deeper than the limit of {DEEPEST}. Use a Python target")
            return " " if mark.isspace() and mark != "\n" else mark
        return f'"{token[0]}"' if token["word"] and not token[0].isascii() else token[0]

    return _TOKEN.sub(tidy, text)
