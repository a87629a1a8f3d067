"""The controller's loop: observe, decide, journal, act."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from outlast.backends.base import Residence
from outlast.control import policy
from outlast.control.decide import decide, is_handed_over
from outlast.control.eyes import Agents, Provider, observe
from outlast.control.job import HeldJob, Live, backend_of
from outlast.control.notifier import Notifier
from outlast.control.observation import Observation
from outlast.control.orders import Context, orders
from outlast.errors import Exit
from outlast.format.identity import CheckpointId
from outlast.journal import events as ev
from outlast.journal import inbox
from outlast.journal.lease import RENEW_INTERVAL
from outlast.spec.commands import as_python
from outlast.spec.model import Spec
from outlast.wire import tls
from outlast.wire.launch import WARNINGS
from outlast.wire.link import wait_for

_TICK, _CALM_TICK = 0.1, 2.0
_CALM_AFTER = 2.0
_RATE_WINDOW = 240


class Controller:
    def __init__(
        self, job: HeldJob, stalls: Mapping[int, int] | None = None, residence: Residence | None = None
    ) -> None:
        self._job = job
        spec = job.state.spec
        secrets = {name: os.environ[name] for name in spec.secrets if name in os.environ}
        interpreter = as_python(spec) if spec.restart.preload else None
        self._backend = backend_of(job.directory, job.state.id, spec, residence)
        self._context = Context(
            secrets,
            lambda location: job.directory.vault(location, spec),
            self._backend.startup_check or _startup_argv(spec),
            interpreter,
            stalls or {},
            self._backend.steering,
        )
        self._notifier = Notifier(job)
        self._signals: deque[int] = deque()
        self._insistent = False
        self._steps: deque[tuple[float, int, int]] = deque(maxlen=_RATE_WINDOW)

    def run(self) -> None:
        """Until the job has ended, for now or for good, or is with a scheduler that will start its next controller."""
        asyncio.run(self.serve())
        self._notifier.see_off()

    async def serve(self) -> None:
        if not self._job.directory.identity.exists():
            tls.create_identity(self._job.directory.identity)
        self._job.announce()
        self._heed_witness()
        if not self._job.state.ending:
            remarks = enumerate(self._backend.remarks())
            self._job.record(ev.WarningRaised(f"backend-{number}", remark) for number, remark in remarks)
        await self._loop()

    async def _loop(self) -> None:
        job, wake = self._job, asyncio.Event()
        self._catch_signals(wake)
        timeout = job.state.spec.restart.heartbeat_timeout
        agents = Agents(self._backend, tls.context(job.directory.identity), job.lease.epoch, timeout, wake.set)
        provider = Provider(self._backend, wake.set)
        providing = asyncio.create_task(provider.run())
        renewed_at, published, ordered_at, missing = 0.0, (0, Live()), 0, 0
        try:
            while not job.state.outcome:
                if providing.done():
                    providing.result()
                if time.monotonic() > renewed_at + RENEW_INTERVAL:
                    job.lease.renew()
                    renewed_at = time.monotonic()
                self._take_requests(provider)
                self._note_trouble(provider.trouble)
                while True:
                    seen = observe(agents, provider, self._backend)
                    agents.follow(job.state, seen.current_allocation(job.state))
                    decision = decide(job.state, seen, time.time())
                    if not decision.events:
                        break
                    job.record(decision.events)
                provider.want(job.state.holding.request.name if job.state.holding else None, decision.call)
                if agents.missing > missing:
                    provider.look_now()
                missing = agents.missing
                if ordered_at != job.seq:
                    agents.send(orders(job.state, seen, self._context))
                    ordered_at = job.seq
                live = self._live(seen)
                if published != (job.seq, live):
                    job.publish(live)
                    published = job.seq, live
                self._notifier.attend()
                job.audience.progress(job.state, live)
                if not decision.call and is_handed_over(job.state, seen):
                    return
                calm = time.time() > job.recorded_at + _CALM_AFTER and not missing and not seen.notice
                if not job.state.outcome:
                    await wait_for(wake, min(_CALM_TICK if calm else _TICK, timeout / 8))
        finally:
            agents.close()
            providing.cancel()

    def _catch_signals(self, wake: asyncio.Event) -> None:
        def caught(number: int) -> None:
            self._signals.append(number)
            wake.set()

        for number in WARNINGS if self._backend.queues else (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, caught, number)
        # A closed terminal is no reason to stop a job. A handler, because SIG_IGN would be inherited.
        signal.signal(signal.SIGHUP, lambda *_: None)

    def _take_requests(self, provider: Provider) -> None:
        job = self._job
        for wish in inbox.collect(job.directory.inbox, job.lease.epoch):
            job.record(policy.grant(job.state, wish))
        while self._signals:
            number = self._signals.popleft()
            if self._backend.explains(number) or number not in (signal.SIGINT, signal.SIGTERM):
                provider.look_now()
                continue
            by_keyboard, ending = number == signal.SIGINT, job.state.ending
            if not ending and by_keyboard:
                job.record([ev.JobEnding("suspended", "user", "by Ctrl-C", Exit.INTERRUPTED)])
            elif not ending:
                job.record([ev.JobEnding("suspended", "preemption", "by SIGTERM", Exit.RESUMABLE)])
            elif by_keyboard and not ending.abrupt:
                job.record([replace(ending, abrupt=True)])
            elif by_keyboard and self._insistent:
                raise KeyboardInterrupt
            self._insistent = by_keyboard and ending is not None

    def _note_trouble(self, trouble: str | None) -> None:
        if trouble and "backend" not in self._job.state.warnings:
            self._job.record([ev.WarningRaised("backend", f"the back end is not answering: {trouble}")])
        elif not trouble and "backend" in self._job.state.warnings:
            self._job.record([ev.WarningCleared("backend")])

    def _heed_witness(self) -> None:
        """A checkpoint protected while no controller was there must not be lost without a word."""
        witness = self._job.directory.witness
        if self._job.state.newest("protected") or not witness.exists():
            return
        if checkpoint := CheckpointId.parse(witness.read_text(errors="replace")):
            self._job.record([ev.CheckpointReached("protected", checkpoint, witness.stat().st_mtime, 0, 0)])

    def _live(self, seen: Observation) -> Live:
        state = self._job.state
        team = seen.team(state)
        if not team or not team.step:
            return Live()
        if self._steps and self._steps[-1][1] != state.serial:
            self._steps.clear()
        if not self._steps or self._steps[-1][2] != team.step:
            self._steps.append((time.monotonic(), state.serial, team.step))
        (first_time, _, first_step), (last_time, _, last_step) = self._steps[0], self._steps[-1]
        if not team.total_steps or last_step <= first_step:
            return Live(team.step, team.total_steps)
        left = max(0, team.total_steps - last_step) * (last_time - first_time) / (last_step - first_step)
        return Live(team.step, team.total_steps, round(left, 1))


def _startup_argv(spec: Spec) -> tuple[str, ...] | None:
    """`capacity.startup_script` is a file if there is one of that name, and else the script's own text."""
    if not (script := spec.capacity.startup_script):
        return None
    path = Path(spec.workdir, script)
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on text too long to be a name)
        return ("/bin/sh", "-ec", script)
    with path.open("rb") as file:
        first = file.readline(256).decode(errors="replace")
    return (*(first[2:].strip().split(maxsplit=1) if first.startswith("#!") else ["/bin/sh"]), str(path))
