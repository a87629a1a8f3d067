name: heat
command: [python, heat.py]
nodes: 4
checkpoint:
  every: 250 steps
  redundancy: xor  # any one node can be lost, disk and all
  durable: none    # parity is the only protection
notices: none
