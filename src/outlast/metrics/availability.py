"""Startup, uptime, times between interruptions and times to recover, of a job, a pool or a node.

The rules are GKE's: the first uptime counts as a time between interruptions, the last only if it ends in
failure, and first provisioning is no recovery.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

Change = Literal["created", "up", "down", "idle", "finished", "failed"]


class Figures(Struct, frozen=True):
    """None where it cannot be known."""

    startup_s: float | None = None
    uptime_s: float | None = None
    interruptions: int | None = None
    times_between_interruptions_s: Sequence[float] = ()
    times_to_recover_s: Sequence[float] = ()
    mtbi_s: float | None = None
    mttr_s: float | None = None


class Availability:
    """Idle time counts as neither up nor down. What was let go is interrupted only once it is wanted again."""

    def __init__(self) -> None:
        self.state: Literal["up", "down", "idle"] = "idle"
        self._since = self._uptime = 0.0
        self._created: float | None = None
        self._first_up: float | None = None
        self._starting = self._ended = False
        self.interruptions = 0
        self._between: list[float] = []
        self._recoveries: list[float] = []
        self._stretch: float | None = None
        """Uptime since the last interruption, if its start was seen."""
        self._outage: float | None = None
        """Downtime of the interruption under way."""

    def note(self, change: Change, time: float) -> None:
        self._pass(time)
        if change == "created":
            self._begin()
        elif change == "up":
            self._come_up()
        elif change in ("down", "failed"):
            self._go_down()
        else:
            self.state = "idle"
        if change == "finished":
            self._starting, self._stretch, self._outage = True, None, None
        self._ended = change in ("finished", "failed")

    def figures(self, now: float) -> Figures:
        startup = None
        if self._created is not None and (self._first_up is not None or not self._ended):
            startup = seconds((now if self._first_up is None else self._first_up) - self._created)
        between, recoveries = list(self._between), list(self._recoveries)
        return Figures(
            startup, self.uptime(now), self.interruptions, between, recoveries, mean(between), mean(recoveries)
        )

    def uptime(self, now: float) -> float:
        return seconds(self._uptime + (max(0.0, now - self._since) if self.state == "up" else 0))

    def downtime(self, now: float) -> float:
        """Of all interruptions, with the one under way. What has failed for good is not waiting for repair."""
        waiting = self.state == "down" and self._outage is not None and not self._ended
        return seconds(sum(self._recoveries) + (self._outage or 0) + (max(0.0, now - self._since) if waiting else 0))

    def _pass(self, time: float) -> None:
        elapsed = max(0.0, time - self._since)
        if self.state == "up":
            self._uptime, self._stretch = self._uptime + elapsed, (self._stretch or 0) + elapsed
        elif self.state == "down" and self._outage is not None:
            self._outage += elapsed
        self._since = max(self._since, time)

    def _begin(self) -> None:
        if self._created is None and self._first_up is None:
            self._created = self._since
        self.state, self._starting, self._stretch, self._outage = "down", True, None, None

    def _come_up(self) -> None:
        if self._first_up is None:
            self._first_up = self._since
        if self._outage is not None:
            self._recoveries.append(seconds(self._outage))
        self.state, self._starting, self._outage = "up", False, None

    def _go_down(self) -> None:
        if not self._starting and self._outage is None:
            self.interruptions += 1
            if self._stretch is not None:
                self._between.append(seconds(self._stretch))
            self._stretch, self._outage = None, 0.0
        self.state = "down"


def seconds(amount: float) -> float:
    """Without the noise that subtracting two epoch times leaves."""
    return round(float(amount), 6)


def mean(samples: Sequence[float]) -> float | None:
    return seconds(fmean(samples)) if samples else None
