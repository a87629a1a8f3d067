"""The job that is stored here. Its state has one of most kinds of value."""

import collections
import os
import signal

import numpy as np

import outlast


def state_at(step, rank):
    generator = np.random.default_rng(rank)
    generator.random(step)
    return {
        "shared": np.arange(6, dtype=">i4").reshape(2, 3) * step,
        "own": np.full(3 + rank, step / 7),
        "generator": generator,
        "plain": {1: None, "text": "\u00e9", (2, b"\0"): [1.5, float("inf"), 2**70, 1j, True, {step}]},
        "others": (b"bytes", np.float16(step), collections.deque([step], 2), np.zeros((0, 2))),
    }


def words(state):
    return repr(state | {"generator": state["generator"].bit_generator.state})


if __name__ == "__main__":
    with outlast.Checkpointer(replicated=["shared"]) as ckpt:
        done, state = ckpt.restore(state_at(0, ckpt.rank))
        assert words(state) == words(state_at(done, ckpt.rank))
        print("from", done, flush=True)
        if done == 20:
            raise SystemExit
        ckpt.save(done + 10, state_at(done + 10, ckpt.rank))
        ckpt.wait()
        if not done and ckpt.rank:
            os._exit(3)
        signal.pause()
