"""What the commands add to a job that runs LAMMPS, GROMACS or NAMD."""

import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from outlast import disk
from outlast.apps import inputs
from outlast.apps.survey import Survey, survey
from outlast.control import job as jobs
from outlast.errors import UsageError
from outlast.journal.directory import JobDirectory
from outlast.spec import programs
from outlast.spec.model import Spec


def with_standard_input(command: Sequence[str], named: str | None = None) -> list[str]:
    """`lmp < in.melt` as `lmp -in in.melt`: a resume has no standard input to read again."""
    found = programs.recognise(command, named)
    if not found or found.app != "lammps" or {"-in", "-i"} & set(found.arguments):
        return list(command)
    mode = os.fstat(0).st_mode
    if stat.S_ISREG(mode) and (path := Path("/proc/self/fd/0").resolve()).exists():
        return [*command, "-in", str(path)]
    if not stat.S_ISCHR(mode) and (text := sys.stdin.buffer.read()):
        path = Path(f".outlast-script-{inputs.digest_text(os.fsdecode(text))[:12]}").absolute()
        disk.write(path, text)
        return [*command, "-in", str(path)]
    return list(command)


def surveyed(spec: Spec, directory: JobDirectory | None) -> tuple[Spec, Survey | None]:
    """The settings with the inputs' digests. `directory` is of a job that is to be continued, if there is one."""
    if not (found := survey(spec)):
        return replace(spec, inputs={}), None
    if not directory or not directory.exists():
        return replace(spec, inputs=found.inputs), found
    state, _ = jobs.read(directory)
    names = inputs.changed(state.spec.inputs, found.inputs, spec.checkpoint.accept_changes)
    if names and state.outcome == "finished":
        raise UsageError(f"{names[0]} has changed since {spec.name} finished. To run it anew, add --fresh.")
    if names and state.marks and state.outcome != "cancelled":
        raise UsageError(f"{inputs.refusal(names)}.")
    return replace(spec, inputs=found.inputs), found
