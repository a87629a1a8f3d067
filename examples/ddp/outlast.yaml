name: ddp
command: torchrun --nnodes 3 train.py  # outlast starts the ranks in torchrun's place
env:
  GLOO_SOCKET_IFNAME: lo  # the nodes are all on this machine
checkpoint:
  every: 50 steps
  durable: none
restart:
  preload: [torch, torch._dynamo]  # a restart does not wait for these imports
notices: none
