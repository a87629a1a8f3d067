"""The same DDP training under each supervisor. A step is padded to 0.1 s, as if it waited for an accelerator."""

import itertools
import json
import os
import time
from pathlib import Path

from training import Training

training = Training(1024, 8, fused=True)
for step in itertools.count(training.done + 1):
    began = time.time()
    training.advance()
    time.sleep(max(0, began + 0.1 - time.time()))
    computed = time.time()
    if is_due := training.ckpt.due(step) if training.ckpt else step % int(os.environ["SAVE_EVERY"]) == 0:
        training.save(step)
    if training.rank == 0:
        with Path("steps").open("a") as file:
            print(json.dumps([step, time.time(), computed - began, (time.time() - computed) * is_due]), file=file)
