"""A folder of files as a piece's content. Nothing is ever whole in memory."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from outlast.errors import CheckpointError, DamagedError
from outlast.format.contents import ByteStream, decode_index, encode_index
from outlast.format.identity import BLOCK
from outlast.format.sealed import SealedFile


def pack(folder: Path) -> Iterator[memoryview]:
    """The content's blocks. Links are followed: what they point at may not outlive this node."""
    entries = list(_walk(folder, PurePosixPath(), set()))
    index = [{"path": str(path), "mode": stat.S_IMODE(found.st_mode)} | _of_a_file(found) for path, found in entries]
    buffer, filled = memoryview(bytearray(BLOCK)), 0
    head = memoryview(encode_index(index))
    while len(head) >= BLOCK:
        yield head[:BLOCK]
        head = head[BLOCK:]
    filled = len(head)
    buffer[:filled] = head
    for path, found in entries:
        if not stat.S_ISREG(found.st_mode):
            continue
        with (folder / path).open("rb", buffering=0) as file:
            left = found.st_size
            while left and (got := file.readinto(buffer[filled : filled + left])):
                left, filled = left - got, filled + got
                if filled == BLOCK:
                    yield buffer
                    filled = 0
            now = os.fstat(file.fileno())
        if left or (now.st_size, now.st_mtime_ns) != (found.st_size, found.st_mtime_ns):
            raise CheckpointError(f"{path} changed after it was handed over; close files before the rename")
    if filled:
        yield buffer[:filled]


def unpack(source: SealedFile, folder: Path) -> None:
    stream = ByteStream(source.blocks())
    length = b"".join(map(bytes, stream.take(8)))
    index, _ = decode_index(memoryview(b"".join([length, *map(bytes, stream.take(int.from_bytes(length, "little")))])))
    folder.mkdir(parents=True, exist_ok=True)
    for entry in index:
        target = folder / _inside(entry["path"])
        if "size" not in entry:
            target.mkdir(exist_ok=True)
            continue
        with target.open("xb") as file:
            file.writelines(stream.take(entry["size"]))
            if file.tell() != entry["size"]:
                raise DamagedError("a piece is damaged: it ends too soon")
        target.chmod(entry["mode"] & 0o777 | 0o600)
        os.utime(target, ns=(entry["mtime_ns"], entry["mtime_ns"]))


def _of_a_file(found: os.stat_result) -> dict[str, int]:
    return {"size": found.st_size, "mtime_ns": found.st_mtime_ns} if stat.S_ISREG(found.st_mode) else {}


def _walk(
    root: Path, below: PurePosixPath, above: set[tuple[int, int]]
) -> Iterator[tuple[PurePosixPath, os.stat_result]]:
    for child in sorted((root / below).iterdir()):
        path, found = below / child.name, child.stat()
        identity = (found.st_dev, found.st_ino)
        if identity in above or not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            raise CheckpointError(f"{path} cannot be saved: it is no plain file or folder, or links in a loop")
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            yield from _walk(root, path, above | {identity})


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise DamagedError(f"a piece names a file outside its folder: {name!r}")
    return path
