"""The Hugging Face Trainer on a tiny GPT-2, with dropout and shuffling."""

import os

import numpy as np
import torch
import transformers

from outlast.huggingface import OutlastCallback

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (100, 8))]
arguments = transformers.TrainingArguments(
    "out",
    max_steps=40,
    per_device_train_batch_size=4,
    save_strategy="no",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
callback = OutlastCallback()
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
trainer.train(resume_from_checkpoint=None if os.environ.get("FORGET") else callback.checkpoint)
if trainer.is_world_process_zero():
    np.save("weights.npy", torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
