"""What the commands do to a job before a controller runs it."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from outlast.control import policy
from outlast.control.job import HeldJob
from outlast.control.loop import Controller
from outlast.control.rollback import StartingPoint
from outlast.control.state import State
from outlast.errors import JournalError, OutlastError, UsageError
from outlast.journal import events as ev
from outlast.journal.directory import JobDirectory
from outlast.journal.events import Wish
from outlast.spec.changes import changes
from outlast.spec.model import Spec
from outlast.units import listing, plural


def obstacles(spec: Spec) -> list[str]:
    """What is sure to stop the job, as far as can be told from here."""
    found = []
    if unset := [name for name in spec.secrets if name not in os.environ]:
        found.append(f"secrets: {listing(unset, 20)} must be set in this environment, to be passed on to the job")
    program = spec.argv[0]
    search = spec.env.get("PATH", os.environ.get("PATH"))
    runnable = shutil.which(str(Path(spec.workdir, program)) if "/" in program else program, path=search)
    if not runnable and not spec.capacity.startup_script:
        hint = ". For a shell line, give `command` as one string, or use sh -c" if " " in program else ""
        problem = "is not executable" if "/" in program and Path(spec.workdir, program).exists() else "was not found"
        found.append(f"command: {program!r} {problem}{hint}")
    if scratch := spec.checkpoint.scratch:
        existing = next(path for path in (Path(scratch), *Path(scratch).parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            found.append(f"checkpoint.scratch: cannot make {scratch}, as {existing} is not a writable folder")
    return found


def conflicts(directory: JobDirectory, state: State, spec: Spec) -> list[str]:
    """Changes of settings that would make the job's checkpoints wrong."""
    if spec.world_size == state.spec.world_size or not (state.marks or state.rollback or directory.witness.exists()):
        return []
    return [
        f"the checkpoints of {spec.name} were saved by {plural(state.spec.world_size, 'rank')} and cannot be "
        f"restored by {spec.world_size}. Keep nodes and tasks_per_node as they were, or start over with --fresh."
    ]


def begin(job: HeldJob, spec: Spec, *, fresh: bool = False, start: StartingPoint | None = None) -> None:
    """Create the job, or ready an existing one to go on with these settings."""
    if fresh:
        _move_aside(job)
    job.load()
    if not job.exists:
        job_id = secrets.token_hex(8)
        asked = [start.bring_into(job.directory, job_id, spec)] if start else []
        job.record([ev.JobCreated(job_id, spec), *asked])
        return
    state = job.state
    rollback = start.find_in(job.directory, state) if start else None
    outcome = state.ending.outcome if state.ending else None
    if outcome in ("finished", "cancelled") and not state.outcome:
        Controller(job).run()
    changed = changes(state.spec, spec)
    if outcome == "cancelled" and not rollback:
        raise OutlastError(
            f"{spec.name} was cancelled. Start it over with --fresh, or from a checkpoint with --from STEP."
        )
    if outcome == "finished" and not rollback:
        ignored = f" These changes were not applied: {'; '.join(changed)}." if changed else ""
        job.audience.say(f"{spec.name} has already finished.{ignored} To run it again, add --fresh or --from STEP.")
        return
    if found := conflicts(job.directory, state, spec):
        raise UsageError("\n".join(found))
    events: list[ev.Event] = [ev.SettingsChanged(spec, tuple(changed))] if changed else []
    events += [rollback] if rollback else []
    job.record([*events, *[ev.JobResumed()] * bool(outcome)])


def detach(directory: JobDirectory, stalls: Mapping[int, int] | None = None) -> "subprocess.Popen[bytes]":
    """Start a controller that outlives this process, for a job that is ready and not held."""
    options = [str(word) for pair in (stalls or {}).items() for word in ("--stall", *pair)]
    directory.logs.mkdir(exist_ok=True)
    with directory.controller_log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "outlast", "_control", str(directory.path), *options],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def end(job: HeldJob, wish: Wish) -> None:
    """Suspend or cancel a job that has no controller, by becoming it."""
    job.record(policy.grant(job.state, wish))
    if not job.state.outcome:
        Controller(job).run()


def _move_aside(job: HeldJob) -> None:
    try:
        job.load()
        if not job.exists:
            return
        end(job, "cancel")
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(job.state.created))}-{job.state.id[:6]}"
    except JournalError:
        name = f"damaged-{secrets.token_hex(3)}"
    job.audience.say(f"Starting afresh. The earlier run is in {job.directory.move_run_aside(name)}.")
