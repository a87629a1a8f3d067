"""What the batch back end keeps in the job directory."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct, field

from outlast import disk
from outlast.backends.batch.scheduler import Submission
from outlast.errors import JournalError
from outlast.processes import Process

_VERSION = 1


class Binding(Struct):
    """Which of the scheduler's jobs an allocation is."""

    name: str
    count: int
    job: str | None = None
    asked_at: float | None = None
    """Written before a submission, whose reply may be lost."""
    barred: str | None = None
    """The stay that asked for it, and cannot serve as it."""
    stay: str | None = None
    """The stay that has taken it up."""
    nodes: tuple[str, ...] = ()
    home: str | None = None
    launchers: list[Process] = field(default_factory=list)
    launched_at: float | None = None


class Script(Struct):
    """The user's own batch script, to submit again."""

    submission: Submission
    lineage: str
    settings: str
    """A digest of the job's settings as that script has them."""


class Records(Struct):
    version: int = _VERSION
    binding: Binding | None = None
    last_stay: str | None = None
    script: Script | None = None


def load(folder: Path) -> Records:
    try:
        found = msgspec.convert(json.loads((folder / "batch.json").read_bytes()), Records)
    except FileNotFoundError:
        return Records()
    if found.version > _VERSION:
        raise JournalError(f"{folder} was written by a newer outlast. Upgrade to open this job.")
    return found


def save(folder: Path, records: Records) -> None:
    disk.make_directory(folder)
    # A script may be in any encoding, and is for its owner's eyes.
    disk.write(folder / "batch.json", json.dumps(msgspec.to_builtins(records)).encode(), mode=0o600)
