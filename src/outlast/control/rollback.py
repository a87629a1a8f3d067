"""`--from [JOB:]STEP`: back to one of the job's own checkpoints, or a fork from another job's."""

from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from outlast.control import inventory
from outlast.control import job as jobs
from outlast.control.state import State
from outlast.errors import DamagedError, UsageError
from outlast.format.identity import CheckpointId
from outlast.format.sealed import Seal
from outlast.journal import directory as directories
from outlast.journal.directory import JobDirectory
from outlast.journal.events import RollbackRequested
from outlast.journal.names import IMPORTED_VAULT
from outlast.spec.model import Spec
from outlast.store.catalog import Entry
from outlast.store.vault import Vault
from outlast.units import plural


@dataclass(frozen=True)
class StartingPoint:
    source: JobDirectory
    step: str
    """Or a checkpoint's id, for when a step was saved more than once."""

    @classmethod
    def parse(cls, text: str, own: JobDirectory, *, fresh: bool) -> Self:
        name, _, step = text.rpartition(":")
        if not (step.isascii() and step.isdigit() and len(step) <= 18) and not CheckpointId.parse(step):
            raise UsageError(f"--from takes STEP or JOB:STEP, not {text!r}. `outlast checkpoint list` shows the steps.")
        source = directories.find(name) if name else own
        if not source.exists():
            raise UsageError(
                f"--from {step}: this job is new and has no checkpoints. To fork another, give JOB:{step}."
            )
        point = cls(own if source.path.resolve() == own.path.resolve() else source, step)
        if point.source == own and fresh:
            raise UsageError("--fresh drops this job's checkpoints and --from asks for one of them. Give only one.")
        if point.source != own:
            if own.exists() and not fresh:
                raise UsageError(f"{own.handle} exists already. Fork into a new --name, or add --fresh.")
            point._durable_entry(jobs.read(source)[0])
        return point

    def find_in(self, directory: JobDirectory, state: State) -> RollbackRequested:
        if directory != self.source:
            raise UsageError(f"{directory.handle} exists already. Fork into a new --name, or add --fresh.")
        return RollbackRequested(self._entry(state).checkpoint)

    def bring_into(self, directory: JobDirectory, job_id: str, spec: Spec) -> RollbackRequested:
        """Copied, so that the fork does not depend on what the other job later prunes."""
        state, _ = jobs.read(self.source)
        entry = self._durable_entry(state)
        if entry.world_size != spec.world_size:
            raise UsageError(
                f"that checkpoint was saved by {plural(entry.world_size, 'rank')}; this job has {spec.world_size}"
            )
        theirs = Vault(self.source.vault(entry.vaults[0]), state.id)
        ours = Vault(directory.vault(IMPORTED_VAULT), job_id)
        found = next(each for each in theirs.survey()[0] if each.checkpoint == entry.checkpoint)
        manifest = replace(found, job=job_id, checkpoint=CheckpointId(0, 0, entry.checkpoint.step))
        for piece in manifest.pieces:
            seal = theirs.seal_of(entry.checkpoint, piece)
            ours.put(Seal(manifest.label_of(piece), seal.hashes), theirs.blocks(seal))
        ours.commit(manifest)
        return RollbackRequested(manifest.checkpoint, state.spec.name)

    def _durable_entry(self, state: State) -> Entry:
        entry = self._entry(state)
        if not entry.vaults:
            raise UsageError(
                f"step {self.step} of {state.spec.name} is only in scratch; a fork needs a durable checkpoint"
            )
        return entry

    def _entry(self, state: State) -> Entry:
        def matches(checkpoint: CheckpointId) -> bool:
            return self.step.lstrip("0") in (str(checkpoint).lstrip("0"), str(checkpoint.step).lstrip("0"))

        whole = [each for each in inventory.take(self.source, state).entries.values() if not each.missing()]
        if not any(matches(entry.checkpoint) for entry in whole):
            steps = ", ".join(map(str, sorted({entry.checkpoint.step for entry in whole}))) or "none"
            raise UsageError(f"{state.spec.name} has no checkpoint at step {self.step}. The steps it has: {steps}")
        # Checked first, because asking for a rollback reopens even a finished job.
        verified = inventory.take(self.source, state, verify=matches)
        for checkpoint, entry in verified.entries.items():
            if matches(checkpoint) and not entry.missing():
                return entry
        reasons = "; ".join(each.message for each in verified.damage if matches(each.checkpoint))
        raise DamagedError(f"the checkpoint at step {self.step} is not usable: {reasons}")
