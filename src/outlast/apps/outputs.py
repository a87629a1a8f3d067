"""Files that grow as a simulation runs. A checkpoint records how far each had come, and a resume cuts it back."""

import os
from pathlib import Path

import xxhash
from msgspec import Struct

from outlast.apps import dcd
from outlast.errors import UsageError

_TAIL = 1 << 16


class Mark(Struct, frozen=True):
    length: int
    tail: str


def mark(path: Path) -> Mark:
    """Synced first, so that the file cannot turn out shorter than a checkpoint says."""
    try:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            length = os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        length = 0
    return Mark(length, _tail(path, length))


def is_intact(path: Path, found: Mark) -> bool:
    return _tail(path, found.length) == found.tail


def cut_back(path: Path, length: int) -> None:
    if path.is_file() and path.stat().st_size > length:
        os.truncate(path, length)
        dcd.recount(path)


def refusal(name: str) -> UsageError:
    return UsageError(
        f"{name} no longer holds what the job had written to it by the checkpoint, so it cannot be continued. "
        "Put it back, start over with --fresh, or name it in checkpoint.accept_loss to go on without that part"
    )


def set_aside(path: Path) -> None:
    """What is in the place of an output, but is not that output, may be somebody's work."""
    if path.exists():
        names = (path.with_name(f"{path.name}.set-aside-{number}") for number in range(1, 1 << 30))
        path.rename(next(name for name in names if not name.exists()))


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _tail(path: Path, length: int) -> str:
    data = b""
    if length and path.is_file():
        with path.open("rb") as file:
            start = max(dcd.COUNTS_END * dcd.is_dcd(file.read(8)), length - _TAIL)
            file.seek(start)
            data = file.read(max(0, length - start))
    return xxhash.xxh3_64_hexdigest(data)
