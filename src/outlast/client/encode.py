"""From the user's state to an index and a list of buffers. Nothing is pickled, and nothing is copied yet.

In the index, None, booleans, integers, finite floats and strings stand for themselves. All else is a list
that starts with a tag; docs/format.md has the table.
"""

import math
import random
import re
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.errors import CheckpointError

ALIGNMENT = 64
MAX_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[tuple[int, NDArray[Any]]] = []
        """Each with its offset from the first."""
        self.size = 0
        self._in_key = False

    def encode(self, value: Any, path: str = "state", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{path[:200]} is nested more than {MAX_DEPTH} deep, or contains itself")
        kind = type(value)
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
            return [kind.__name__, self._store(np.frombuffer(value, np.uint8)), len(value)]
        if kind in (np.ndarray, np.memmap, np.recarray) or isinstance(value, np.generic):
            return self._array(value, path)
        if is_stateful(value):
            return ["object", self.encode(value.state_dict(), f"{path}.state_dict()", depth + 1)]
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            tag, state = _generator_state(value)
            return [tag, self.encode(state, path, depth + 1)]
        if isinstance(value, Mapping):
            tag = "counter" if isinstance(value, Counter) else "ordered" if isinstance(value, OrderedDict) else "dict"
            inner = depth + 1
            pairs = [
                [self._key(key, path, inner), self.encode(item, f"{path}[{key!r}]", inner)]
                for key, item in value.items()
            ]
            return [tag, pairs]
        for container in (list, tuple, set, frozenset, deque):
            if isinstance(value, container):
                items = [self.encode(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(value)]
                return [container.__name__, items, *([value.maxlen] if isinstance(value, deque) else [])]
        raise CheckpointError(
            f"cannot save {path}, a {kind.__module__}.{kind.__qualname__}. Use arrays, plain values, dicts, "
            "lists and tuples, or give it state_dict() and load_state_dict()."
        )

    def _array(self, value: Any, path: str) -> list[Any]:
        array = np.asarray(value)
        if array.dtype.hasobject or array.dtype.kind == "T":
            raise CheckpointError(f"cannot save {path}: dtype {array.dtype} holds pointers. Use a list instead.")
        description = np.lib.format.dtype_to_descr(array.dtype)
        if np.lib.format.descr_to_dtype(description) != array.dtype:
            raise CheckpointError(f"cannot save {path}: dtype {array.dtype} has no portable description")
        if isinstance(value, np.generic):
            return ["scalar", array.tobytes().hex(), self.encode(description), []]
        return ["array", self._store(array), self.encode(description), list(array.shape)]

    def _key(self, key: Any, path: str, depth: int) -> Any:
        """Keys stand whole in the index, so that they can be matched before any buffer is read."""
        self._in_key = True
        encoded = self.encode(key, f"a key of {path}", depth)
        self._in_key = False
        return encoded

    def _store(self, array: NDArray[Any]) -> int:
        offset = aligned(self.size)
        self.arrays.append((offset, array))
        self.size = offset + array.nbytes
        return offset

    def copy_into(self, target: memoryview) -> None:
        """The one copy. Padding is zeroed, so that equal states give equal bytes in a reused slot."""
        end = 0
        for offset, array in self.arrays:
            target[end:offset] = bytes(offset - end)
            if array.nbytes:
                np.copyto(np.ndarray(array.shape, array.dtype, target, offset), array, casting="no")
            end = offset + array.nbytes


def _generator_state(generator: np.random.Generator | np.random.RandomState | random.Random) -> tuple[str, Any]:
    if isinstance(generator, random.Random):
        return "random", generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return "random_state", generator.get_state(legacy=False)
    # What `spawn` will give next depends on the seed sequence, which the bit generator's state leaves out.
    seeds = getattr(generator.bit_generator.seed_seq, "state", None)
    return "generator", {"state": generator.bit_generator.state, "seeds": seeds}
