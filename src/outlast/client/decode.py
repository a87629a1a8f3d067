"""From pieces back into the user's state.

Every hash is checked and the whole index matched against the state before anything is written.
"""

import copy
import math
import struct
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Mapping, MutableMapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from outlast.client import frameworks, generators
from outlast.client.encode import aligned, copy_memory, is_stateful
from outlast.client.frameworks import Build, require_same, require_tag, tag_of, then
from outlast.client.overlaps import Target, Written
from outlast.errors import CheckpointError, DamagedError, StateMismatchError
from outlast.format.contents import decode_index
from outlast.format.sealed import SealedFile

_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "pytree": dict,
}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_FROM_TEXT: dict[str, Any] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda text: complex(*struct.unpack(">dd", bytes.fromhex(text))),
    "text": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    "hex": bytes.fromhex,
}


def restore(sources: Sequence[SealedFile], state: Any, *, strict: bool = True) -> Any:
    """From a rank's piece, the shared one, or both, each of which then holds some of the state's keys."""
    written = Written()
    decoders = [Decoder(source, strict=strict, whole=state, written=written) for source in sources]
    if len(decoders) == 1:
        return decoders[0].into(state, decoders[0].index, "state")()
    if state is None:
        return {key: item for each in decoders for key, item in each.fresh(each.index)().items()}
    if not isinstance(state, MutableMapping):
        raise StateMismatchError(f"state is of type {type(state).__name__}, but was saved as dict")
    saved = {key: (each, node) for each in decoders for key, node in each.pairs(each.index).items()}
    decoders[0].require_keys(state, saved, "state")
    builds = {key: each.into(state[key], node, f"state[{key!r}]") for key, (each, node) in saved.items()}
    state.update({key: build() for key, build in builds.items()})
    return state


class Decoder:
    def __init__(
        self, source: SealedFile, *, strict: bool = True, whole: Any = None, written: Written | None = None
    ) -> None:
        content = source.mapped()
        self.index, length = decode_index(content)
        self._buffers, self._strict = content[aligned(length) :], strict
        self._frameworks = frameworks.in_use()
        self.whole = whole
        """All of the user's state, for what one part needs to know of another."""
        self.memo: dict[Any, Any] = {}
        self.written = written or Written()
        self._claimed: dict[int, tuple[Any, Any, str]] = {}

    def view(self, offset: int, dtype: Any, shape: Sequence[int]) -> NDArray[Any]:
        """Into the piece itself, which will be reused: to be copied from, and never kept."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size and not 0 <= offset <= len(self._buffers) - size:
            raise DamagedError("a piece is damaged: its index points outside it")
        return np.ndarray(shape, dtype, self._buffers[offset : offset + size]) if size else np.empty(shape, dtype)

    def into(self, template: Any, node: Any, path: str) -> Build:
        """Restore `node` into what the user's state holds at that place."""
        if isinstance(template, list | dict) or is_stateful(template) or generators.tag_of(template):
            _, earlier, place = self._claimed.setdefault(id(template), (template, node, path))
            if earlier != node and isinstance(template, list | dict):
                template = copy.copy(template)
            elif earlier != node:
                raise StateMismatchError(f"{place} and {path} are one object, but were saved as two")
        for framework in self._frameworks:
            if build := framework.into(self, template, node, path):
                return build
        if isinstance(template, np.ndarray):
            return self._into_array(template, node, path)
        if is_stateful(template):
            require_tag(template, node, path, "object")
            return self.loading(template, self.fresh(node[1]), path)
        if tag := generators.tag_of(template):
            require_tag(template, node, path, tag)
            return then(self.fresh(node[1]), lambda saved: generators.set_state(template, saved, path), template)
        if isinstance(template, Mapping) and template and not isinstance(template, Counter):
            require_tag(template, node, path, *_MAPPINGS)
            return self._into_mapping(template, node, path)
        if isinstance(template, list | tuple) and (self._holds_objects(template) or hasattr(template, "_fields")):
            require_tag(template, node, path, "list", "tuple", "named")
            return self._into_sequence(template, node[1], path)
        if self.whole is not None and _holds_tag(node, "object"):
            raise StateMismatchError(
                f"{path} was saved with objects in it that load_state_dict must fill: create them first"
            )
        # A list or dict that grows as the job runs is refilled, so that other names for it stay true.
        if isinstance(template, list) and tag_of(node) == "list":
            return then(self.fresh(node), lambda saved: template.__setitem__(slice(None), saved), template)
        if isinstance(template, dict) and tag_of(node) in _MAPPINGS:
            return then(self.fresh(node), lambda saved: _refill(template, saved), template)
        return self.fresh(node)

    def fresh(self, node: Any) -> Build:
        """Restore `node` as new objects."""
        if not isinstance(node, list):
            return lambda: node
        tag, first = node[0], node[1]
        if tag == "array":
            saved, key = self.view(first, self.dtype(node[2]), node[3]), repr(node)
            # One array under two names was stored once, and comes back as one.
            return lambda: (
                self.memo[key] if key in self.memo and saved.size else self.memo.setdefault(key, saved.copy())
            )
        if tag == "scalar":
            return lambda: np.ndarray((), self.dtype(node[2]), bytearray.fromhex(first))[()]
        if tag in ("bytes", "bytearray"):
            data = self.view(first, np.uint8, [node[2]])
            return lambda: data.tobytes() if tag == "bytes" else bytearray(data.data)
        if tag in _FROM_TEXT:
            return lambda: _FROM_TEXT[tag](first)
        if tag in _MAPPINGS:
            pairs = [(self.fresh(key), self.fresh(item)) for key, item in first]
            return self.with_metadata(lambda: _MAPPINGS[tag]((key(), item()) for key, item in pairs), node)
        if tag in _COLLECTIONS or tag == "named":
            items = [self.fresh(item) for item in first]
            if tag == "named":
                return lambda: namedtuple("Saved", node[2], rename=True)(*(item() for item in items))
            return lambda: _COLLECTIONS[tag]((item() for item in items), *node[2:])
        if tag in generators.KINDS:
            state = self.fresh(first)
            return lambda: generators.create(tag, state())
        if tag == "object":
            return self.fresh(first)
        if tag in frameworks.TAGS:
            return frameworks.load(frameworks.TAGS[tag]).fresh(self, node)
        raise CheckpointError(f"the checkpoint holds a {tag!r}, which this version of outlast cannot read")

    def dtype(self, description: Any) -> "np.dtype[Any]":
        if tag_of(description) == "ml_dtype":
            kind: type[np.generic] = getattr(import_module("ml_dtypes"), description[1])
            return np.dtype(kind)
        dtype = np.lib.format.descr_to_dtype(self.fresh(description)())
        if dtype.hasobject:
            raise CheckpointError("the checkpoint claims to hold an array of Python objects")
        return dtype

    def pairs(self, node: Any) -> dict[Any, Any]:
        return {self.fresh(key)(): item for key, item in node[1]}

    def require_keys(self, present: Mapping[Any, Any], saved: Mapping[Any, Any], path: str) -> None:
        if lost := [key for key in saved if key not in present]:
            raise StateMismatchError(f"{path}[{lost[0]!r}] is in the checkpoint, but not in the state")
        if self._strict and (added := [key for key in present if key not in saved]):
            raise StateMismatchError(
                f"{path}[{added[0]!r}] is not in the checkpoint. Pass strict=False to keep its present value."
            )

    def with_metadata(self, build: Build, node: Any) -> Build:
        if len(node) < 3:
            return build

        def attach() -> Any:
            mapping = build()
            mapping._metadata = self.fresh(node[2])()
            return mapping

        return attach

    def loading(self, template: Any, state: Build, path: str) -> Build:
        def load(saved: Any) -> None:
            try:
                template.load_state_dict(saved)
            except (KeyError, RuntimeError, ValueError) as error:
                raise StateMismatchError(f"{path}.load_state_dict() refuses what was saved: {error}") from error

        return then(state, load, template)

    def _into_array(self, template: NDArray[Any], node: Any, path: str) -> Build:
        require_tag(template, node, path, "array", "scalar")
        require_same("shape", template.shape, tuple(node[3]), path)
        require_same("dtype", template.dtype, self.dtype(node[2]), path)
        if not template.flags.writeable:
            return self.fresh(node)
        saved = self.view(node[1], template.dtype, node[3]) if node[0] == "array" else self.fresh(node)()
        start, end = byte_bounds(template)
        target = Target(
            start, end, lambda: copy_memory(template, np.asarray(saved)), lambda: template.tobytes() == saved.tobytes()
        )
        return lambda: template if self.written.write(target) else np.array(saved)

    def _into_mapping(self, template: Mapping[Any, Any], node: Any, path: str) -> Build:
        self.require_keys(template, saved := self.pairs(node), path)
        builds = {key: self.into(template[key], item, f"{path}[{key!r}]") for key, item in saved.items()}

        def build() -> Any:
            target = template if isinstance(template, MutableMapping) else dict(template)
            target.update({key: item() for key, item in builds.items()})
            # The order of keys is state too: a sum over them rounds by it.
            if [key for key in target if key in saved] != list(saved):
                target.update({key: target.pop(key) for key in saved})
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

    def _holds_objects(self, value: Any) -> bool:
        """Whether anything inside has an identity, a type or a placement that the user's code may rely on."""
        if any(framework.has_identity(value) for framework in self._frameworks) or hasattr(value, "_fields"):
            return True
        if isinstance(value, Mapping | list | tuple):
            return any(map(self._holds_objects, value.values() if isinstance(value, Mapping) else value))
        return isinstance(value, np.ndarray) or is_stateful(value) or generators.tag_of(value) is not None


def _holds_tag(node: Any, tag: str) -> bool:
    if not isinstance(node, list):
        return False
    if node[0] in _MAPPINGS:
        return any(_holds_tag(item, tag) for _, item in node[1])
    return node[0] == tag or (node[0] in (*_COLLECTIONS, "named") and any(_holds_tag(item, tag) for item in node[1]))


def _refill(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    target.clear()
    target.update(saved)
