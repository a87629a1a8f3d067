"""Lightning on several ranks. Checkpoints fall on the ends of epochs, where its own resume is exact."""

import os

import lightning
import numpy as np
import torch

from outlast.lightning import OutlastCallback


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
data = torch.randn(80, 8)
sampler = torch.utils.data.DistributedSampler(data, 2, int(os.environ["RANK"]), shuffle=False)
callback, model = OutlastCallback(), Model()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(
    max_steps=60,
    accelerator="cpu",
    strategy="ddp",
    num_nodes=2,
    accumulate_grad_batches=2,
    callbacks=[callback],
    **quiet,
)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=2, sampler=sampler), ckpt_path=callback.checkpoint)
if trainer.is_global_zero:
    np.save("weights.npy", model.net.weight.detach().numpy())
