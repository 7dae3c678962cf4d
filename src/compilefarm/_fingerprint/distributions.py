"""What installers have left in a folder: which files belong to which distribution, and what each requires."""

import functools
import re

from .._digest import digest
from .._files import import_path
from .._reasons import Code, Fallback
from .._unmocked import open, os

_SUFFIXES = (".dist-info", ".egg-info")


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def title(info: str) -> str:
    """A distribution's name and version."""
    return os.path.splitext(os.path.basename(info))[0]


@functools.cache
def in_folder(folder: str) -> dict[str, str]:
    """The paths of the `.dist-info` and `.egg-info` in a folder, by normalised name."""
    try:
        names = sorted(name for name in os.listdir(folder or ".") if name.endswith(_SUFFIXES))
    except OSError:
        names = []
    if not folder.endswith("-packages"):  # An `.egg-info` elsewhere lies beside the source of an editable install.
        names = [name for name in names if name.endswith(".dist-info")]
    return {normalise(title(name).partition("-")[0]): os.path.join(folder, name) for name in names}


def _read(info: str, name: str) -> bytes:
    try:
        with open(os.path.join(info, name), "rb") as file:
            return file.read()
    except OSError:
        return b""


@functools.cache
def _record(info: str) -> bytes:
    return b"\n" + _read(info, "RECORD")


def has_record(info: str) -> bool:
    """Debian and conda leave it out."""
    return len(_record(info)) > 1


@functools.cache
def _top_level(info: str) -> list[str]:
    return _read(info, "top_level.txt").decode(errors="replace").split() or [normalise(title(info).partition("-")[0])]


def lists(info: str, entry: str) -> bool:
    """Whether a file or folder, given from the distribution's folder, is one of its own."""
    if not has_record(info):
        return entry.partition(os.sep)[0].partition(".")[0] in _top_level(info)
    row = b"\n" + os.fsencode(entry.replace(os.sep, "/"))
    return row + b"/" in _record(info) or row + b"," in _record(info)


@functools.cache
def _required_by(info: str) -> list[str]:
    header = (_read(info, "METADATA") or _read(info, "PKG-INFO")).partition(b"\n\n")[0].decode(errors="replace")
    lines = re.findall(r"^Requires-Dist: *([\w.-]+)(.*)", header, re.MULTILINE)
    names = [name for name, conditions in lines if "extra ==" not in conditions]
    # An egg lists what its extras require under headings. A heading that starts with a colon is only a condition.
    for section in re.split(r"(?m)^(?=\[)", _read(info, "requires.txt").decode(errors="replace")):
        names += re.findall(r"(?m)^[\w.-]+", section) if not re.match(r"\[[^:]", section) else []
    folders = [in_folder(folder) for folder in (os.path.dirname(info), *import_path())]
    found = (next((infos[name] for infos in folders if name in infos), None) for name in map(normalise, names))
    return [info for info in found if info]


def _closure(owners: tuple[str, ...]) -> set[str]:
    found, waiting = set(owners), list(owners)
    while waiting:
        new = set(_required_by(waiting.pop())) - found
        found |= new
        waiting += new
    return found


@functools.cache
def names_with_requirements(owners: tuple[str, ...]) -> frozenset[str]:
    return frozenset(normalise(title(info).partition("-")[0]) for info in _closure(owners))


@functools.cache
def digest_with_requirements(owners: tuple[str, ...]) -> str:
    return digest(" ".join(sorted(map(_digest_of_one, _closure(owners)))))


@functools.cache
def _digest_of_one(info: str) -> str:
    name = title(info)
    if b'"editable":true' in _read(info, "direct_url.json").replace(b" ", b"") and not name.startswith("compilefarm-"):
        raise Fallback(Code.EDITABLE, name)
    if not has_record(info):
        places = [os.path.join(os.path.dirname(info), top + end) for top in _top_level(info) for end in ("", ".py")]
        return digest(" ".join([name, *map(digest_of_files, filter(os.path.exists, places))]))
    # Rows for scripts, bytecode and the installer's own notes differ from one install to the next.
    rows = _record(info)[1:].splitlines()
    kept = sorted(row for row in rows if not (row.startswith(b"..") or b".pyc," in row or b".dist-info/" in row))
    return digest(b"\n".join([name.encode(), *kept]))


@functools.cache
def digest_of_files(place: str) -> str:
    """For a package that no RECORD lists."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(place) for name in names] or [place]
    stats = [(path.removeprefix(place), os.stat(path)) for path in sorted(paths) if path.endswith((".py", ".so"))]
    return digest(repr([(path, stat.st_size, stat.st_mtime) for path, stat in stats]))
