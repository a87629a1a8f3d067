"""Between the back end and a host's steward, in MessagePack. Each request gets one reply, and may be repeated."""

from typing import IO, Any, Literal

import msgspec
from msgspec import Struct

Area = Literal["work", "logs", "imported"]
Stamp = tuple[int, int]
"""A file's size, and when it was written."""
Listing = dict[bytes, Stamp]
BATCH = 1 << 22


class Enter(Struct, tag=True):
    """The first request."""

    job: str
    folder: str
    node: str
    workdir: str | None
    """Where the host has it already. None for a copy."""


class Look(Struct, tag=True):
    """Answered with a Sight."""


class Sight(Struct):
    allocation: str | None
    """That the host's agent was started for, if it has one."""
    is_alive: bool
    is_frozen: bool
    address: tuple[str, int] | None
    witness: bytes
    logs: Listing


class Start(Struct, tag=True):
    allocation: str
    identity: bytes
    scratch: str | None
    on_disk: bool
    """Whether the default scratch has to outlast a reboot."""
    workdir: str
    job_directory: str
    env: dict[str, str] = {}
    shared: tuple[str, ...] = ()


class Stop(Struct, tag=True):
    discard: bool = False


class Probe(Struct, tag=True):
    """Answered with whether something listens there."""

    host: str
    port: int


class Survey(Struct, tag=True):
    """Answered with two listings: the files as they are, and as they were when they were sent."""

    area: Area
    patterns: tuple[str, ...] = ()
    names: tuple[bytes, ...] = ()


class Chunk(Struct, array_like=True):
    name: bytes
    offset: int
    data: bytes
    last: tuple[int, int] | None = None
    """With a file's last chunk: its mode and time. For a link, `data` is the target."""


class Put(Struct, tag=True):
    area: Area
    chunks: list[Chunk]


class Get(Struct, tag=True):
    """Answered with a Chunk for each span of a name, an offset and a length."""

    area: Area
    spans: list[tuple[bytes, int, int]]


Request = Enter | Look | Start | Stop | Probe | Survey | Put | Get


class Reply(Struct):
    error: str | None
    body: msgspec.Raw


def write(stream: IO[bytes], message: object) -> None:
    data = msgspec.msgpack.encode(message)
    stream.write(len(data).to_bytes(4, "little") + data)
    stream.flush()


def read(stream: IO[bytes], kind: Any) -> Any:
    header = stream.read(4)
    data = stream.read(size := int.from_bytes(header, "little"))
    if len(header) < 4 or len(data) < size:
        raise ConnectionError("the connection was closed")
    return decode(data, kind)


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ConnectionError(f"an unreadable message: {error}") from None
