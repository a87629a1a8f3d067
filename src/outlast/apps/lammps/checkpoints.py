"""Taking a checkpoint between two pieces of a run, and coming back to one."""

import shutil
import time
from pathlib import Path

from outlast.apps.lammps import restart_file
from outlast.apps.lammps.gate import Gate
from outlast.apps.lammps.rebuild import Rebuilder
from outlast.apps.lammps.state import Run, State
from outlast.apps.lammps.voice import Voice
from outlast.apps.lammps.workspace import Workspace
from outlast.apps.session import Session
from outlast.errors import CheckpointError

RESTART = "lammps.restart"
_BODIES = f"{RESTART}.rigid"
_WORTH_IT = 20
"""Work of so many times a checkpoint's cost."""
_SOME_TIME = 30.0
_MOST_SHRINKS = 8


class Checkpoints:
    def __init__(self, session: Session, state: State, voice: Voice, workspace: Workspace) -> None:
        self._session, self._state, self._voice, self._workspace = session, state, voice, workspace
        self.rebuilder = Rebuilder(voice, state, workspace)
        self._saved_steps, self._saved_at, self._cost = state.steps, time.monotonic(), 0.0
        probe = voice.path(session.private / "board")
        is_here = not set(probe) & set("%*(),'\"$#") and voice.channel.ask(f"$(is_file({probe}))") == ["1"]
        self._exchange = session.private if is_here else workspace.folder
        """Where the first rank, which may be on another node, reads and writes restart files."""

    @property
    def planned(self) -> int | None:
        """The count of steps at which the next is due."""
        every = self._session.every_steps
        return (self._saved_steps // every + 1) * every if every else None

    @property
    def is_due(self) -> bool:
        return self._session.wanted or (self.planned is not None and self._state.steps >= self.planned)

    def is_last_chance(self, steps_ahead: int, step_time: float | None) -> bool:
        """Whether one would fall due in a stretch that allows none, with work at stake."""
        settings, unsaved = self._session.settings, time.monotonic() - self._saved_at
        if settings.every == "never" or self._state.steps == self._saved_steps:
            return False
        if self.planned:
            return self._state.steps + steps_ahead >= self.planned
        interval = settings.every_amount or _SOME_TIME
        return unsaved >= _WORTH_IT * self._cost and (not step_time or unsaved + steps_ahead * step_time >= interval)

    def take(self, run: Run, gate: Gate) -> None:
        started, voice, restart = time.perf_counter(), self._voice, self._exchange / RESTART
        voice.hush(run.place, was_cut=run.at > run.leg_first)
        self._write(restart)
        self.rebuilder.renew(gate.renewed, restart, run.at, continuing=_is_continuing(run))
        voice.channel.flush()
        self.rebuilder.note_restart_turn()

        def fill(folder: Path) -> State:
            shutil.move(restart, folder / RESTART)
            if (self._exchange / _BODIES).exists():
                shutil.copy(self._exchange / _BODIES, folder)
            self._workspace.pump()
            self._workspace.mark()
            self._state.grid = voice.channel.log.grid
            return self._state

        self._session.progress(self._state.steps, self._state.total_steps)
        self._session.save(fill, started)
        self.rebuilder.reopen_dumps(item for item in gate.renewed if item.words[0] == "dump")
        self._saved_steps, self._saved_at, self._cost = (
            self._state.steps,
            time.monotonic(),
            time.perf_counter() - started,
        )

    def _write(self, restart: Path) -> None:
        setup, channel = self._state.setup, self._voice.channel
        known = setup.boundaries
        self._settle_margins()
        channel.do("write_restart", self._voice.path(restart))
        channel.sync()
        if not restart_file.is_whole(restart):
            raise CheckpointError(f"LAMMPS left {restart} unfinished. Is there room for it?")
        setup.boundaries = restart_file.boundaries(restart)
        if setup.boundaries != known and "s" in setup.boundaries:
            self._write(restart)

    def _settle_margins(self) -> None:
        """A shrink-wrapped box has a margin in proportion to its first size, which for a resume is the present one."""
        faces = self._state.setup.boundaries
        box, earlier = list[float](), None
        for _ in range(_MOST_SHRINKS if "s" in faces and "m" not in faces else 0):
            if box != earlier:
                self._voice.channel.send(f"change_box all {'xxyyzz'[faces.index('s')]} delta 0 0 units box")
                box, earlier = self._voice.box(), box

    def restore(self, run: Run) -> None:
        folder = self._session.restored
        if self._exchange != self._session.private:
            folder = self._exchange
            for name in (RESTART, _BODIES):
                if (self._session.restored / name).exists():
                    shutil.copy(self._session.restored / name, folder)
        if not self.rebuilder.everything(folder / RESTART, run.at, continuing=_is_continuing(run)):
            self._session.warn("LAMMPS has another number of ranks than before, so results agree only to rounding")
        self._voice.channel.sync()
        # It is as large as the checkpoint, and may be in memory.
        for each in (folder, self._session.restored):
            (each / RESTART).unlink(missing_ok=True)


def _is_continuing(run: Run) -> bool:
    return run.at > run.leg_first or not run.pre
