"""The programs that store.py times. Each sample is a pair: the work, and a memory copy of the whole state."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REPEATS = 7


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def memory_copy(size):
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return lambda: seconds(lambda: np.copyto(target, source))


def tensors(gibibytes):
    """Sizes as uneven as a transformer's, with its two Adam moments."""
    import torch

    torch.set_num_threads(1)
    layer = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
    sizes = [50257 * 768, 1024 * 768, *layer * 7] * 3
    scale = float(gibibytes) * (1 << 28) / sum(sizes)
    return {f"t{at}": torch.rand(int(size * scale)) for at, size in enumerate(sizes)}


def one_rank(gibibytes):
    """The first attempt saves. Each later one is a new process that restores once, as after a real failure."""
    import outlast

    state = tensors(gibibytes)
    copy, attempt = memory_copy(sum(each.nbytes for each in state.values())), int(os.environ["OUTLAST_ATTEMPT"])
    with outlast.Checkpointer() as ckpt:
        if attempt == 1:
            ckpt.restore(state)
            samples = []
            for step in range(1, REPEATS + 4):
                samples.append((seconds(lambda step=step: ckpt.save(step, state)), (ckpt.wait(), copy())[1]))
            print(json.dumps({"save": samples[3:]}))
        else:
            sample = seconds(lambda: ckpt.restore(state)), copy()
            samples = [*(json.loads(Path("restores").read_text()) if attempt > 2 else []), sample]
            Path("restores").write_text(json.dumps(samples))
            print(json.dumps({"restore": samples}))
            ckpt.save(100 + attempt, state)
    sys.exit(attempt <= 5)


def peers(gibibytes):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    state = tensors(gibibytes)
    copy, found = memory_copy(sum(each.nbytes for each in state.values())), {}
    options = {"use_pinned_memory": False, "use_shared_memory": False, "use_non_blocking_copy": False}
    stager = DefaultStager(StagingOptions(use_async_staging=False, **options))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:

        def load():
            for name, saved in torch.load(f"{folder}/state.pt").items():
                state[name].copy_(saved)

        uploads = []
        works = {
            "torch save": lambda: torch.save(state, f"{folder}/state.pt"),
            "torch load": load,
            "dcp save": lambda: uploads.append(
                dcp.async_save(state, checkpoint_id=f"{folder}/dcp", async_stager=stager, no_dist=True)
            ),
            "dcp load": lambda: dcp.load(state, checkpoint_id=f"{folder}/dcp", no_dist=True),
        }
        for name, work in works.items():
            for _ in range(5):
                took = seconds(work)
                while uploads:
                    upload = uploads.pop()
                    getattr(upload, "upload_completion", upload).result()
                found.setdefault(name, []).append((took, copy()))
    print(json.dumps({name: samples[1:] for name, samples in found.items()}))


def private_memory():
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("RssAnon:") + 1]) * 1024


def protect(mebibytes, stay=None):
    import outlast

    size, samples = int(mebibytes) << 20, []
    state = np.random.default_rng().integers(1 << 63, size=size // 8)
    with outlast.Checkpointer() as ckpt:

        def meet(name):
            Path(f"{name}-{ckpt.rank}").touch()
            while not all(Path(f"{name}-{rank}").exists() for rank in range(ckpt.world_size)):
                time.sleep(0.002)

        copy = memory_copy(size * ckpt.world_size) if ckpt.rank == 0 and not stay else lambda: 1
        before = private_memory()
        for step in range(1, REPEATS + 5):
            meet(f"start-{step}")
            took = seconds(lambda step=step: (ckpt.save(step, state), ckpt.wait()))
            samples.append((took, copy()))
            while stay and not list(Path().glob(".outlast/*/checkpoints/*/manifest.json")):
                time.sleep(0.05)
        if ckpt.rank == 0:
            print(json.dumps({"protect": samples[4:], "overhead": private_memory() - before}))
    if stay:
        signal.pause()


def ddp():
    from torch import distributed
    from training import Training

    training = Training(512, 32)
    for step in range(training.done + 1, 10**9):
        training.advance()
        if step == training.done + 1 and training.rank == 0:
            with Path("first-steps").open("a") as file:
                print(time.time(), file=file)
        if training.ckpt:
            training.ckpt.due(step)
        if step == training.done + 5:
            training.save(step)
            if training.ckpt:
                training.ckpt.wait()
            distributed.barrier()
            Path(f"saved-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
        time.sleep(0.02)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
