"""This machine as a cluster: each node is an agent process on loopback, with a scratch folder of its own."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from outlast import disk, processes
from outlast.backends.base import Allocation, AllocationState, Machine, Request, Site
from outlast.errors import RefusedError, explain
from outlast.processes import Process
from outlast.wire.control import Address
from outlast.wire.launch import AgentConfig, node_log

MOST_NODES = 512
_HOST = "127.0.0.1"
_AGENT = (sys.executable, "-P", "-m", "outlast.agent")
_MARK = "OUTLAST_MARK"
"""Inherited by all that an agent starts, so that it can be found after the agent is gone."""
_ROOMY = 1 << 30
_KEEPER_PATIENCE = 2.0


class _Agent(Struct):
    process: Process
    mark: str


class _Records(Struct):
    version: int = 1
    allocation: str | None = None
    revision: int = 0
    made: int = 0
    agents: dict[str, _Agent] = field(default_factory=dict)
    scratch: dict[str, str] = field(default_factory=dict)
    """Of every node that may still have some, in or out of the allocation."""


def default_scratch() -> Path:
    with suppress(OSError):
        if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free >= _ROOMY:
            return Path("/dev/shm")
    return Path(tempfile.gettempdir())


class LocalBackend:
    poll_intervals = (0.02, 5.0)
    elastic = True

    def __init__(self, site: Site) -> None:
        self._site, self._file = site, site.records / "local.json"
        self._children: list[subprocess.Popen[bytes]] = []
        self._cleared: set[str] = set()
        try:
            self._records = msgspec.json.decode(self._file.read_bytes(), type=_Records)
        except FileNotFoundError:
            self._records = _Records()

    def remarks(self) -> list[str]:
        tier = self._site.spec.capacity.tier
        return [] if tier == "on-demand" else [f"the local back end has no {tier} capacity, and ignores capacity.tier"]

    def render(self, request: Request) -> str:
        line = f"{shlex.join(_AGENT)}  # on {_HOST}, with scratch in {self._scratch_home()}"
        return "\n".join(f"{line}/node-{self._records.made + number}" for number in range(request.count))

    def request(self, request: Request) -> None:
        records = self._records
        if (records.allocation, records.revision) == (request.name, request.revision):
            return
        if request.count > MOST_NODES:
            raise RefusedError(f"the local back end starts at most {MOST_NODES} nodes, not {request.count}")
        if records.allocation != request.name:
            self._end(list(records.agents))
            records.allocation, records.revision = request.name, 0
        self._end([name for name in records.agents if name in request.exclude])
        wanted_back = [name for name in request.prefer if name in records.scratch and name not in request.exclude]
        while len(records.agents) < request.count:
            name = next((name for name in wanted_back if name not in records.agents), None)
            if name is None:
                name, records.made = f"node-{records.made}", records.made + 1
            self._start(name)
        for name in set(self._dormant()) & set(request.forget):
            disk.remove_tree(Path(records.scratch.pop(name)))
        records.revision = request.revision
        self._save()

    def observe(self, name: str) -> Allocation:
        if self._records.allocation != name:
            return Allocation(name, "ABSENT")
        self._children = [child for child in self._children if child.poll() is None]
        machines = tuple(self._observe(node, agent) for node, agent in self._records.agents.items())
        healths = {machine.health for machine in machines}
        state: AllocationState = "PROVISIONING" if "starting" in healths else "ACTIVE"
        if healths == {"gone"}:
            state = "FAILED"
        reason = "every agent has ended" if state == "FAILED" else ""
        dormant = tuple(node for node in self._dormant() if Path(self._records.scratch[node]).exists())
        return Allocation(name, state, self._records.revision, machines, reason, dormant=dormant)

    def release(self, name: str) -> None:
        if self._records.allocation == name:
            self._end(list(self._records.agents))
            self._records.allocation = None
            self._save()

    def scratch_in_reach(self) -> dict[str, Path]:
        return {node: Path(scratch) for node, scratch in self._records.scratch.items()}

    def discard_scratch(self) -> None:
        for home in {Path(scratch).parent for scratch in self._records.scratch.values()}:
            disk.remove_tree(home)
        self._records.scratch.clear()
        self._save()

    def _observe(self, node: str, agent: _Agent) -> Machine:
        if not self._is_alive(agent):
            self._clear([agent])
            return Machine(node, "gone", node)
        try:
            address = Address(_HOST, int(self._announcement(node).read_bytes()))
        except FileNotFoundError:
            address = None
        if processes.is_frozen(agent.process.pid):
            return Machine(node, "stalled", node, address)
        return Machine(node, "up" if address else "starting", node, address)

    def _is_alive(self, agent: _Agent) -> bool:
        if (alive := agent.process.alive()) is None:
            raise RefusedError(
                f"this job's agents were started on {agent.process.host}, and may still be running. Run the "
                f"command there; or, if that machine or container is gone for good, delete {self._file}"
            )
        return alive

    def _start(self, node: str) -> None:
        site, mark = self._site, secrets.token_hex(16)
        log = node_log(site.logs, node)
        log.parent.mkdir(parents=True, exist_ok=True)
        self._announcement(node).unlink(missing_ok=True)
        scratch = self._place_scratch(node)
        with log.open("ab") as output:
            child = subprocess.Popen(
                _AGENT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {_MARK: mark},
                start_new_session=True,
            )
        self._children.append(child)
        assert child.stdin
        # It does nothing until it is told who it is, and by then it is on record.
        with suppress(BrokenPipeError), child.stdin:
            self._records.agents[node] = _Agent(Process.of(child.pid), mark)
            self._save()
            paths = (scratch, site.identity, site.logs, self._announcement(node), site.witness)
            child.stdin.write(msgspec.json.encode(AgentConfig(site.job, node, _HOST, *map(str, paths))))

    def _place_scratch(self, node: str) -> Path:
        known = self._records.scratch.get(node)
        scratch = Path(known) if known and not self._site.spec.checkpoint.scratch else self._scratch_home() / node
        try:
            disk.make_private_directory(scratch.parent)
            if known and Path(known) != scratch and Path(known).exists():
                disk.remove_tree(scratch)
                shutil.move(known, scratch)
                with suppress(OSError):
                    Path(known).parent.rmdir()
            self._records.scratch[node] = str(scratch)
            self._save()
            disk.make_private_directory(scratch)
        except OSError as error:
            raise RefusedError(f"cannot make scratch for {node}. {explain(error)}. Set checkpoint.scratch.") from None
        return scratch

    def _scratch_home(self) -> Path:
        return Path(self._site.spec.checkpoint.scratch or default_scratch()) / f"outlast-{self._site.job}"

    def _end(self, nodes: list[str]) -> None:
        agents = [self._records.agents[node] for node in nodes]
        for agent in filter(self._is_alive, agents):
            agent.process.kill()
        self._clear(agents)
        for node in nodes:
            self._announcement(node).unlink(missing_ok=True)
            del self._records.agents[node]
        self._children = [child for child in self._children if child.poll() is None]

    def _clear(self, agents: list[_Agent]) -> None:
        """Return once nothing that these dead agents started is alive."""
        marks = {agent.mark for agent in agents} - self._cleared
        # The keepers get the first go, because they also know of processes that dropped the mark.
        force_at = time.monotonic() + _KEEPER_PATIENCE
        while marks and (left := processes.carrying(_MARK, marks) + [a.process for a in agents if a.process.alive()]):
            if time.monotonic() > force_at:
                for process in left:
                    process.kill()
            time.sleep(0.005)
        self._cleared |= marks

    def _dormant(self) -> list[str]:
        return [node for node in self._records.scratch if node not in self._records.agents]

    def _announcement(self, node: str) -> Path:
        return self._site.records / f"{node}.port"

    def _save(self) -> None:
        disk.make_directory(self._file.parent)
        disk.write(self._file, msgspec.json.encode(self._records))
