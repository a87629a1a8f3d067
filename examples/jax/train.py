"""An ensemble in JAX: each rank trains a network of its own, sharded over its devices."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outlast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

mesh = Mesh(jax.local_devices(), ("hidden",))


def initial_state(seed):
    key, first, second = jax.random.split(jax.random.key(seed), 3)
    params = {
        "in": jax.device_put(
            jax.random.normal(first, (16, 256)) / 4, NamedSharding(mesh, PartitionSpec(None, "hidden"))
        ),
        "out": jax.device_put(jax.random.normal(second, (256,)) / 16, NamedSharding(mesh, PartitionSpec("hidden"))),
    }
    key = jax.device_put(key, NamedSharding(mesh, PartitionSpec()))
    return {"params": params, "momentum": jax.tree.map(jnp.zeros_like, params), "key": key}


def loss(params, key):
    x = jax.random.normal(key, (128, 16))
    return jnp.mean((jnp.tanh(x @ params["in"]) @ params["out"] - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


@partial(jax.jit, donate_argnums=0)
def train_step(state):
    key, batch = jax.random.split(state["key"])
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], jax.grad(loss)(state["params"], batch))
    params = jax.tree.map(lambda p, m: p - 0.002 * m, state["params"], momentum)
    return {"params": params, "momentum": momentum, "key": key}


with outlast.Checkpointer(total_steps=args.steps) as ckpt:
    # JAX arrays never change, so the state is rebound, here and at every step.
    done, state = ckpt.restore(initial_state(ckpt.rank))
    for step in range(done + 1, args.steps + 1):
        state = jax.block_until_ready(train_step(state))
        if ckpt.due(step):
            ckpt.save(step, state)

np.save(f"weights-{ckpt.rank}.npy", np.concatenate([np.ravel(each) for each in jax.tree.leaves(state["params"])]))
print(f"rank {ckpt.rank}: loss {loss(state['params'], jax.random.key(99)):.6f}")
