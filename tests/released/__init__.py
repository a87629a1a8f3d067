"""What releases have stored and offered. Every later version has to honour it, so files here are only ever added."""

from pathlib import Path

HERE = Path(__file__).parent
JOB = HERE / "1" / "job"
SCRATCH = HERE / "1" / "scratch"
