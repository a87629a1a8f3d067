"""Clouds that warn a node before they take it: one whose machines come back, and one that recalls them as pods."""

import time

from msgspec.structs import replace
from simulator import faults, kernel
from simulator.cloud import Cloud

from outlast.agent import node
from outlast.backends.base import Machine
from outlast.wire.notices import NodeNotice, Urgency


class MendingCloud(Cloud):
    def __init__(self, world):
        super().__init__(world, mends=True)
        self._due = set()

    def request(self, request):
        self._may_fail()
        if (grant := self.grants.get(request.name)) and request.revision > grant.request.revision:
            grant.request = request
            self._due |= {(request.name, name) for name in request.prefer}
        else:
            super().request(request)

    def observe(self, name):
        """Only a machine that can be reached can be ended, or started again."""
        grant, world = self.grants.get(name), self._world
        for each, agent in grant.agents.items() if grant else ():
            if agent.host.is_up and world.network.joins(world.head, agent.host):
                if each in grant.request.exclude or (name, each) in self._due:
                    for process in list(agent.host.processes):
                        process.kill()
                if (name, each) in self._due:
                    self._due.remove((name, each))
                    grant.agents[each] = self._start(each)
        found = super().observe(name)
        if not found.machines:
            return found
        machines = [Machine(m.name, "starting", m.name) if (name, m.name) in self._due else m for m in found.machines]
        state = "PROVISIONING" if any(each.health == "starting" for each in machines) else "ACTIVE"
        return replace(found, state=state, machines=tuple(machines))


class RecallingCloud(Cloud):
    def __init__(self, world):
        super().__init__(world, elastic=True, recalls=True)

    def _machine(self, name, agent):
        return replace(super()._machine(name, agent), notice=getattr(agent, "recall", None))


class _Lookout:
    has_looked, error = True, None

    def __init__(self, *_):
        self._host = kernel.current().host

    @property
    def notice(self):
        return getattr(self._host, "notice", None)


def warning(world):
    """To one node or to all. It may be early or late, and nothing may come of it."""
    agents = [each for grant in world.cloud.live for each in grant.agents.values() if each.is_alive]
    chosen = agents if world.random.random() < 0.3 else world.random.sample(agents, min(1, len(agents)))
    lead, cause = world.random.choice([0.2, 2, 8]), world.random.choice(["preemption", "maintenance"])
    notice = NodeNotice(cause, "warned", world.random.choice(list(Urgency)[:-1]), time.time() + lead)
    goes = world.random.random() < 0.7

    def come_true(agent):
        agent.host.notice = None
        if goes:
            world.promises.harm.append((world.loop.now, agent.host.name))
            faults.power_off(world, agent)

    for agent in chosen:
        world.note(f"  {notice} on {agent.host.name}")
        agent.host.notice = notice
        world.loop.call_later(lead, come_true, agent)


def recall(world):
    """Of one node, or by the queue of all."""
    agents = [each for grant in world.cloud.live for each in grant.agents.values() if each.is_alive]
    by_queue, grace = world.random.random() < 0.3, world.random.choice([0.2, 2, 8])

    def take(agent):
        if agent.is_alive:
            faults.power_off(world, agent)

    for agent in agents if by_queue else world.random.sample(agents, min(1, len(agents))):
        world.note(f"  on {agent.host.name}")
        agent.recall = NodeNotice("preemption", "it was evicted", Urgency.RECALLED, time.time() + grace, by_queue)
        world.promises.harm.append((world.loop.now + grace, agent.host.name))
        world.loop.call_later(grace, take, agent)


def bring_in(world):
    """Returns the faults to draw from."""
    node.Lookout = _Lookout
    if not world.cloud.traits.elastic and not world.spec.spares and world.random.random() < 0.7:
        world.cloud = MendingCloud(world)
    elif world.cloud.traits.elastic and world.random.random() < 0.6:
        world.cloud = RecallingCloud(world)
    return [*faults.FAULTS, *[warning] * 8, *[recall] * 8 * world.cloud.traits.recalls]
