"""In `tests`: `python -m released` pins what has been added to the surface. With a number, it also stores a job."""

import shutil
import sys
import tempfile
from pathlib import Path

from lab import Lab

from released import HERE
from released.jobs import describe, unpack
from released.surface import surface


def store(lab, target):
    describe(lab)
    lab.outlast("submit")
    for node in lab.reaches("durable", 20, attempt=2)["nodes"]:
        shutil.copytree(Path(node["scratch"], "checkpoints"), target / "scratch" / node["name"] / "checkpoints")
    lab.outlast("suspend")
    shutil.copytree(lab.directory().path, target / "job", ignore=shutil.ignore_patterns("identity.pem"))


with tempfile.TemporaryDirectory(prefix="outlast-release-") as folder:
    for name in "ab":
        Path(folder, name).mkdir()
    if sys.argv[1:]:
        store(lab := Lab(Path(folder, "a")), HERE / sys.argv[1])
        lab.close()
    unpack(lab := Lab(Path(folder, "b")))
    pinned = HERE / "surface.txt"
    lines = {*(pinned.read_text().splitlines() if pinned.exists() else ()), *surface(lab)}
    pinned.write_text("".join(f"{line}\n" for line in sorted(lines)))
