"""A state on its way into a piece: its index first, then its arrays."""

from typing import Any

from outlast.client.encode import Encoder, aligned
from outlast.format.contents import encode_index


class Snapshot:
    """A state that has been walked, but not copied."""

    def __init__(self, state: Any, *, replicated: bool = False) -> None:
        self._encoder = Encoder(replicated=replicated)
        head = encode_index(self._encoder.encode(state))
        self._head = head.ljust(aligned(len(head)), b"\0")
        self.size, self.immutables = len(self._head) + self._encoder.size, self._encoder.immutables

    def copy_into(self, target: memoryview) -> None:
        target[: len(self._head)] = self._head
        self._encoder.copy_into(target[len(self._head) : self.size])
