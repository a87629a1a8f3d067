"""Start a long job once and it finishes, whatever dies under it.

The names in `__all__` are the library's whole public surface. Submodules are private.
"""

from typing import TYPE_CHECKING, Any

from outlast.errors import CheckpointError, OutlastError, StateMismatchError

if TYPE_CHECKING:
    from outlast.client.checkpointer import Checkpointer

__version__ = "0.1.0"
__all__ = ["CheckpointError", "Checkpointer", "OutlastError", "StateMismatchError"]

# Imported on first use, so that the command line and the agent start without NumPy.
_HOMES = {"Checkpointer": "outlast.client.checkpointer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
