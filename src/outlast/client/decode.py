"""From a piece back into the user's state.

The whole index is matched against the state before anything is written, so a mismatch changes nothing.
"""

import random
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.client.encode import aligned, is_stateful
from outlast.errors import CheckpointError, StateMismatchError
from outlast.format.contents import read_index
from outlast.format.sealed import ContentReader, SealedFile

Build = Callable[[], Any]
"""Gives a restored value, once every buffer has been read and checked."""

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": lambda pairs: Counter(dict(pairs))}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_GENERATORS = {"generator": np.random.Generator, "random_state": np.random.RandomState, "random": random.Random}


def restore(source: SealedFile, state: Any, *, strict: bool) -> Any:
    reader = ContentReader(source)
    index = read_index(reader)
    start = aligned(reader.position)
    # The index is acted on before its block has been checked, so a failure first rules out damage.
    try:
        decoder = _Decoder(strict)
        build = decoder.into(state, index, "state")
    except Exception:
        source.verify()
        raise
    for offset, target in sorted(decoder.reads, key=lambda read: read[0]):
        if target.nbytes:
            reader.skip_to(start + offset)
            reader.read_into(target.reshape(-1).view(np.uint8).data)
    reader.finish()
    return build()


class _Decoder:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.reads: list[tuple[int, NDArray[Any]]] = []

    def into(self, template: Any, node: Any, path: str) -> Build:
        """Restore `node` into what the user's state holds at that place."""
        tag = node[0] if isinstance(node, list) else None
        if isinstance(template, np.ndarray):
            return self._into_array(template, node, path)
        if is_stateful(template):
            _require(tag == "object", template, node, path)
            return _then(self.fresh(node[1]), template.load_state_dict, template)
        for name, kind in _GENERATORS.items():
            if isinstance(template, kind):
                _require(tag == name, template, node, path)
                return _then(self.fresh(node[1]), lambda saved: _set_generator(template, saved, path), template)
        if isinstance(template, Mapping) and template and not isinstance(template, Counter):
            _require(tag in _MAPPINGS, template, node, path)
            return self._into_mapping(template, node[1], path)
        if isinstance(template, list | tuple) and (_holds_objects(template) or hasattr(template, "_fields")):
            _require(tag in ("list", "tuple"), template, node, path)
            return self._into_sequence(template, node[1], path)
        _require(tag != "object", template, node, path)
        build = self.fresh(node)
        # A list or dict that grows as the job runs is refilled, so that other names for it stay true.
        if isinstance(template, list) and tag == "list":
            return _then(build, lambda saved: template.__setitem__(slice(None), saved), template)
        if isinstance(template, dict) and tag in _MAPPINGS:
            return _then(build, lambda saved: _refill(template, saved), template)
        return build

    def fresh(self, node: Any) -> Build:
        """Restore `node` as new objects."""
        if not isinstance(node, list):
            return lambda: node
        tag, first = node[0], node[1]
        if tag == "array":
            array = self._read(first, np.empty(node[3], self._dtype(node)))
            return lambda: array
        if tag == "scalar":
            return lambda: np.ndarray((), self._dtype(node), bytearray.fromhex(first))[()]
        if tag == "text":
            return lambda: bytes.fromhex(first).decode(errors="surrogatepass")
        if tag == "hex":
            return lambda: bytes.fromhex(first)
        if tag in ("bytes", "bytearray"):
            data = self._read(first, np.empty(node[2], np.uint8))
            return lambda: data.tobytes() if tag == "bytes" else bytearray(data.data)
        if tag in _MAPPINGS:
            pairs = [(self.fresh(key), self.fresh(item)) for key, item in first]
            return lambda: _MAPPINGS[tag]((key(), item()) for key, item in pairs)
        if tag in _COLLECTIONS:
            items = [self.fresh(item) for item in first]
            return lambda: _COLLECTIONS[tag]((item() for item in items), *node[2:])
        if tag in _GENERATORS:
            state = self.fresh(first)
            return lambda: _new_generator(tag, state())
        if tag == "object":
            return self.fresh(first)
        if tag == "int":
            return lambda: int(first, 16)
        if tag == "float":
            return lambda: struct.unpack(">d", bytes.fromhex(first))[0]
        if tag == "complex":
            return lambda: complex(*struct.unpack(">dd", bytes.fromhex(first)))
        raise CheckpointError(f"the checkpoint holds a {tag!r}, which this version of outlast cannot read")

    def _dtype(self, node: Any) -> "np.dtype[Any]":
        dtype = np.lib.format.descr_to_dtype(self.fresh(node[2])())
        if dtype.hasobject:
            raise CheckpointError("the checkpoint claims to hold an array of Python objects")
        return dtype

    def _read(self, offset: int, target: NDArray[Any]) -> NDArray[Any]:
        self.reads.append((offset, target))
        return target

    def _into_array(self, template: NDArray[Any], node: Any, path: str) -> Build:
        _require(isinstance(node, list) and node[0] in ("array", "scalar"), template, node, path)
        dtype, shape = self._dtype(node), tuple(node[3])
        if template.shape != shape:
            raise StateMismatchError(f"{path} has shape {template.shape}, but was saved with shape {shape}")
        if template.dtype != dtype:
            raise StateMismatchError(f"{path} has dtype {template.dtype}, but was saved with dtype {dtype}")
        if not template.flags.writeable:
            return self.fresh(node)
        if template.flags.c_contiguous and node[0] == "array":
            self._read(node[1], np.asarray(template))
            return lambda: template
        return _then(self.fresh(node), lambda saved: np.copyto(template, saved), template)

    def _into_mapping(self, template: Mapping[Any, Any], pairs: list[Any], path: str) -> Build:
        saved = {self.fresh(key)(): item for key, item in pairs}
        if lost := [key for key in saved if key not in template]:
            raise StateMismatchError(f"{path}[{lost[0]!r}] is in the checkpoint, but not in the state")
        if self._strict and (added := [key for key in template if key not in saved]):
            raise StateMismatchError(
                f"{path}[{added[0]!r}] is not in the checkpoint. Pass strict=False to keep its present value."
            )
        builds = {key: self.into(template[key], item, f"{path}[{key!r}]") for key, item in saved.items()}

        def build() -> Any:
            target = template if isinstance(template, MutableMapping) else dict(template)
            for key, item in builds.items():
                # Put back one by one, so that the keys end up in the order they were saved in.
                value = item()
                del target[key]
                target[key] = value
            return target

        return build

    def _into_sequence(self, template: list[Any] | tuple[Any, ...], items: list[Any], path: str) -> Build:
        if len(template) != len(items):
            raise StateMismatchError(f"{path} has {len(template)} items, but was saved with {len(items)}")
        builds = [self.into(template[at], item, f"{path}[{at}]") for at, item in enumerate(items)]

        def build() -> Any:
            values = [item() for item in builds]
            if isinstance(template, list):
                template[:] = values
                return template
            return type(template)(*values) if hasattr(template, "_fields") else tuple(values)

        return build


def _then(build: Build, use: Callable[[Any], object], result: Any) -> Build:
    return lambda: (use(build()), result)[1]


def _refill(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    target.clear()
    target.update(saved)


def _holds_objects(value: Any) -> bool:
    """Whether anything inside has an identity that the user's code may rely on."""
    if isinstance(value, Mapping):
        return any(map(_holds_objects, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_objects, value))
    return isinstance(value, (np.ndarray, *_GENERATORS.values())) or is_stateful(value)


def _require(matches: bool, template: Any, node: Any, path: str) -> None:
    if not matches:
        saved = node[0] if isinstance(node, list) else type(node).__name__
        saved = "an object with load_state_dict" if saved == "object" else saved
        raise StateMismatchError(f"{path} is of type {type(template).__name__}, but was saved as {saved}")


def _new_generator(tag: str, saved: Any) -> Any:
    if tag == "random":
        generator: Any = random.Random()
    else:
        name = (saved["state"] if tag == "generator" else saved)["bit_generator"]
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        generator = _GENERATORS[tag](kinds[name]())
    _set_generator(generator, saved, "")
    return generator


def _set_generator(generator: Any, saved: Any, path: str) -> None:
    try:
        if isinstance(generator, random.Random):
            generator.setstate(saved)
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(saved)
        else:
            generator.bit_generator.state = saved["state"]
            if (seeds := saved["seeds"]) and isinstance(generator.bit_generator.seed_seq, np.random.SeedSequence):
                np.random.SeedSequence.__init__(generator.bit_generator.seed_seq, **seeds)
    except ValueError as error:
        raise StateMismatchError(f"{path} is another kind of generator than the one saved: {error}") from None
