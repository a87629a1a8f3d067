"""PyTorch and JAX, each behind the same few functions. Neither is imported unless the state holds it."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from outlast.errors import CheckpointError, StateMismatchError

Build = Callable[[], Any]
"""Does the restoring. None is called until the whole state has been found to match."""

TAGS = {
    **dict.fromkeys(("tensor", "dtensor", "torch_generator", "torch_dtype", "torch_device"), "torch"),
    "jax": "jax",
}


class Framework(Protocol):
    def encode(self, encoder: Any, value: Any, path: str, depth: int) -> list[Any] | None:
        """None if the value is not this framework's."""

    def into(self, decoder: Any, template: Any, node: Any, path: str) -> Build | None:
        """None if the template is not this framework's."""

    def fresh(self, decoder: Any, node: Any) -> Build: ...

    def has_identity(self, value: Any) -> bool: ...


def in_use() -> list[Framework]:
    """A state can only hold objects of a framework that the program has imported."""
    return [load(name) for name in ("torch", "jax") if name in sys.modules]


def load(name: str) -> Framework:
    try:
        return cast(Framework, import_module(f"outlast.client.with_{name}"))
    except ImportError as error:
        raise CheckpointError(f"the checkpoint holds {name} objects, but {name} cannot be imported: {error}") from None


def tag_of(node: Any) -> str:
    return str(node[0]) if isinstance(node, list) else type(node).__name__


def require_tag(template: Any, node: Any, path: str, *tags: str) -> None:
    if not isinstance(node, list) or node[0] not in tags:
        saved = "an object with load_state_dict" if tag_of(node) == "object" else tag_of(node)
        raise StateMismatchError(f"{path} is of type {type(template).__name__}, but was saved as {saved}")


def require_same(what: str, present: object, saved: object, path: str) -> None:
    if present != saved:
        raise StateMismatchError(f"{path} has {what} {present}, but was saved with {what} {saved}")


def then(build: Build, use: Callable[[Any], object], result: Any) -> Build:
    """For restoring in place: hand what was built to `use`, and give back the object that was restored."""
    return lambda: (use(build()), result)[1]
