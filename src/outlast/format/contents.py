"""How every piece's content starts: the length of a JSON index, then the index."""

import json
from typing import Any

from outlast.errors import DamagedError
from outlast.format.sealed import ContentReader


def encode_index(index: object) -> bytes:
    # The standard library's JSON, because it keeps big integers, and file names that are not UTF-8.
    encoded = json.dumps(index, separators=(",", ":"), allow_nan=False).encode()
    return len(encoded).to_bytes(8, "little") + encoded


def read_index(reader: ContentReader) -> Any:
    encoded = reader.read(int.from_bytes(reader.read(8), "little"))
    try:
        return json.loads(encoded)
    except (ValueError, RecursionError):
        raise DamagedError("a piece is damaged: its index is not JSON") from None
