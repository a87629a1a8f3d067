# Build it first: cc -O2 -o pi pi.c
name: pi
command: [./pi]
nodes: 3
checkpoint:
  every: 100 steps
  durable: none
notices: none
