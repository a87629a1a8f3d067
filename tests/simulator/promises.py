"""The seven promises of docs/architecture.md, each checked wherever something happens that could break it."""

from contextlib import suppress
from pathlib import Path

from outlast.errors import Exit
from outlast.format.identity import CheckpointId
from outlast.journal import events as ev
from outlast.journal import log
from outlast.store.catalog import catalog
from outlast.store.placement import losses_survived
from outlast.store.shelf import Shelf
from outlast.store.vault import Vault


def keep(promise, is_kept, how):
    if not is_kept:
        raise AssertionError(f"promise {promise} is broken: {how}")


class Promises:
    def __init__(self, world):
        self._world, self._saves, self._saved_at, self._ended_at = world, {}, {}, {}
        self._protected, self._is_finished, self._asked_for = None, False, set()
        self.own_errors, self.has_flipped_bits = 0, False
        self.harm = []
        """When each node met with something that can cost its checkpoints."""

    def saved(self, worker, state):
        self._saves[worker.attempt, worker.step, worker.rank] = state
        self._saved_at.setdefault((worker.attempt, worker.step), self._world.loop.now)

    def started(self, worker):
        keep(4, not self._is_finished, "a finished job was run again")
        for attempt, team in self._world.teams.items():
            for other in team.values() if attempt != worker.attempt else ():
                is_running = other.process.is_alive and other.process.paused_until <= self._world.loop.now
                keep(4, not is_running, f"attempts {attempt} and {worker.attempt} are running at once")

    def restored(self, worker, found):
        if not found:
            keep(2, not self._protected, f"a start from zero, though {self._protected} had been protected")
            return
        checkpoint, state = found
        saved = self._saves.get((checkpoint.attempt, checkpoint.step, worker.rank))
        keep(1, state == saved, f"rank {worker.rank} got other bytes than it saved in {checkpoint}")

    def journaled(self, event, state):
        if isinstance(event, ev.CheckpointReached):
            plan = state.attempt.plan if state.attempt else None
            is_current = plan and (event.checkpoint.attempt == plan.attempt or event.checkpoint <= plan.origin)
            is_in_time = is_current or self._is_witnessed_in_time(event.checkpoint)
            keep(4, is_in_time or not state.attempts, f"{event.checkpoint} was committed by no current attempt")
            self._protected = event.checkpoint if event.level == "protected" else self._protected
        if isinstance(event, ev.AttemptEnded):
            self._ended_at.setdefault(event.attempt, self._world.loop.now)
        if isinstance(event, ev.AttemptLaunched):
            # One that ended while it was being prepared has passed its number on.
            self._ended_at.pop(event.attempt, None)
        if isinstance(event, ev.AttemptPlanned) and not (event.origin or event.salvage):
            keep(2, not self._world.directory.witness.exists(), "a start from zero, though a leader has protected one")
        self._is_finished |= isinstance(event, ev.JobEnding) and event.outcome == "finished"
        keep(7, state.total_failures <= self.own_errors, "a loss of machines was charged to the job")

    def asked_for(self, name):
        if name not in self._asked_for:
            events = (entry.event for entry in log.read(self._world.directory.journal))
            self._asked_for |= {event.name for event in events if isinstance(event, ev.AllocationRequested)}
        keep(5, name in self._asked_for, f"{name} was asked for before it was in the journal")

    def deleting(self, path, delete):
        """Wraps every unlink and rename that outlast makes."""
        checkpoint = CheckpointId.parse(Path(path).parent.name)
        is_content = str(path).endswith((".piece", ".parity", "manifest.json"))
        if not (is_content and checkpoint and self._protected) or self._is_finished:
            return delete()
        is_durable = Path(path).is_relative_to(self._world.directory.path)
        if not is_durable and checkpoint < self._protected:
            return delete()
        levels = self._durable if is_durable else self._in_scratch
        before, result = levels(), delete()
        for (level, had), has in zip(before.items(), levels().values(), strict=True):
            is_lost = had and (is_durable or had >= self._protected) and not (has and has >= self._protected)
            is_lost = is_lost and not (is_durable and has and has >= had)
            keep(3, not is_lost, f"{path} went with nothing newer {level}")
        return result

    def ended(self, state):
        keep(6, state.outcome, "the job has not ended, long after the last fault")
        keep(5, not self._world.cloud.live, "machines are still held")
        if state.ending.exit_code == Exit.NO_USABLE_CHECKPOINT:
            keep(1, self._is_beyond_repair(state), f"it gave up needlessly: {state.ending.detail}")
            return
        keep(6, state.outcome == "finished", f"the job is {state.outcome}: {state.ending.detail}")
        last = self._world.teams[max(self._world.teams)].values()
        keep(4, [each.code for each in last] == [0] * state.spec.world_size, "finished, though not every rank did")

    def _is_witnessed_in_time(self, checkpoint):
        """The controller may learn only after an attempt's end of what its leader had protected before."""
        witness, saved_at = self._world.directory.witness, self._saved_at[checkpoint.attempt, checkpoint.step]
        is_witnessed = witness.exists() and witness.read_text() == str(checkpoint)
        return is_witnessed and saved_at <= self._ended_at.get(checkpoint.attempt, saved_at)

    def _is_beyond_repair(self, state):
        lost = min(each.checkpoint for each in state.passed_over)
        harmed = {node for at, node in self.harm if at >= self._saved_at[lost.attempt, lost.step] - self._world.lag}
        if self.has_flipped_bits and not self._protected:
            return True
        return len(harmed) > losses_survived(state.spec.redundancy) and not self._durable()["durable"]

    def _in_scratch(self):
        world = self._world
        labels = {name: Shelf(world.scratch(name), world.job_id).inspect(verify=False).labels for name in world.nodes}
        entries = catalog(labels, {}).values()
        return {
            "that can be restored": next((each.checkpoint for each in entries if not each.missing()), None),
            "with all its parity": next((e.checkpoint for e in entries if e.is_local() and e.has_all_parity()), None),
        }

    def _durable(self):
        vault = Vault(str(self._world.directory.path / "checkpoints"), self._world.job_id)
        for manifest in reversed(vault.survey()[0]):
            with suppress(Exception):
                if all(vault.seal_of(manifest.checkpoint, piece) for piece in manifest.pieces):
                    return {"durable": manifest.checkpoint}
        return {"durable": None}
