"""What every back end does. tests/backends/test_conformance.py holds each of them to it."""

from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from outlast.spec.model import Spec
from outlast.wire.control import Address

AllocationState = Literal[
    "ABSENT", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE", "SUSPENDING", "SUSPENDED", "FAILED", "UNKNOWN"
]
"""A queued resource's states. ABSENT: never asked for, or given back. UNKNOWN: cannot tell."""


class Site(Struct, frozen=True):
    """What a back end is told of the job that it serves."""

    job: str
    spec: Spec
    records: Path
    """A folder for the back end's own files."""
    identity: Path
    logs: Path
    witness: Path


class Request(Struct, frozen=True):
    name: str
    revision: int
    count: int
    prefer: tuple[str, ...] = ()
    """Nodes whose scratch is worth having back."""
    exclude: tuple[str, ...] = ()
    forget: tuple[str, ...] = ()
    """Dormant nodes whose scratch is known to be of no more use."""


class Machine(Struct, frozen=True):
    name: str
    health: Literal["starting", "up", "stalled", "gone"]
    """`gone` is a promise that nothing of the job runs there. `stalled`: it is known not to be answering."""
    domain: str
    address: Address | None = None


class Allocation(Struct, frozen=True):
    name: str
    state: AllocationState
    revision: int = 0
    machines: tuple[Machine, ...] = ()
    """A machine that was listed and no longer is, is gone."""
    reason: str = ""
    cause: Literal["node_loss", "preemption", "maintenance", "time_limit"] = "node_loss"
    """Why it ended, if it has."""
    dormant: tuple[str, ...] = ()
    """Nodes outside the allocation that still have scratch of this job, and can be asked for."""


class Backend(Protocol):
    """Calls block, and come one at a time. Each may be repeated, also by a later controller.

    RefusedError means that asking again cannot help. Any other error means "cannot tell".
    """

    poll_intervals: tuple[float, float]
    """Between looks: just after a change, and when all has long been the same."""
    elastic: bool
    """Whether an allocation can be amended: excluded machines are then ended, and others added up to `count`."""

    def remarks(self) -> list[str]:
        """The job's settings that this back end cannot honour."""

    def render(self, request: Request) -> str:
        """What `request` would ask for, without asking."""

    def request(self, request: Request) -> None:
        """See that the allocation exists, with an agent on every machine."""

    def observe(self, name: str) -> Allocation: ...

    def release(self, name: str) -> None:
        """End all that runs on the machines and give them back. Scratch stays."""

    def scratch_in_reach(self) -> dict[str, Path]:
        """By node: the scratch folders that can be read from here even when no agent runs."""

    def discard_scratch(self) -> None:
        """The job has ended for good, and holds no machines."""
