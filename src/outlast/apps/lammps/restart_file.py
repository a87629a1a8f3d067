"""LAMMPS's binary restart files, as far as the driver needs them."""

import os
import struct
from pathlib import Path

_MAGIC = b"LammpS RestartT\0"
_STEP_TAG, _TEXT_TAGS = 5, (0, 4)


def is_restart(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def is_whole(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size <= 2 * len(_MAGIC) or not is_restart(path):
        return False
    with path.open("rb") as file:
        file.seek(-len(_MAGIC), os.SEEK_END)
        return file.read() == _MAGIC


def stamp(path: Path) -> tuple[int, int]:
    """Orders files by when they were written, even within one tick of the file system's clock."""
    try:
        with path.open("rb") as file:
            head, written = file.read(1024), os.fstat(file.fileno()).st_mtime_ns
        at = len(_MAGIC) + 8
        while (field := struct.unpack_from("=2i", head, at))[0] != _STEP_TAG:
            at += 8 + (max(0, field[1]) if field[0] in _TEXT_TAGS else 0)
        return written, struct.unpack_from("=q", head, at + 4)[0]
    except (OSError, struct.error):
        return 0, 0
