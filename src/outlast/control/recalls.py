"""Machines that are being taken away from an allocation that goes on, as when a pod is evicted. No I/O.

The attempt on them gets its last save, and then they are lost like any others.
"""

from msgspec.structs import replace

from outlast.backends.base import Notice, Recall
from outlast.control.observation import Observation
from outlast.control.state import State
from outlast.journal import events as ev
from outlast.journal.events import Event


def note(state: State, seen: Observation, now: float) -> list[Event]:
    holding, allocation = state.holding, seen.current_allocation(state)
    if not holding or holding.abandoned or not allocation:
        return []
    known = {*holding.recalled, *holding.lost}
    for recall in (*allocation.recalls, *_unexplained(state, seen)):
        if names := tuple(name for name in recall.nodes if name not in known):
            return [ev.NodesRecalled(names, recall.cause, recall.detail, recall.deadline, recall.by_queue)]
    alive = {machine.name for machine in allocation.machines if machine.health != "gone"}
    saving = alive.intersection(state.attempt.plan.nodes) if state.attempt else set()
    for recalled in dict.fromkeys(holding.recalled.values()):
        if names := tuple(name for name in recalled.names if name not in saving and name not in holding.lost):
            last_seen = now - (0 if alive.issuperset(names) else max(map(seen.silent_for, names)))
            return [ev.NodesLost(names, recalled.cause, recalled.detail.replace(names[0], "it"), last_seen)]
    return []


def as_notice(state: State, seen: Observation) -> Observation:
    """To the attempt, the recall of one of its nodes is notice like any other."""
    if not state.holding or not state.attempt or not seen.allocation or seen.notice:
        return seen
    recalled = [state.holding.recalled[node] for node in state.attempt.plan.nodes if node in state.holding.recalled]
    if not recalled:
        return seen
    deadline = min((each.deadline for each in recalled if each.deadline), default=None)
    notice = Notice(recalled[0].cause, recalled[0].detail, deadline)
    return replace(seen, allocation=replace(seen.allocation, notice=notice))


def _unexplained(state: State, seen: Observation) -> list[Recall]:
    """A node that shuts down signals its pods before the API server hears of it, if it ever does."""
    if not seen.recalls or not seen.up_to_date:
        return []
    signalled = (node for node in state.nodes if (report := seen.report(node)) and report.signals)
    return [Recall((node,), "preemption", f"{node} got SIGTERM") for node in signalled]
