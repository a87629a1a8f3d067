"""What driving LAMMPS costs, against the same binary by itself."""

import os
import re
import subprocess
import time
from pathlib import Path

import psutil
from harness import OUTLAST, job, row, until

ROUNDS = 3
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
TIMED = MELT.format(cells=20) + "shell sh tally > before\nrun 2000\nshell sh tally > after\n"
TALLY = """date +%s%N
for process in /proc/[0-9]*; do
    [ "$process/cwd" -ef . ] && read -r name < "$process/comm" && [ "$name" != sh ] || continue
    for task in "$process"/task/*; do
        [ "$name" = lmp ] && [ "${task##*/}" = "${process##*/}" ] && role=main || role=other
        read -r times < "$task/schedstat" && echo "$role $times"
    done
done
"""
LOOP = (
    MELT.format(cells=3)
    + "variable i loop 10000\nlabel top\nfix drag all viscous $(v_i/1e6)\n"
    + "run 1 post no\nunfix drag\nnext i\njump SELF top\n"
)
COMMAND = ["lmp", "-in", "in.bench", "-screen", "none"]


def melt_beside_bare(every):
    """Two cores differ by more than the effect, so both runs take turns on one, and the kernel says what each used."""
    with job(COMMAND, checkpoint={"every": every}) as ours, job(COMMAND) as theirs:
        pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        for _ in range(ROUNDS):
            started = []
            for each, command in ((ours, [OUTLAST, "run", "--fresh"]), (theirs, COMMAND)):
                (each.folder / "in.bench").write_text(TIMED)
                (each.folder / "tally").write_text(TALLY)
                started.append(subprocess.Popen([*pinned, *command], cwd=each.folder, stderr=subprocess.DEVNULL))
            assert [each.wait() for each in started] == [0, 0]
            yield time_on_a_core_of_its_own(ours) / time_on_a_core_of_its_own(theirs) - 1


def time_on_a_core_of_its_own(run):
    """All that its processes computed, plus the time in which LAMMPS stood idle."""
    (began, *before), (ended, *after) = (run.lines(name) for name in ("before", "after"))
    total = int(ended) - int(began)
    for sign, lines in ((-1, before), (1, after)):
        for role, running, queued, _ in map(str.split, lines):
            total += sign * (-int(queued) if role == "main" else int(running))
    return total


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
        return Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return ""


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OMPI_MCA_ess_singleton_isolated": "1"}
    long_loop()
    large_restart()
    row("32,000-atom melt, supervised", list(melt_beside_bare("never")), 1, "%", 100)
    # It has half of the core, so 20 s pass while it computes for 10.
    row("The same, with a checkpoint every 10 s", list(melt_beside_bare("20s")), 3, "%", 100)
