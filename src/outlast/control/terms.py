"""When to start leaving machines that are about to be taken away. No I/O."""

from outlast.backends.base import Notice
from outlast.control import evictions
from outlast.control.observation import Observation
from outlast.control.state import State

_HANDOVER = 2.5
"""To close the attempt and ask for the next allocation."""


def notice(state: State, seen: Observation) -> Notice | None:
    """For the whole allocation, or for nodes that the attempt cannot do without."""
    return seen.notice or evictions.notice(state, seen)


def last_call(state: State, seen: Observation, now: float) -> Notice | None:
    """The back end's notice, or our own once the time limit is as near as a last save and flush may take."""
    if seen.notice or not state.holding:
        return seen.notice
    allocation, since, limit = (
        seen.current_allocation(state),
        state.holding.active_since,
        state.spec.capacity.time_limit,
    )
    terms = [allocation.term] if allocation and allocation.term else []
    terms += [(since, since + limit)] if limit and since is not None else []
    leaving = save_patience(state) + 2 * (state.costs.get("protected", 0) + state.costs.get("durable", 0))
    for began, ends in terms:
        if now >= ends - min(leaving + _HANDOVER, (ends - began) / 2):
            return Notice("time_limit", "the allocation's time limit")
    return None


def save_patience(state: State) -> float:
    return max(state.spec.restart.stop_grace, 2 * state.costs.get("local", 0))


def time_left(state: State, seen: Observation, now: float) -> float:
    """For saving and flushing, before everything is killed."""
    found = notice(state, seen)
    return found.deadline - _HANDOVER - now if found and found.deadline else float("inf")
