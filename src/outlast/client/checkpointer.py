"""The library's front door."""

import operator
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, Self, SupportsIndex, TypeVar

from outlast.client.supervised import Supervised
from outlast.errors import CheckpointError
from outlast.units import parse_duration
from outlast.wire.worker import FOLDER_VARIABLE

State = TypeVar("State")
_MAX_STEP = 10**18 - 1


class _Session(Protocol):
    rank: int
    world_size: int
    every_steps: int

    @property
    def saved_step(self) -> int | None: ...
    def restore(self, state: Any, *, strict: bool) -> Any: ...
    def called_for(self, step: int) -> bool: ...
    def save(self, step: int, state: Any) -> None: ...
    def wait(self) -> str | None: ...
    def busy(self, seconds: float) -> None: ...
    def close(self) -> None: ...


class Checkpointer:
    """Saves and restores one rank's state.

        with outlast.Checkpointer() as ckpt:
            done, state = ckpt.restore(state)
            for step in range(done + 1, total + 1):
                advance(state)
                if ckpt.due(step):
                    ckpt.save(step, state)

    `total_steps`, if given, lets `run` and `status` show the time left.
    """

    def __init__(self, *, total_steps: int | None = None) -> None:
        total = None if total_steps is None else operator.index(total_steps)
        if not (folder := os.environ.get(FOLDER_VARIABLE)):
            raise CheckpointError("this process was not started by outlast: run it with `outlast run -- COMMAND`")
        self._session: _Session = Supervised(Path(folder), total)
        self._pid, self._open = os.getpid(), True
        self._ready = self._session.saved_step is None
        self._step, self._was_due = 0, False
        self._has_saved = False
        self._busy_until: list[float] = []

    @property
    def rank(self) -> int:
        return self._session.rank

    @property
    def world_size(self) -> int:
        return self._session.world_size

    def restore(self, state: State, *, strict: bool = True) -> tuple[int, State]:
        """The saved step and the state as it was then, or 0 and `state` untouched on a first run.

        Writable arrays, generators, dicts and lists are restored in place; other leaves are replaced.
        `strict=False` lets `state` have keys that the checkpoint lacks.
        """
        self._require_open()
        if self._has_saved:
            raise CheckpointError("restore() comes before the first save(): its checkpoint may be gone by now")
        if (step := self._session.saved_step) is None:
            return 0, state
        state = self._session.restore(state, strict=strict)
        self._ready, self._step, self._was_due = True, step, False
        return step, state

    def due(self, step: SupportsIndex) -> bool:
        """Whether to save now. Call it on every rank after every step: all get the same answer."""
        if type(step) is not int or not self._step < step <= _MAX_STEP or not self._ready:
            step = self._checked(step)
            if step == self._step:
                return self._was_due
            if step < self._step:
                raise ValueError(f"due() takes increasing steps, but got {step} after {self._step}")
        every = self._session.every_steps
        self._was_due = self._session.called_for(step) or (every > 0 and step // every > self._step // every)
        self._step = step
        return self._was_due

    def save(self, step: SupportsIndex, state: object) -> None:
        """Copy `state` and return; protecting it goes on in the background. Every rank must save the step."""
        self._session.save(self._checked(step), state)
        self._has_saved = True

    def wait(self) -> None:
        """Return when the last save is protected, or raise CheckpointError with the reason it will not be."""
        self._require_open()
        if reason := self._session.wait():
            raise CheckpointError(reason)

    @contextmanager
    def busy(self, duration: str | float | timedelta) -> Iterator[None]:
        """Announce that no step will come for up to `duration` ("30m", or seconds), and that this is no hang."""
        self._require_open()
        if isinstance(duration, timedelta):
            duration = duration.total_seconds()
        seconds = parse_duration(duration) if isinstance(duration, str) else min(float(duration), 1e9)
        self._busy_until.append(time.monotonic() + seconds)
        try:
            self._announce_busy()
            yield
        finally:
            self._busy_until.pop()
            if self._open:
                self._announce_busy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not self._open or os.getpid() != self._pid:
            return
        try:
            # The work is done, so a save that others skipped or a store that is down is no reason to fail.
            if error_type is None and (reason := self._session.wait()):
                warnings.warn(f"outlast: {reason}", RuntimeWarning, stacklevel=2)
        finally:
            self._open = self._ready = False
            self._session.close()

    def _announce_busy(self) -> None:
        self._session.busy(max(self._busy_until, default=0) - time.monotonic())

    def _checked(self, step: SupportsIndex) -> int:
        self._require_open()
        if not self._ready:
            raise CheckpointError(
                f"there is a checkpoint at step {self._session.saved_step}: call restore() first, "
                "or start over with `outlast run --fresh`"
            )
        if not 0 < (number := operator.index(step)) <= _MAX_STEP:
            raise ValueError(f"steps are positive (0 means that nothing was saved), but got {number}")
        return number

    def _require_open(self) -> None:
        if not self._open:
            raise CheckpointError("this Checkpointer is closed: its `with` block has ended")
        if os.getpid() != self._pid:
            raise CheckpointError("a Checkpointer can only be used by the process that made it")
