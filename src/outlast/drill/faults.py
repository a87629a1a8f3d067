"""The faults of a drill. They hit only processes that the drill's own agents started."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from outlast import disk, processes
from outlast.control.state import State
from outlast.processes import Process


def kill_a_worker(state: State) -> str:
    node = state.nodes[state.placement[0]]
    keepers = processes.children(node.agent_pid)
    # The last keeper is a worker's; one before it may be the startup script's.
    for pid in processes.children(keepers[-1]) if keepers else ():
        Process.of(pid).kill()
    return f"killed a worker on {node.name}"


def lose_a_node(state: State) -> str:
    node = state.nodes[state.placement[min(state.spec.nodes, state.spec.world_size) // 2]]
    for process in [Process.of(pid) for pid in (node.agent_pid, *processes.descendants(node.agent_pid))]:
        process.kill()
    disk.remove_tree(Path(node.scratch))
    return f"killed {node.name} and wiped its disk"


class Fault(NamedTuple):
    strike: Callable[[State], str]
    share: float
    """How far through the run."""


FAULTS = (Fault(kill_a_worker, 0.3), Fault(lose_a_node, 0.6))
