"""GROMACS's checkpoint files, as far as outlast needs them. All numbers are big-endian."""

import hashlib
import os
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

_FIRST, _LAST = struct.pack(">i", 171817), struct.pack(">i", 171819)
_OLDEST_FORMAT = 14
_AFTER_A_NAME = struct.Struct(">qi16I")
_SEARCHED = 1 << 26


class Output(NamedTuple):
    name: str
    length: int
    summed: int
    md5: bytes

    def is_intact(self, folder: Path) -> bool:
        """By mdrun's own test, which would otherwise end it with a message about checksums."""
        path = folder / self.name
        if not path.is_file() or path.stat().st_size < self.length:
            return False
        with path.open("rb") as file:
            file.seek(self.length - max(0, self.summed))
            return self.summed < 0 or hashlib.md5(file.read(self.summed), usedforsecurity=False).digest() == self.md5


def step_of(file: BinaryIO) -> int | None:
    """None unless the file is whole."""
    at = _place_of_part(file)
    return None if at is None else int.from_bytes(os.pread(file.fileno(), 8, at + 4))


def level_parts(paths: list[Path]) -> None:
    """mdrun wants a set to have been resumed equally often, but one that has finished is never written again."""
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("r+b")) for path in paths]
        places = [(file.fileno(), _place_of_part(file) or 0) for file in files]
        latest = max(os.pread(descriptor, 4, at) for descriptor, at in places)
        for descriptor, at in places:
            os.pwrite(descriptor, latest, at)


def _place_of_part(file: BinaryIO) -> int | None:
    """Of the count of resumes, which the step follows."""
    size = os.fstat(file.fileno()).st_size
    head = os.pread(file.fileno(), 8192, 0)
    if size < 64 or head[:4] != _FIRST or os.pread(file.fileno(), 4, size - 4) != _LAST:
        return None
    try:
        at = 4
        for _ in ("version", "build time", "user", "host", "program", "time"):
            at = _past_text(head, at)
        if struct.unpack_from(">i", head, at)[0] < _OLDEST_FORMAT:
            return None
        # The format and the precision; the host; five counts and the integrator.
        return _past_text(head, at + 8) + 24
    except struct.error:
        return None


def step_in(path: Path) -> int | None:
    with path.open("rb") as file:
        return step_of(file)


def outputs_in(path: Path) -> list[Output]:
    """The list lies between sections whose layout changes with the version, so it is found by the log's name."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCHED))
        data = file.read()
    end = len(data)
    while (end := data.rfind(b".log", 0, end)) > 0:
        for start in range(end, max(8, end - 4096), -1):
            count, length = struct.unpack_from(">2i", data, start - 8)
            if length == end + 4 - start and 0 < count < 256 and (found := _outputs(data, start - 4, count)):
                return found
    return []


def _outputs(data: bytes, at: int, count: int) -> list[Output]:
    found = []
    try:
        for _ in range(count):
            name = data[at + 4 : at + 4 + struct.unpack_from(">I", data, at)[0]]
            at = _past_text(data, at)
            length, summed, *md5 = _AFTER_A_NAME.unpack_from(data, at)
            found.append(Output(os.fsdecode(name), length, summed, bytes(md5)))
            at += _AFTER_A_NAME.size
    except (struct.error, ValueError):
        return []
    return found


def _past_text(data: bytes, at: int) -> int:
    return at + 4 + -(-int(struct.unpack_from(">I", data, at)[0]) // 4) * 4
