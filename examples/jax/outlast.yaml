name: jax
command: [python, train.py]
nodes: 3
env:
  JAX_PLATFORMS: cpu
  JAX_NUM_CPU_DEVICES: 2  # two devices a node, to have something to shard over
checkpoint:
  every: 100 steps
  durable: none
restart:
  preload: [jax]
notices: none
