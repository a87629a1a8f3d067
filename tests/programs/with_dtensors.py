"""FSDP on CPU: parameters and the optimizer's state are DTensors, in shards of unequal size."""

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import outlast

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 10), torch.nn.Tanh(), torch.nn.Linear(10, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
torch.manual_seed(1 + dist.get_rank())
state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01), "rng": outlast.rng()}
with outlast.Checkpointer() as ckpt:
    done, state = ckpt.restore(state)
    for step in range(done + 1, 61):
        batch = torch.randn(4, 8)
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if ckpt.due(step):
            ckpt.save(step, state)
weights = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
if ckpt.rank == 0:
    np.save("weights.npy", weights.detach().numpy())
dist.destroy_process_group()
