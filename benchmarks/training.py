"""One DDP training, which saves through outlast when it runs under it, and else with torch.save."""

import os
from pathlib import Path

import torch
import torch.distributed as dist


class Training:
    def __init__(self, width, batch, **adam):
        dist.init_process_group("gloo")
        self.rank, self._shape = dist.get_rank(), (batch, width)
        net = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 512))
        self._model = torch.nn.parallel.DistributedDataParallel(net)
        self._state = {"net": net, "optimizer": torch.optim.Adam(net.parameters(), **adam)}
        self.ckpt, self.done = None, 0
        if "OUTLAST_RANK" in os.environ:
            import outlast

            self.ckpt = outlast.Checkpointer(replicated=self._state)
            self.done, _ = self.ckpt.restore(self._state)
        elif Path("state.pt").exists():
            saved = torch.load("state.pt")
            self.done = saved.pop("step")
            for name, each in saved.items():
                self._state[name].load_state_dict(each)
        Path(f"pid-{self.rank}").write_text(str(os.getpid()))

    def advance(self):
        self._state["optimizer"].zero_grad()
        self._model(torch.randn(self._shape)).square().mean().backward()
        self._state["optimizer"].step()

    def save(self, step):
        if self.ckpt:
            self.ckpt.save(step, self._state)
        elif self.rank == 0:
            torch.save({"step": step} | {name: each.state_dict() for name, each in self._state.items()}, "state.tmp")
            Path("state.tmp").replace("state.pt")
