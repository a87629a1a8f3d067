"""Running real jobs for the benchmarks."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

OUTLAST = str(Path(sys.executable).with_name("outlast"))
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
"""torchrun listens on every interface, so it gets a network of its own."""


def until(condition):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return result


class Job:
    def __init__(self, folder):
        self.folder = folder

    def outlast(self, *arguments):
        done = subprocess.run([OUTLAST, *arguments], cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.outlast(*arguments, "--json"))

    def lines(self, name):
        path = self.folder / name
        return path.read_text().split("\n")[:-1] if path.exists() else []


@contextmanager
def job(command, **keys):
    with tempfile.TemporaryDirectory() as folder:
        made = Job(Path(folder))
        (made.folder / "outlast.yaml").write_text(
            json.dumps({"name": "bench", "command": command, "notices": "none"} | keys)
        )
        try:
            yield made
        finally:
            if (made.folder / ".outlast").exists():
                made.outlast("cancel")


def timed(work, repeats):
    samples = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        samples.append(time.perf_counter() - started)
    return samples


def row(what, samples, target, unit, scale=1.0, yardstick=None):
    """The median and the worst, and the median as a multiple of something measured in the same run."""
    median, worst = statistics.median(samples), max(samples)
    ratio = f"{median / statistics.median(yardstick[1]):.1f} x {yardstick[0]}" if yardstick else ""
    verdict = "" if target is None else f"target {target:g}: {'met' if median * scale <= target else 'MISSED'}"
    print(f"{what:<44}{median * scale:8.3g} {unit:<7} worst {worst * scale:<7.3g} {verdict:<20}{ratio}", flush=True)
