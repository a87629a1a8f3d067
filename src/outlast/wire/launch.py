"""What a back end tells an agent on standard input when it starts one, and where the agent's files go."""

from pathlib import Path

from msgspec import Struct


class AgentConfig(Struct, frozen=True):
    job: str
    node: str
    host: str
    """The address to listen on."""
    scratch: str
    identity: str
    logs: str
    announce: str
    """The agent writes its port here, and ends when the file is gone and no controller is connected."""
    witness: str
    """Gets the id of a protected checkpoint, so that its loss is noticed even if no controller saw it."""


def worker_log(logs: Path, attempt: int, rank: int, stream: str) -> Path:
    return logs / f"attempt-{attempt}" / f"rank-{rank}.{stream}"


def node_log(logs: Path, node: str) -> Path:
    return logs / "nodes" / f"{node}.log"
