"""Messages and files as one stream, which is all that a command in a pod can be sent or can send."""

import os
import secrets
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from outlast.backends.ssh import files
from outlast.backends.ssh.messages import Chunk, Listing

_HEADER = 4


def put(stream: BinaryIO, message: object) -> None:
    body = msgspec.msgpack.encode(message)
    stream.write(len(body).to_bytes(_HEADER) + body)


def take(stream: BinaryIO, kind: Any) -> Any:
    header = stream.read(_HEADER)
    body = stream.read(size := int.from_bytes(header))
    if len(header) < _HEADER or len(body) < size:
        raise ConnectionError("the connection broke in the middle of a message")
    return msgspec.msgpack.decode(body, type=kind)


def take_whole(pending: bytearray, kind: Any) -> list[Any]:
    """Those that have arrived. The start of the next one stays."""
    found = []
    while len(pending) >= (end := _HEADER + int.from_bytes(pending[:_HEADER])):
        found.append(msgspec.msgpack.decode(bytes(pending[_HEADER:end]), type=kind))
        del pending[:end]
    return found


def put_files(stream: BinaryIO, root: Path, listing: Listing) -> None:
    for batch in files.batches((name, 0, size) for name, (size, _) in listing.items()):
        for span in batch:
            put(stream, files.read(root, *span))
    put(stream, None)


def take_files(stream: BinaryIO, root: Path, unwanted: Container[bytes] = ()) -> None:
    writer = secrets.token_hex(4)
    while chunk := take(stream, Chunk | None):
        if chunk.name not in unwanted:
            files.write(root, chunk, writer)


def digests(root: Path, names: Iterable[bytes]) -> dict[bytes, str]:
    import hashlib

    def digest(path: Path) -> str:
        if not path.is_file():
            return os.fsdecode(path.readlink())
        with path.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}-{path.stat().st_mode:o}"

    return {name: digest(files.within(root, name)) for name in names}
