"""Data-parallel training that ends with the same weights, bit for bit, however often it is interrupted."""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import outlast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.set_num_threads(1)  # the number of threads changes the rounding, so it must not depend on the node

torch.manual_seed(0)
inputs = torch.randn(6144, 32)
targets = torch.sin(inputs @ torch.randn(32, 4))
net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 4))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
torch.manual_seed(1 + rank)


def batch(step, size=64):
    """A function of the step alone, so that the position in the epoch needs no saving."""
    epoch, position = divmod(step - 1, len(inputs) // (size * world_size))
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
    chosen = order[rank::world_size][position * size : (position + 1) * size]
    return inputs[chosen], targets[chosen]


# DDP regroups its gradients after a process's first pass, and from three ranks up that changes the rounding.
# With one pass thrown away, a resumed process sums them in the same order as an unbroken one.
model(inputs[:2]).sum().backward()

state = {"model": net, "optimizer": optimizer, "scheduler": scheduler, "rng": outlast.rng()}
with outlast.Checkpointer(replicated=["model", "optimizer", "scheduler"], total_steps=args.steps) as ckpt:
    done, state = ckpt.restore(state)
    for step in range(done + 1, args.steps + 1):
        x, y = batch(step)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        if ckpt.due(step):
            ckpt.save(step, state)

if rank == 0:
    np.save("weights.npy", nn.utils.parameters_to_vector(net.parameters()).detach().numpy())
    with torch.no_grad():
        print(f"loss after {args.steps} steps: {nn.functional.mse_loss(net.eval()(inputs), targets):.6f}")
dist.destroy_process_group()
