"""The share of its time that one DDP job spends on work that is kept, while something dies every 30 s.

python benchmarks/goodput.py [KILLS]
"""

import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from harness import ISOLATED, job, until

PERIOD, KILLS = 30.0, int(sys.argv[1]) if sys.argv[1:] else 4
TRAIN = [sys.executable, str(Path(__file__).resolve().with_name("goodput_worker.py"))]
ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
PEERS = {
    "torchrun --max-restarts": [*TORCHRUN, "--max-restarts=99", "--monitor-interval=0.05", *TRAIN[1:]],
    "bash retry loop": ["bash", "-c", 'until "$@"; do :; done', "bash", *TORCHRUN, *TRAIN[1:]],
}


@contextmanager
def under_outlast(steps):
    checkpoint = {"every": f"{steps} steps", "durable": "none", "scratch": "/dev/shm"}
    restart = {"preload": ["torch", "torch._dynamo"], "max_failures": 99}
    with job(TRAIN, nodes=2, spares=1, env=ENV, checkpoint=checkpoint, restart=restart) as running:
        running.outlast("submit")
        yield running


@contextmanager
def under_a_peer(command, steps):
    """Its checkpoints are on storage that no loss touches, and a lost node is back at once. Both favour it."""
    with job(TRAIN) as running:
        env = os.environ | ENV | {"SAVE_EVERY": str(steps)}
        peer = psutil.Popen([*ISOLATED, *command], cwd=running.folder, env=env, stderr=subprocess.DEVNULL)
        try:
            yield running
        finally:
            for process in [peer, *peer.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def kill_a_rank(running):
    os.kill(int((running.folder / "pid-1").read_text()), signal.SIGKILL)


def lose_a_node(running):
    node = running.json("status")["nodes"][1]
    os.kill(node["agent_pid"], signal.SIGKILL)
    shutil.rmtree(node["scratch"], ignore_errors=True)


def steps_of(running):
    """Each has its number, when it ended, how long it computed, and how long it then saved."""
    return [json.loads(line) for line in running.lines("steps")]


def best_interval(start):
    """Young's, in steps, from a short run with no faults."""
    with start(10) as running:
        steps = until(lambda: len(found := steps_of(running)) > 120 and found)[40:]
    plain = statistics.median(computed for _, _, computed, _ in steps)
    cost = (steps[-1][1] - steps[0][1] - plain * (len(steps) - 1)) / (len(steps) / 10)
    cost = max(cost, statistics.median(saved for *_, saved in steps if saved))
    return max(1, round(math.sqrt(2 * cost * PERIOD) / plain)), plain


def goodput(start, fault):
    interval, step_time = best_interval(start)
    with start(interval) as running:
        until(lambda: len(steps_of(running)) > 150)
        began = time.time()
        for turn in range(KILLS):
            # Spread evenly over the interval, so that no supervisor is lucky in how much was unsaved.
            time.sleep(max(0, began + (turn + 0.3) * PERIOD - time.time()))
            seen = len(steps_of(running))
            until(lambda seen=seen, at=int(interval * (turn + 0.5) / KILLS): _has_reached(running, seen, at, interval))
            fault(running)
        time.sleep(max(0, began + KILLS * PERIOD - time.time()))
        steps = [each for each in steps_of(running) if each[1] >= began]
    return (steps[-1][0] - steps[0][0]) * step_time / (steps[-1][1] - steps[0][1]), interval * step_time


def _has_reached(running, seen, offset, interval):
    return any(step % interval == offset for step, *_ in steps_of(running)[seen:])


def show(name, result, peers_loss=None):
    share, interval = result
    against = "" if peers_loss is None else f", losing {(1 - share) / peers_loss:.2f} of what the best peer does"
    print(f"{name:<36}{share:7.1%}, saving every {interval:.1f} s{against}", flush=True)
    return 1 - share


if __name__ == "__main__":
    losses = [
        show(name, goodput(lambda steps, command=command: under_a_peer(command, steps), kill_a_rank))
        for name, command in PEERS.items()
    ]
    show("outlast, a rank killed", goodput(under_outlast, kill_a_rank), min(losses))
    show("outlast, a node and its disk lost", goodput(under_outlast, lose_a_node), min(losses))
    print("target: at least 95 %, and at most 0.33 of the best peer's loss")
