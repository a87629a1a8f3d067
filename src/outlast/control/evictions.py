"""Nodes that their cloud is about to take away. No I/O.

The checkpoint that a warning calls for is the leader's doing, and needs no controller. What is decided here is
whether to stop the attempt, and where the next one runs.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from outlast.backends.base import Notice
from outlast.control.observation import Observation
from outlast.control.state import State
from outlast.journal import events as ev
from outlast.journal.events import Cause, Event
from outlast.store.placement import losses_survived
from outlast.units import listing
from outlast.wire.notices import NodeNotice, gravest

_TOO_LITTLE_TIME = 5.0
_HEARTBEATS_TO_WAIT = 4
"""For a node in its last minute to go, before it is used again for want of another."""


def note(state: State, seen: Observation, now: float) -> list[Event]:
    by_backend, changes = _by_backend(state, seen), dict[NodeNotice | None, dict[str, float | None]]()
    for name in state.nodes:
        report, known = seen.report(name), state.warned.get(name)
        found = gravest([by_backend.get(name), report.notice if report else None])
        if (found or report) and _gist(found) != _gist(known.notice if known else None):
            changes.setdefault(_gist(found), {})[name] = found.deadline if found else None
    return [
        ev.NodesWarned(tuple(names), gist and replace(gist, deadline=min(filter(None, names.values()), default=None)))
        for gist, names in changes.items()
    ] or _blindness(state, seen)


def notice(state: State, seen: Observation) -> Notice | None:
    """Why the attempt should stop: there is somewhere better to be, or one of its nodes has come to its last minute."""
    going = [node for node in state.attempt.plan.nodes if node in state.going] if state.attempt else []
    names = going if going and _has_room(state, seen) else _last_called(state, going)
    if not (found := gravest(state.warned[name].notice for name in names)):
        return None
    # A deadline that had all but passed when we heard of it is no reason not to try a save.
    warnings = (state.warned[name] for name in names if state.warned[name].serial == state.serial)
    deadlines = (end for each in warnings if (end := each.notice.deadline) and end > each.time + _TOO_LITTLE_TIME)
    return Notice(found.cause, f"a {found.cause} notice for {listing(names, 3)}", min(deadlines, default=None))


def leave(state: State, seen: Observation, now: float) -> list[Event]:
    """With no spare, the nodes that stopped the last attempt are given up now, so that others are asked for."""
    allocation, names = seen.current_allocation(state), _last_called(state, state.placement)
    if not names or state.attempt or state.ending or seen.mends or not allocation or not allocation.renewable:
        return []
    is_guarded = state.newest("protected") == state.newest("local")
    can_spare = state.is_all_durable or (is_guarded and len(names) <= losses_survived(state.spec.redundancy))
    if _has_room(state, seen) or not can_spare:
        return []
    found = state.warned[names[0]].notice
    return [ev.NodesLost(tuple(names), found.cause, found.detail, now)]


def fit_for_ranks(state: State, seen: Observation, nodes: list[str], now: float) -> list[str]:
    """Of the nodes that are ready. Too few means that it is better to wait."""
    staying = [node for node in nodes if node not in state.going]
    if _has_room(state, seen) or len(staying) >= state.spec.nodes:
        return staying
    if state.ending:
        return nodes
    patience, by_backend = _HEARTBEATS_TO_WAIT * state.spec.restart.heartbeat_timeout, _by_backend(state, seen)
    doomed = {name for name, each in state.warned.items() if each.is_urgent and now < each.time + patience}
    return [node for node in nodes if node not in doomed and node not in by_backend]


def cause_of_losing(state: State, names: Sequence[str]) -> Cause:
    found = gravest(state.warned[name].notice for name in names if name in state.going)
    return found.cause if found else "node_loss"


def _last_called(state: State, names: Sequence[str]) -> list[str]:
    """Only once: an attempt that is started in spite of a notice is left to run until the node goes."""
    return [name for name in names if (it := state.warned.get(name)) and it.is_urgent and it.serial == state.serial]


def _has_room(state: State, seen: Observation) -> bool:
    reports = (seen.report(node) for node in state.nodes if node not in state.going)
    return sum(bool(each and each.ready) for each in reports) >= state.spec.nodes


def _by_backend(state: State, seen: Observation) -> dict[str, NodeNotice]:
    # Even from before the latest amendment, or the notice would seem to come and go.
    allocation = seen.allocation
    is_ours = allocation is not None and state.holding is not None and allocation.name == state.holding.request.name
    return {each.name: each.notice for each in allocation.machines if each.notice} if allocation and is_ours else {}


def _gist(found: NodeNotice | None) -> NodeNotice | None:
    return found and replace(found, deadline=None)


def _blindness(state: State, seen: Observation) -> list[Event]:
    reports = {node: report for node in state.nodes if (report := seen.report(node))}
    blind = next((f"on {node}, {each.notices_error}" for node, each in reports.items() if each.notices_error), None)
    if not reports or bool(blind) == ("notices" in state.warnings):
        return []
    advice = "It may go without warning. Check `notices`, or set it to none"
    return [ev.WarningRaised("notices", f"{blind}. {advice}") if blind else ev.WarningCleared("notices")]
