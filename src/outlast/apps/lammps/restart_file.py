"""LAMMPS's binary restart files, as far as the driver needs them."""

import os
import struct
import sys
from pathlib import Path

_MAGIC = b"LammpS RestartT\0"
_STEP, _BOUNDARY = 5, 14
_WIDTH_OF_ITEMS = {0: 1, 4: 1, 8: 4, _BOUNDARY: 4}
"""Of the header's fields that are a count and so many items. The others hold one number."""


def is_restart(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def head_of(name: Path) -> Path:
    """A name with % stands for a set of files."""
    return name.with_name(name.name.replace("%", "base"))


def is_whole(name: Path) -> bool:
    """Of a set, only the first part is looked at."""
    for path in {head_of(name), name.with_name(name.name.replace("%", "0"))}:
        if not path.is_file() or path.stat().st_size <= len(_MAGIC):
            return False
        with path.open("rb") as file:
            file.seek(-len(_MAGIC), os.SEEK_END)
            if file.read() != _MAGIC:
                return False
    return is_restart(head_of(name))


def stamp(path: Path) -> tuple[int, int]:
    """Orders files by when they were written, even within one tick of the file system's clock."""
    try:
        return path.stat().st_mtime_ns, int.from_bytes(_field(path, _STEP), sys.byteorder)
    except (OSError, struct.error):
        return 0, 0


def boundaries(path: Path) -> str:
    """A letter for each face, as in the `boundary` command."""
    return "".join("pfsm"[kind] for kind in struct.unpack("=7i", _field(path, _BOUNDARY))[1:])


def _field(path: Path, wanted: int) -> bytes:
    with path.open("rb") as file:
        head = file.read(1024)
    at = len(_MAGIC) + 8
    while True:
        tag, value = struct.unpack_from("=2i", head, at)
        end = at + 8 + (4 if tag == _STEP else max(0, value) * _WIDTH_OF_ITEMS.get(tag, 0))
        if tag == wanted:
            return head[at + 4 : end]
        at = end
