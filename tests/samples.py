"""Other people's real failure traces, as the CSV that `--trace` takes. They are not part of this project."""

import csv
import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

DAY = 86400
FLEET_BEGAN = datetime(2024, 3, 30, tzinfo=UTC).timestamp()


def shared(name):
    folder = os.environ.get("OUTLAST_TEST_DATA")
    if not folder:
        pytest.skip(f"OUTLAST_TEST_DATA does not name a folder with {name}")
    return Path(folder, name)


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("time", "kind", "name", "event"), *rows])
    return path


def fleet_faults():
    """400 GPU servers over 348 days: Shou et al., InfiniteHBD, SIGCOMM 2025."""
    changes = {"fault_start": "down", "fault_end": "up"}
    return [
        (round(FLEET_BEGAN + each["event_time"] * DAY, 2), "node", each["node_id"], changes[each["event_type"]])
        for each in json.loads(shared("infinitehbd-fault_trace.json").read_text())
    ]


def preemptible_lifetimes():
    """1,442 preemptible machines: Sharma, Kadupitiya and Jadhao, arXiv 1911.05160."""
    rows = []
    with shared("gce-preemptible-lifetimes.csv").open() as file:
        for number, each in enumerate(csv.DictReader(file)):
            ended = datetime.fromisoformat(each["created_utc"]).timestamp() + float(each["lifetime_s"])
            rows.append((each["created_utc"], "node", f"vm-{number}", "created"))
            rows.append((ended, "node", f"vm-{number}", "failed" if each["ended_by"] == "preempted" else "finished"))
    return rows
