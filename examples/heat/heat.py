"""Heat spreading through a plate. Each rank owns a band of rows and trades its edges with its neighbours."""

import argparse

import numpy as np
from halo import Ranks

import outlast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=250, help="rows and columns of the plate")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--output", default="temperature.npy")
args = parser.parse_args()

ranks = Ranks()
rows = np.array_split(range(args.size), ranks.size)[ranks.rank]

# One ring of cells around the band: a neighbour's edge, or the plate's fixed border.
grid = np.zeros((len(rows) + 2, args.size + 2))
if ranks.rank == 0:
    grid[0] = 100.0
sparks = np.random.default_rng(ranks.rank)


def advance():
    ranks.exchange_edges(grid)
    inner = grid[1:-1, 1:-1]
    inner += 0.2 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:] - 4 * inner)
    inner[sparks.integers(len(rows)), sparks.integers(args.size)] += 50.0


# All that the next step depends on. Leave the generator out, and `outlast drill` will tell you.
state = {"grid": grid, "sparks": sparks}

with outlast.Checkpointer(total_steps=args.steps) as ckpt:
    done, state = ckpt.restore(state)  # fills grid and sparks in place; 0 on a first run
    for step in range(done + 1, args.steps + 1):
        advance()
        if ckpt.due(step):
            ckpt.save(step, state)

plate = ranks.gather(grid[1:-1, 1:-1])
if ranks.rank == 0:
    np.save(args.output, plate)
    print(f"mean temperature after {args.steps} steps: {plate.mean():.12f}")
