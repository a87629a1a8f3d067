"""The controller's contact with the world: a link to every agent, and a thread for the back end."""

import asyncio
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from outlast.backends.base import Allocation, Backend, Release, Request
from outlast.control.decide import Call
from outlast.control.observation import Contact, Observation
from outlast.control.state import State
from outlast.errors import RefusedError, explain
from outlast.wire.control import Address, Order, Report
from outlast.wire.link import Link, beat_for, wait_for
from outlast.wire.requests import Control

_LONGEST_RETRY = 30.0


class Agents:
    def __init__(
        self, backend: Backend, client: ssl.SSLContext, epoch: int, timeout: float, changed: Callable[[], None]
    ) -> None:
        self._backend = backend
        self._client, self._timeout, self._changed = client, timeout, changed
        self._hello = Control(epoch, beat_for(timeout))
        self._links: dict[str, tuple[Address | None, Link[Report]]] = {}
        self._missed: list[Link[Report]] = []
        self._listening_since = self._looked_at = time.monotonic()

    def follow(self, state: State, allocation: Allocation | None) -> None:
        """Dial every machine but the lost ones: to hang up on those is what lets their leases run out."""
        wanted = {name: node.address for name, node in state.nodes.items()}
        if allocation and state.holding and not state.holding.abandoned:
            lost = set(state.holding.lost)
            fresh = (each for each in allocation.machines if each.name not in lost and each.health != "gone")
            wanted = {each.name: each.address for each in fresh if each.address} | wanted
        members = set(state.attempt.plan.nodes if state.attempt else ())
        for name, (address, link) in list(self._links.items()):
            if wanted.get(name) != address or address is None:
                link.close()
                self._links[name] = None, link
                if name in wanted or name not in members:
                    del self._links[name]
        for name in wanted.keys() - self._links.keys():
            link = Link(Report, self._hello.beat, self._changed)
            tunnel = self._backend.tunnel(name, wanted[name])
            link.dial(wanted[name], self._client, self._hello, self._timeout / 2, tunnel)
            self._links[name] = wanted[name], link

    def send(self, orders: dict[str, Order]) -> None:
        for name, order in orders.items():
            if name in self._links:
                self._links[name][1].send(order)

    def contacts(self) -> tuple[dict[str, Contact], float]:
        now = time.monotonic()
        # If this process was paused or starved, the silence was its own.
        if now - self._looked_at > self._timeout / 3:
            self._listening_since = now
        self._looked_at = now
        # So it was if it heard nobody, and now the first are back.
        known = [link for _, link in self._links.values() if link.received]
        if any(link.heard_at > now - self._timeout / 2 for link in self._missed):
            self._listening_since, self._missed = now, []
        elif all(link.heard_at < now - self._timeout / 2 for link in known):
            self._missed = known
        contacts = {
            name: Contact(link.received, now - max(link.heard_at, self._listening_since))
            for name, (_, link) in self._links.items()
        }
        return contacts, now - self._listening_since

    @property
    def missing(self) -> int:
        return sum(not link.connected for address, link in self._links.values() if address)

    def alarms(self) -> tuple[int, ...]:
        """Changes with whatever a scheduler may be behind."""
        reports = [link.received for _, link in self._links.values() if link.received]
        attempts = [report.attempt for report in reports if report.attempt]
        given_up = sum(bool(each.team and each.team.gave_up) for each in attempts)
        signs = sum(each.signals + bool(each.startup_error) for each in reports)
        return signs, sum(len(each.exits) for each in attempts), given_up

    def close(self) -> None:
        for _, link in self._links.values():
            link.close()


class Provider:
    """Makes the back end's calls one at a time, off the main loop, and polls it in between, ever less often."""

    def __init__(self, backend: Backend, changed: Callable[[], None]) -> None:
        self._backend, self._changed = backend, changed
        self.allocation: Allocation | None = None
        self.refusal: str | None = None
        self.trouble: str | None = None
        self.scratch_discarded = False
        self._name: str | None = None
        self._call: Call | None = None
        self._alarms: tuple[int, ...] = ()
        self._answered: tuple[int, ...] = ()
        self._wake, self._stirred_at = asyncio.Event(), time.monotonic()

    def want(self, name: str | None, call: Call | None) -> None:
        if (name, call) != (self._name, self._call):
            self._name, self._call = name, call
            self.look_now()

    def look_now(self) -> None:
        self._stirred_at = time.monotonic()
        self._wake.set()

    def note_alarms(self, alarms: tuple[int, ...]) -> None:
        if alarms != self._alarms and (self._backend.queues or self._backend.recalls or self._backend.mends):
            self._alarms = alarms
            self.look_now()

    @property
    def up_to_date(self) -> bool:
        return self._answered == self._alarms

    async def run(self) -> None:
        """Raises RefusedError if even looking or giving back is refused: nothing can be done from here then."""
        shortest, longest = self._backend.poll_intervals
        failures = 0
        with ThreadPoolExecutor(1) as thread:
            while True:
                name, call, before = self._name, self._call, (self.allocation, self.trouble)
                alarms = self._alarms
                # Withdrawn while it runs: whether it is still wanted afterwards is for `decide` to say.
                self._call = None
                # Even if no reply comes, the request may have been granted.
                if isinstance(call, Request) and self.allocation and self.allocation.state == "ABSENT":
                    self.allocation = None
                try:
                    self.allocation = await asyncio.get_running_loop().run_in_executor(thread, self._act, name, call)
                    failures, self.trouble = 0, self.allocation.doubt if self.allocation else None
                except OSError as error:
                    failures, self.trouble = failures + 1, explain(error)
                answered, self._answered = self._answered != alarms, alarms
                if call or answered or before != (self.allocation, self.trouble):
                    self._call, self._stirred_at = None, time.monotonic()
                    self._changed()
                if failures:
                    await asyncio.sleep(min(_LONGEST_RETRY, shortest * 2 ** min(failures, 12)))
                calm_for = time.monotonic() - self._stirred_at
                await wait_for(self._wake, min(longest, max(shortest, calm_for / 8)))

    def _act(self, name: str | None, call: Call | None) -> Allocation | None:
        if isinstance(call, Request):
            try:
                self._backend.request(call)
            except RefusedError as error:
                self.refusal = str(error)
        elif isinstance(call, Release):
            self._backend.release(call)
        elif call is not None:
            self._backend.discard_scratch()
            self.scratch_discarded = True
        return self._backend.observe(name) if name else None


def observe(agents: Agents, provider: Provider, backend: Backend) -> Observation:
    contacts, listening_for = agents.contacts()
    provider.note_alarms(agents.alarms())
    return Observation(
        provider.allocation,
        contacts,
        listening_for,
        backend.elastic,
        provider.refusal or (provider.allocation.refusal if provider.allocation else None),
        provider.scratch_discarded,
        backend.queues,
        provider.up_to_date,
        backend.recalls,
        backend.mends,
        backend.books,
    )
