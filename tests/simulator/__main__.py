"""Runs jobs through seeded faults, and checks the promises. In `tests`: python -m simulator [FIRST] [--count N]

One seed alone is told in full. The same seed always gives the same run.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from simulator import evictions
from simulator.faults import FAULTS
from simulator.sabotage import SABOTAGE
from simulator.world import World

from outlast.spec.model import Checkpoint, Every, Restart, Spec
from outlast.store.kernels import best_kernel

_TIMEOUT = 2.0


def draw_job(draw):
    nodes = draw.choice([1, 2, 2, 3, 3, 3, 4])
    checkpoint = Checkpoint(
        every=draw.choice([Every("steps", 3), Every("steps", 6), Every("time", _TIMEOUT / 2)]),
        redundancy=draw.choice(["none", "xor", "xor", "partner", "rs:2"][: [1, 4, 5, 5][nodes - 1]]),
        durable=draw.choice(["auto", "none"]),
        durable_every=draw.choice([0, 3 * _TIMEOUT]),
        keep=draw.choice([1, 2]),
    )
    shape = {"nodes": nodes, "spares": draw.choice([0, 0, 1]), "tasks_per_node": draw.choice([1, 1, 1, 2])}
    restart = Restart(heartbeat_timeout=_TIMEOUT, stop_grace=_TIMEOUT, max_failures=9)
    return Spec("job", "job", "/", notices="none", checkpoint=checkpoint, restart=restart, **shape)


def simulate(root, seed, verbose, with_evictions=False):
    draw = random.Random(seed)
    world = World(root, draw_job(draw), seed, elastic=draw.random() < 0.4, verbose=verbose)
    faults = evictions.bring_in(world) if with_evictions else FAULTS
    world.note(f"{world.cloud.traits} {world.spec}")

    def strike(fault):
        world.note(fault.__name__.upper())
        fault(world)

    def calm_down():
        world.last_step = max((worker.step for worker in world.workers), default=0) + 4

    # In bursts, as it is the fault during a recovery that finds mistakes.
    at = draw.choice([0, 1.5]) * _TIMEOUT
    for _ in range(draw.randint(2, 6)):
        at += _TIMEOUT * draw.choice([0.01, 0.3, 1.5, 2.5]) * draw.random()
        world.loop.call_at(at, strike, draw.choice(faults))
    world.loop.call_at(at + draw.choice([-0.5, 0.5, 1]) * _TIMEOUT, calm_down)
    world.run_the_command()
    world.loop.run_until(lambda: world.is_over, at + 60 * _TIMEOUT)
    world.promises.ended(world.state)
    return world.state.outcome


def in_its_own_process(seed, given, memory):
    if given.sabotage:
        SABOTAGE[given.sabotage]()
    with tempfile.TemporaryDirectory(dir=memory) as root:
        try:
            return seed, simulate(Path(root), seed, given.count == 1, given.evictions)
        except Exception as error:
            if given.count == 1:
                traceback.print_exc()
            return seed, f"BROKEN: {error if isinstance(error, AssertionError) else repr(error)}"
        finally:
            sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--sabotage", type=int, choices=SABOTAGE, help="break that promise, and stop once it is seen")
    parser.add_argument("--evictions", action="store_true", help="add clouds' notices, and machines that mend")
    given, outcomes = parser.parse_args(), Counter()
    best_kernel()  # Loaded once, and not in every run.
    with (
        tempfile.TemporaryDirectory(prefix="outlast-simulator-", dir="/dev/shm") as memory,
        multiprocessing.get_context("fork").Pool(min(given.jobs, given.count), maxtasksperchild=1) as pool,
    ):
        seeds = range(given.first, given.first + given.count)
        for seed, outcome in pool.imap(partial(in_its_own_process, given=given, memory=memory), seeds):
            outcomes[outcome.partition(":")[0]] += 1
            if outcome.startswith("BROKEN"):
                print(f"seed {seed}: {outcome}", flush=True)
                if f"promise {given.sabotage} " in outcome:
                    break
    print(json.dumps(outcomes))
    return "BROKEN" in outcomes


if __name__ == "__main__":
    # The order of sets is part of a run.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"})
    sys.exit(main())
