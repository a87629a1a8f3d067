"""What driving LAMMPS costs, against the same binary by itself."""

import os
import re
import subprocess
import time

import psutil
from harness import OUTLAST, job, row, until

ROUNDS = 4
MELT = """units lj
lattice fcc 0.8442
region cell block 0 {cells} 0 {cells} 0 {cells}
create_box 1 cell
create_atoms 1 box
mass 1 1.0
pair_style lj/cut 2.5
pair_coeff * * 1.0 1.0
neigh_modify delay 0 every 20 check no
velocity all create 1.44 4711 loop geom
fix move all nve
"""
TIMED = MELT.format(cells=20) + "shell date +%s.%N > times\nrun 2000\nshell date +%s.%N >> times\n"
LOOP = (
    MELT.format(cells=3)
    + "variable i loop 10000\nlabel top\nfix drag all viscous $(v_i/1e6)\n"
    + "run 1 post no\nunfix drag\nnext i\njump SELF top\n"
)
COMMAND = ["lmp", "-in", "in.bench", "-screen", "none"]


def melt_beside_bare(every):
    """Side by side, so that both meet the same noise, each with a core to itself for all of its processes."""
    with job(COMMAND, checkpoint={"every": every}) as ours, job(COMMAND) as theirs:
        cores = sorted(os.sched_getaffinity(0))[:2]
        for turn in range(ROUNDS):
            started = []
            for each, command, core in zip(
                (ours, theirs), ([OUTLAST, "run", "--fresh"], COMMAND), cores[:: (-1) ** turn], strict=True
            ):
                (each.folder / "in.bench").write_text(TIMED)
                started.append(
                    subprocess.Popen(["taskset", "-c", str(core), *command], cwd=each.folder, stderr=subprocess.DEVNULL)
                )
            assert [each.wait() for each in started] == [0, 0]
            one, other = (float(each.lines("times")[1]) - float(each.lines("times")[0]) for each in (ours, theirs))
            yield one / other - 1


def long_loop():
    with job(COMMAND, checkpoint={"every": "9990 steps"}) as looping:
        (looping.folder / "in.bench").write_text(LOOP)
        spans = []
        for command in (COMMAND, [OUTLAST, "run"], [OUTLAST, "run", "--from", "9990"]):
            started = time.perf_counter()
            subprocess.run(command, cwd=looping.folder, check=True, capture_output=True)
            spans.append(time.perf_counter() - started)
    row("10,000 turns of a loop, from the start", spans[1:2], None, "s", yardstick=("bare", spans[:1]))
    row("Resuming at turn 9,990, and finishing", spans[2:], 5, "s", yardstick=("bare", spans[:1]))


def large_restart():
    with job(COMMAND, checkpoint={"every": "1 step"}) as large:
        (large.folder / "in.bench").write_text(MELT.format(cells=130).replace("2.5", "1.0") + "run 2\n")
        run = subprocess.Popen([OUTLAST, "run"], cwd=large.folder, stderr=subprocess.DEVNULL)
        peaks = {}

        def is_over():
            for process in psutil.process_iter(["cwd", "cmdline"]):
                words = process.info["cmdline"] or []
                role = "adapter" if "wrap" in words else "agent" if "outlast.agent" in words else None
                if role and (peak := re.search(r"VmHWM:\s*(\d+)", _status(process))):
                    peaks[role] = max(peaks.get(role, 0), int(peak[1]) * 1024)
            return run.poll() is not None

        until(is_over)
        size = large.json("checkpoint", "list")["checkpoints"][-1]["size"]
    for role, peak in peaks.items():
        row(f"Peak memory of the {role}, {size / 1e6:.0f} MB restart", [peak], 200, "MB", 1e-6)


def _status(process):
    try:
        with open(f"/proc/{process.pid}/status") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return ""


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OMPI_MCA_ess_singleton_isolated": "1"}
    row("32,000-atom melt, supervised", list(melt_beside_bare("never")), 1, "%", 100)
    row("The same, with a checkpoint every 10 s", list(melt_beside_bare("10s")), 3, "%", 100)
    long_loop()
    large_restart()
