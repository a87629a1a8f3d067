"""From the user's state to an index and a list of buffers. Nothing is pickled, and nothing is copied yet.

In the index, None, booleans, integers, finite floats and strings stand for themselves. All else is a list
that starts with a tag; docs/format.md has the table.
"""

import math
import re
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.client import frameworks, generators
from outlast.cores import in_shares
from outlast.errors import CheckpointError

ALIGNMENT = 64
MAX_DEPTH = 100
_SHARE = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Encoder:
    def __init__(self, *, replicated: bool = False) -> None:
        self.replicated, self.size = replicated, 0
        self.immutables: list[object] = []
        """Arrays that cannot have changed unless they were replaced."""
        self._buffers: list[tuple[int, int, Callable[[memoryview], object]]] = []
        self._offsets: dict[Hashable, int] = {}
        self._objects: dict[int, tuple[object, Any]] = {}
        self._frameworks = frameworks.in_use()
        self._in_key = False

    def encode(self, value: Any, path: str = "state", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{path[:200]} is nested more than {MAX_DEPTH} deep, or contains itself")
        kind, depth = type(value), depth + 1
        if value is None or kind is bool:
            return value
        if kind is str:
            # JSON would join two surrogates into one character.
            return ["text", value.encode(errors="surrogatepass").hex()] if _SURROGATE.search(value) else value
        if kind is int:
            return value if value.bit_length() <= 1024 else ["int", hex(value)]
        if kind is float:
            return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]
        if kind is complex:
            return ["complex", struct.pack(">dd", value.real, value.imag).hex()]
        if kind is bytes and self._in_key:
            return ["hex", value.hex()]
        if kind in (bytes, bytearray):
            return [kind.__name__, self.store_array(np.frombuffer(value, np.uint8)), len(value)]
        if kind in (np.ndarray, np.memmap, np.recarray) or isinstance(value, np.generic):
            return self._array(value, path)
        if is_stateful(value):
            if id(value) not in self._objects:
                self._objects[id(value)] = value, self.encode(value.state_dict(), f"{path}.state_dict()", depth)
            return ["object", self._objects[id(value)][1]]
        for framework in self._frameworks:
            if node := framework.encode(self, value, path, depth):
                return node
        if tag := generators.tag_of(value):
            return [tag, self.encode(generators.state_of(value), path, depth)]
        return self._container(value, path, depth)

    def store(self, size: int, fill: Callable[[memoryview], object], identity: Hashable = None) -> int:
        """The offset of a buffer that `fill` will write. Buffers of one identity are stored once."""
        if identity is None or identity not in self._offsets:
            self._offsets[identity] = aligned(self.size)
            self._buffers.append((aligned(self.size), size, fill))
            self.size = aligned(self.size) + size
        return self._offsets[identity]

    def store_array(self, array: NDArray[Any]) -> int:
        identity = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        return self.store(array.nbytes, partial(copy_array, array), identity)

    def copy_into(self, target: memoryview) -> None:
        """The one copy. Padding is zeroed, so that equal states give equal bytes in a reused slot."""
        end = 0
        for offset, size, fill in self._buffers:
            target[end:offset], end = bytes(offset - end), offset + size
            if size:
                fill(target[offset:end])

    def _container(self, value: Any, path: str, depth: int) -> list[Any]:
        if isinstance(value, Mapping):
            tag = "counter" if isinstance(value, Counter) else "ordered" if isinstance(value, OrderedDict) else "dict"
            pairs = [[self._key(k, path, depth), self.encode(v, f"{path}[{k!r}]", depth)] for k, v in value.items()]
            # PyTorch keeps each module's version here, and loading depends on it.
            metadata = getattr(value, "_metadata", None) if tag == "ordered" else None
            return [tag, pairs] if metadata is None else [tag, pairs, self.encode(metadata, path, depth)]
        for container in (list, tuple, set, frozenset, deque):
            if isinstance(value, container):
                items = [self.encode(item, f"{path}[{at}]", depth) for at, item in enumerate(value)]
                if hasattr(value, "_fields"):
                    return ["named", items, list(value._fields)]
                return [container.__name__, items, *([value.maxlen] if isinstance(value, deque) else [])]
        raise CheckpointError(
            f"cannot save {path}, a {type(value).__module__}.{type(value).__qualname__}. Use arrays, plain values, "
            "dicts, lists and tuples, or give it state_dict() and load_state_dict()."
        )

    def _array(self, value: Any, path: str) -> list[Any]:
        array = np.asarray(value)
        if array.dtype.hasobject or array.dtype.kind == "T":
            raise CheckpointError(f"cannot save {path}: dtype {array.dtype} holds pointers. Use a list instead.")
        if array.dtype.type.__module__ == "ml_dtypes":
            description: Any = ["ml_dtype", array.dtype.name, array.itemsize]
        elif np.lib.format.descr_to_dtype(described := np.lib.format.dtype_to_descr(array.dtype)) == array.dtype:
            description = self.encode(described)
        else:
            raise CheckpointError(f"cannot save {path}: dtype {array.dtype} has no portable description")
        if isinstance(value, np.generic):
            return ["scalar", array.tobytes().hex(), description, []]
        return ["array", self.store_array(array), description, list(array.shape)]

    def _key(self, key: Any, path: str, depth: int) -> Any:
        """Keys stand whole in the index."""
        self._in_key = True
        encoded = self.encode(key, f"a key of {path}", depth)
        self._in_key = False
        return encoded


def copy_array(array: NDArray[Any], target: memoryview) -> None:
    copy_memory(np.ndarray(array.shape, array.dtype, target), array)


def copy_memory(target: NDArray[Any], source: NDArray[Any]) -> None:
    """The job waits for this, so a large one is spread over its cores."""
    if source.nbytes < 2 * _SHARE or not (source.flags.c_contiguous and target.flags.c_contiguous):
        np.copyto(target, source, casting="no")
        return
    flat_target, flat_source = (np.asarray(each).reshape(-1).view(np.uint8) for each in (target, source))
    in_shares(lambda start, stop: np.copyto(flat_target[start:stop], flat_source[start:stop]), source.nbytes, _SHARE)
