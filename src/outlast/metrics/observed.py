"""A job directory's ledger, as it stands now."""

import time

from outlast.journal import lease, log
from outlast.journal.directory import JobDirectory
from outlast.metrics.history import History
from outlast.metrics.ledger import Ledger
from outlast.metrics.watched import WatchedHistory, WatchedLedger, history_from


def ledger_of(directory: JobDirectory, history: History | None = None) -> Ledger:
    if not history:
        history = history_from(next(entries := log.read(directory.journal)))
        for entry in entries:
            history.add(entry)
    now, kind = time.time(), WatchedLedger if isinstance(history, WatchedHistory) else Ledger
    return kind(history, now, None if history.outcome else _watched_until(directory, now))


def _watched_until(directory: JobDirectory, now: float) -> float:
    _, alive = lease.holder(directory.lease) or (None, False)
    if alive:
        return now
    beat = lease.last_beat(directory.lease) or 0
    # A controller on another host is known only by its heartbeat, which NFS shows late.
    return now if alive is None and now - beat < lease.TAKEOVER_SILENCE else beat
