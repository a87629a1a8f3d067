"""Keeping track of the job's machines, and asking for more or fewer."""

from outlast.backends.base import Allocation, Machine
from outlast.control import evictions, policy, terms
from outlast.control.observation import Observation
from outlast.control.state import Holding, State
from outlast.errors import Exit
from outlast.journal import events as ev
from outlast.journal.events import Cause, Event
from outlast.units import format_duration


def note(state: State, seen: Observation, now: float) -> list[Event]:
    holding = state.holding
    if not holding:
        return []
    name = holding.request.name
    absent = seen.allocation is not None and (seen.allocation.name, seen.allocation.state) == (name, "ABSENT")
    if holding.abandoned and absent:
        return [
            *_lose(state, seen, list(_in_use(state)), "node_loss", "given back", now),
            ev.AllocationReleased(name),
            *_finish_again(state, seen),
        ]
    if holding.abandoned:
        return []
    if absent and holding.state != "ABSENT":
        gone = _lose(state, seen, list(state.nodes), "node_loss", "no longer known to the back end", now)
        return [ev.AllocationAbandoned(name), *gone]
    allocation = seen.current_allocation(state)
    if allocation and allocation.state in ("FAILED", "SUSPENDED"):
        names = [machine.name for machine in allocation.machines if machine.name not in holding.lost]
        gone = _lose(state, seen, [*dict.fromkeys([*state.nodes, *names])], allocation.cause, allocation.reason, now)
        return [
            ev.AllocationChanged(name, "FAILED", allocation.reason, holding.id),
            *gone,
            ev.AllocationAbandoned(name),
        ]
    if allocation and allocation.state == "UNKNOWN":
        allocation = None
    if allocation and (allocation.state, allocation.reason, allocation.id) != (
        holding.state,
        holding.reason,
        holding.id,
    ):
        return [ev.AllocationChanged(name, allocation.state, allocation.reason, allocation.id)]
    hearsay = _heard_by_peers_alone(state, seen)
    return (
        _losses(state, seen, holding, allocation, hearsay, now)
        or _arrivals(state, seen, holding, allocation)
        or _warn_of(state, hearsay)
    )


def provide(state: State, seen: Observation, now: float) -> list[Event]:
    holding, spec = state.holding, state.spec
    wanted = spec.nodes + spec.spares
    if not holding:
        after = None if state.allocations or seen.queues or seen.books else spec.capacity.valid_after
        if state.ending or (after and now < after.at(state.created)):
            return []
        name = f"outlast-{state.id[:8]}-{state.allocations + 1}"
        if seen.elastic or seen.mends:
            return [ev.AllocationRequested(name, 1, wanted, state.former_nodes, ())]
        exclude, need = tuple(state.shunned), _sole_keepers(state)
        return [ev.AllocationRequested(name, 1, wanted, state.former_nodes, exclude, (), need, state.last_used_up)]
    if holding.abandoned:
        return []
    request = holding.request
    if giving_back := _give_back(state, seen, holding, now):
        return giving_back
    if seen.elastic and len(holding.lost) > len(request.exclude) and (allocation := seen.current_allocation(state)):
        count = len(state.nodes) if state.ending and not policy.needs_salvage(state) else wanted
        forget = tuple(name for name in allocation.dormant if name not in state.custodians)
        return [ev.AllocationRequested(request.name, request.revision + 1, count, (), tuple(holding.lost), forget)]
    return _mend(state, holding) if seen.mends and seen.current_allocation(state) else []


def _mend(state: State, holding: Holding) -> list[Event]:
    """Lost nodes are first ended, which fences them, and asked for again once their attempt is over."""
    request, lost = holding.request, tuple(holding.lost)
    if not lost or (state.attempt and len(lost) == len(request.exclude)):
        return []
    prefer, exclude = ((), lost) if state.attempt else (lost, ())
    return [ev.AllocationRequested(request.name, request.revision + 1, request.count, prefer, exclude)]


def _finish_again(state: State, seen: Observation) -> list[Event]:
    """Without its outputs the job has not finished."""
    if not (seen.allocation and seen.allocation.results_lost and state.ending and not state.ending.abrupt):
        return []
    message = "the machines went before the outputs were fetched, so the job goes on from its last checkpoint"
    return [ev.JobResumed(), ev.WarningRaised("outputs", message)]


def _give_back(state: State, seen: Observation, holding: Holding, now: float) -> list[Event]:
    name, allocation = holding.request.name, seen.current_allocation(state)
    granted = len(allocation.machines) if allocation and allocation.machines else holding.request.count
    too_few = not seen.elastic and not seen.mends and granted - len(holding.lost) < state.spec.nodes
    stop = terms.last_call(state, seen, now)
    if state.attempt:
        waits = seen.elastic or (seen.mends and (not state.ending or policy.needs_salvage(state)))
        unfenced = bool(state.attempt.losses) and not waits and _cannot_be_fenced(state, seen)
        # From outside a cluster, its nodes may be out of reach. The back end can still end them.
        unheard = all(seen.silent_for(node) >= state.spec.restart.heartbeat_timeout for node in state.nodes)
        hopeless = unheard and (seen.seat != "here" or state.ending.abrupt) if state.ending else seen.seat == "vacant"
        return [ev.AllocationAbandoned(name, unfenced)] * (unfenced or (hopeless and not seen.elastic))
    if state.ending:
        can_salvage = policy.needs_salvage(state) and seen.seat == "here" and not (too_few or holding.outdated or stop)
        # Scratch goes with a recalled machine, so new ones are not worth waiting for.
        can_salvage &= bool(state.nodes) or not seen.recalls
        return [] if can_salvage else [ev.AllocationAbandoned(name)]
    used_up = holding.used_up or too_few or stop is not None
    if used_up and allocation and not allocation.renewable:
        cause, detail = (stop.cause, stop.detail) if stop else ("node_loss", "too few nodes are left")
        return [ev.JobEnding("suspended", cause, f"{detail}, and an interactive job cannot be renewed", Exit.RESUMABLE)]
    return [ev.AllocationAbandoned(name, used_up)] * (used_up or holding.outdated or seen.seat == "vacant")


def _sole_keepers(state: State) -> tuple[str, ...]:
    return () if state.is_all_durable else tuple(node for node in state.placement if node not in state.shunned)


def exchange(state: State, allocation: Allocation) -> list[Event]:
    """Trade the allocation for one with the nodes whose scratch has what is missing, asking for each of them once."""
    here = {machine.name for machine in allocation.machines}
    elsewhere = [node for node in _sole_keepers(state) if node not in here and node not in state.revived]
    return [ev.AllocationAbandoned(allocation.name, used_up=True)] if elsewhere and allocation.renewable else []


def revive(state: State, allocation: Allocation) -> list[Event]:
    """Ask for nodes outside the allocation whose disks may have what is missing, each of them once."""
    assert state.holding
    request = state.holding.request
    if not (names := tuple(name for name in allocation.dormant if name not in state.revived)):
        return []
    exclude = tuple(name for name in request.exclude if name not in names)
    count = len(allocation.machines) + len(names)
    return [ev.AllocationRequested(request.name, request.revision + 1, count, names, exclude)]


def are_fenced(state: State, seen: Observation) -> bool:
    """Whether the workers on the attempt's lost nodes are sure to be dead. All its live nodes have hung up."""
    assert state.attempt
    nodes, timeout = state.attempt.plan.nodes, state.spec.restart.heartbeat_timeout
    unproven = _unproven(state, seen)
    if not unproven:
        return True
    if _cannot_be_fenced(state, seen):
        return False
    # A lost leader goes on vouching for the other lost nodes until its own time has run out.
    wait = timeout * (2 if nodes[0] in unproven and len(unproven) > 1 else 1) + min(1.0, timeout / 4)
    reports = seen.attempt_reports(state).values()
    silences = [seen.silent_for(node) for node in unproven]
    silences += [report.silences[node] for report in reports for node in unproven if node in report.silences]
    return min(silences) >= wait


def _unproven(state: State, seen: Observation) -> list[str]:
    """The attempt's lost nodes that the back end has not declared dead."""
    assert state.attempt
    lost = [node for node in state.attempt.plan.nodes if node not in state.nodes]
    allocation = seen.allocation
    if not state.holding or not lost:
        return []
    if not allocation or allocation.name != state.holding.request.name or allocation.state == "UNKNOWN":
        return lost
    if allocation.state in ("ABSENT", "FAILED", "SUSPENDED"):
        return []
    maybe_alive = {machine.name for machine in allocation.machines if machine.health != "gone"}
    return [node for node in lost if node in maybe_alive]


def _cannot_be_fenced(state: State, seen: Observation) -> bool:
    """A leader with most of its team beside it never stops by itself, so only the back end can end it."""
    assert state.attempt
    nodes, unproven = state.attempt.plan.nodes, _unproven(state, seen)
    return nodes[0] in unproven and (len(nodes) == 1 or len(unproven) - 1 > (len(nodes) - 1) / 2)


def _in_use(state: State) -> list[str]:
    return [node for node in state.attempt.plan.nodes if node in state.nodes] if state.attempt else []


def _heard_by_peers_alone(state: State, seen: Observation) -> list[str]:
    """Only our own way to these is broken, which does the job no harm until it needs new orders."""
    attempt, timeout = state.attempt, state.spec.restart.heartbeat_timeout
    silent = [node for node in _in_use(state) if seen.silent_for(node) >= timeout]
    if not silent or not attempt or attempt.stop:
        return []
    leader, reports = attempt.plan.nodes[0], seen.attempt_reports(state)
    witnesses = {
        node: report.misses
        for node, report in reports.items()
        if report.misses is not None and seen.silent_for(node) < timeout / 2
    }
    if leader in witnesses:
        return [node for node in silent if node not in witnesses[leader]]
    return silent if leader in silent and any(not misses for misses in witnesses.values()) else []


def _warn_of(state: State, hearsay: list[str]) -> list[Event]:
    if bool(hearsay) == ("reach" in state.warnings):
        return []
    message = f"{hearsay and hearsay[0]} cannot be reached from the controller, though the other nodes hear it"
    return [ev.WarningRaised("reach", message) if hearsay else ev.WarningCleared("reach")]


def _losses(
    state: State, seen: Observation, holding: Holding, allocation: Allocation | None, hearsay: list[str], now: float
) -> list[Event]:
    timeout = state.spec.restart.heartbeat_timeout
    machines = {machine.name: machine for machine in allocation.machines} if allocation else {}
    # Silence from every agent says more about the controller's own network than about theirs.
    hears_some = any(each.report and each.silent_for < timeout / 2 for each in seen.agents.values())

    def trouble(name: str, machine: Machine | None) -> str | None:
        report = seen.report(name)
        if allocation and (not machine or machine.health == "gone"):
            return (machine and machine.why) or "the agent has ended"
        if report and name in state.nodes and report.boot != state.nodes[name].boot:
            return "restarted"
        stalled = machine is not None and machine.health == "stalled"
        is_missed = hears_some and name in seen.agents and name not in hearsay
        if (stalled or is_missed) and seen.silent_for(name) >= timeout:
            return f"silent for {format_duration(timeout)}"
        return None

    by_trouble: dict[str, list[str]] = {}
    excluded = set(holding.lost)
    for name in dict.fromkeys([*state.nodes, *machines]):
        if name not in excluded and (found := trouble(name, machines.get(name))):
            by_trouble.setdefault(found, []).append(name)
    return [
        event for found, names in by_trouble.items() for event in _lose(state, seen, names, "node_loss", found, now)
    ]


def _lose(state: State, seen: Observation, names: list[str], cause: Cause, detail: str, now: float) -> list[Event]:
    if not names:
        return []
    cause = evictions.cause_of_losing(state, names) if cause == "node_loss" else cause
    last_seen = now - max(map(seen.silent_for, names))
    # They went with the last controller, or since.
    if state.watched_until and all(name in state.nodes and not seen.report(name) for name in names):
        last_seen = min(last_seen, max([state.watched_until, *(mark.time for mark in state.marks.values())]))
    return [ev.NodesLost(tuple(names), cause, detail, last_seen)]


def _arrivals(state: State, seen: Observation, holding: Holding, allocation: Allocation | None) -> list[Event]:
    excluded = set(holding.lost)
    return [
        ev.NodeJoined(
            each.name, report.boot, each.address, each.domain, report.pid, report.scratch, each.host, each.pool
        )
        for each in (allocation.machines if allocation else ())
        if each.name not in state.nodes and each.name not in excluded and each.address
        if (report := seen.report(each.name))
    ]
