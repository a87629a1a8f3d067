# A rehearsal on `outlast tpu emulate --port 8470`.
name: heat-tpu
command: [python, heat.py, --steps, 20000]
backend: tpu
tpu:
  project: rehearsal
  zone: us-central2-b
  accelerator_type: v4-32  # four workers
  runtime_version: tpu-ubuntu2204-base
  endpoint: http://127.0.0.1:8470
capacity:
  tier: spot
checkpoint:
  every: 1000 steps
  durable: .outlast/bucket  # on a real TPU, gs://BUCKET/PREFIX
outputs: [temperature.npy]
