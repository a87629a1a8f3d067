"""Staying with a job whose controller runs in a scheduler's allocation, somewhere else."""

import time

from outlast import disk
from outlast.cli import steer
from outlast.cli.console import Console
from outlast.cli.endings import report_ending
from outlast.control import job as jobs
from outlast.control.status import schedulers_word
from outlast.errors import Exit
from outlast.journal import log
from outlast.journal.directory import JobDirectory

_POLL, _LONGEST_ASKING = 0.5, 60.0


def follow(directory: JobDirectory, seq: int, console: Console, *, repeatable: bool) -> int:
    """Tells what happens after event `seq`. The job does not depend on this process."""
    try:
        return _follow(directory, seq, console, repeatable)
    except KeyboardInterrupt:
        console.say("Saving and suspending, on Ctrl-C. Press Ctrl-C again to leave that to the job.")
        steer.end(directory, "suspend", console)
        code = report_ending(directory, jobs.read(directory)[0], console, repeatable=repeatable)
        return Exit.INTERRUPTED if code == Exit.RESUMABLE else code


def _follow(directory: JobDirectory, seq: int, console: Console, repeatable: bool) -> int:
    journal, stirred_at, asked_at = log.Follower(directory.journal), 0.0, 0.0
    while True:
        now, (state, live) = time.monotonic(), jobs.read(directory)
        position = log.position(directory.journal)
        for entry in journal.news():
            if entry.seq > seq:
                seq, stirred_at = entry.seq, now
                console.event(entry.event, state)
        console.progress(state, live)
        if state.outcome:
            return report_ending(directory, state, console, repeatable=repeatable)
        if now > max(stirred_at, asked_at) + min(_LONGEST_ASKING, max(5.0, (asked_at - stirred_at) / 2)):
            asked_at, word = now, schedulers_word(directory, state)
            if word and word.state == "FAILED" and position == log.position(directory.journal):
                console.say(f"{word.reason}. `outlast resume {directory.handle}` carries on.")
                console.quote(disk.tail(directory.controller_log, 5))
                return Exit.NO_CAPACITY if word.cause == "no_capacity" else Exit.RESUMABLE
        time.sleep(_POLL)
