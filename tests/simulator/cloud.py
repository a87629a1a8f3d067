"""A back end whose machines are virtual hosts, each running the real agent. Its replies get lost."""

import shutil
from dataclasses import dataclass, field

from simulator.kernel import Process

from outlast.agent.node import Node
from outlast.backends.agents import announced_port
from outlast.backends.base import Allocation, Backend, Machine, Notice, Traits
from outlast.wire.control import Address
from outlast.wire.launch import AgentConfig


@dataclass
class Grant:
    request: object
    ready_at: float
    agents: dict = field(default_factory=dict)
    ending: str | None = None
    notice: Notice | None = None
    is_released: bool = False


class Cloud(Backend):
    poll_intervals = (0.1, 1.0)

    def __init__(self, world, **traits):
        self._world, self.traits, self.grants = world, Traits(**traits), {}
        self.unreliable_until = 0.0

    @property
    def live(self):
        return [grant for grant in self.grants.values() if not grant.is_released]

    def remarks(self):
        return []

    def render(self, request):
        return str(request)

    def request(self, request):
        self._may_fail()
        self._world.promises.asked_for(request.name)
        wait = self._world.random.choice([0, 0, 1]) * self._world.timeout
        grant = self.grants.setdefault(request.name, Grant(request, self._world.loop.now + wait))
        if request.revision > grant.request.revision:
            grant.request = request
            self._end(grant, [name for name in grant.agents if name in request.exclude])
        self._may_fail()

    def observe(self, name):
        self._may_fail()
        if not (grant := self.grants.get(name)) or grant.is_released:
            return Allocation(name, "ABSENT")
        revision = grant.request.revision
        if grant.ending:
            return Allocation(name, "SUSPENDED", revision, reason="taken back", cause=grant.ending)
        if self._world.loop.now >= grant.ready_at:
            self._fill(grant)
        if not grant.agents:
            return Allocation(name, "WAITING_FOR_RESOURCES", revision)
        machines = tuple(self._machine(*each) for each in grant.agents.items())
        healths = {machine.health for machine in machines}
        state = "FAILED" if healths == {"gone"} else "PROVISIONING" if "starting" in healths else "ACTIVE"
        dormant = tuple(
            each for each in self._free(grant) if self.traits.elastic and self._world.scratch(each).exists()
        )
        return Allocation(name, state, revision, machines, dormant=dormant, notice=grant.notice)

    def release(self, release):
        self._may_fail()
        if grant := self.grants.get(release.name):
            self._end(grant, list(grant.agents))
            grant.is_released = True
        self._may_fail()

    def discard_scratch(self):
        self._may_fail()
        for name in self._world.nodes:
            shutil.rmtree(self._world.scratch(name), ignore_errors=True)

    def take_back(self, grant):
        self._end(grant, list(grant.agents))
        grant.ending = "preemption"

    def _free(self, grant):
        return [name for name, host in self._world.nodes.items() if host.is_up and name not in grant.agents]

    def _fill(self, grant):
        request = grant.request
        if len(grant.agents) >= request.count or (grant.agents and not self.traits.elastic):
            return
        wanted, unwanted = {*request.need, *request.prefer}, set(request.exclude)
        free = sorted(self._free(grant), key=lambda name: (name in unwanted, name not in wanted))
        if self.traits.elastic:
            free = [name for name in free if name not in unwanted]
        missing = request.count - len(grant.agents)
        for name in [*free, *(self._world.add_node() for _ in range(missing - len(free)))][:missing]:
            grant.agents[name] = self._start(name)

    def _start(self, name):
        world, directory = self._world, self._world.directory
        (scratch := world.scratch(name)).mkdir(parents=True, exist_ok=True)
        (announce := scratch.with_suffix(".port")).unlink(missing_ok=True)
        paths = (scratch, directory.identity, directory.logs, announce, directory.witness)
        config, agent = AgentConfig(world.job_id, name, name, *map(str, paths)), Process(world.nodes[name])

        async def run():
            await Node(config).run()

        world.start(agent, run())
        return agent

    def _machine(self, name, agent):
        """Nobody is told at once of a machine that has lost its power."""
        port = announced_port(self._world.scratch(name).with_suffix(".port"))
        if not agent.is_alive and self._world.loop.now >= getattr(agent, "missed_at", 0):
            return Machine(name, "gone", name)
        return Machine(name, "up", name, Address(name, port)) if port else Machine(name, "starting", name)

    def _end(self, grant, names):
        for name in names:
            grant.agents.pop(name).kill()

    def _may_fail(self):
        if self._world.loop.now < self.unreliable_until and self._world.random.random() < 0.4:
            raise TimeoutError("no reply")
