"""The same DDP training under each supervisor. A step is padded to 0.1 s, as if it waited for an accelerator."""

import itertools
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters(), fused=True)
state, ckpt, done = {"net": net, "optimizer": optimizer}, None, 0
if "OUTLAST_RANK" in os.environ:
    import outlast

    ckpt = outlast.Checkpointer(replicated=state)
    done, _ = ckpt.restore(state)
elif Path("state.pt").exists():
    found = torch.load("state.pt")
    done = found.pop("step")
    for name, each in found.items():
        state[name].load_state_dict(each)
Path(f"pid-{rank}").write_text(str(os.getpid()))

for step in itertools.count(done + 1):
    began = time.time()
    optimizer.zero_grad()
    model(torch.randn(8, 1024)).square().mean().backward()
    optimizer.step()
    time.sleep(max(0, began + 0.1 - time.time()))
    computed = time.time()
    if is_due := ckpt.due(step) if ckpt else step % int(os.environ["SAVE_EVERY"]) == 0:
        if ckpt:
            ckpt.save(step, state)
        elif rank == 0:
            torch.save({"step": step} | {name: each.state_dict() for name, each in state.items()}, "state.tmp")
            Path("state.tmp").replace("state.pt")
    if rank == 0:
        with Path("steps").open("a") as file:
            print(json.dumps([step, time.time(), computed - began, (time.time() - computed) * is_due]), file=file)
