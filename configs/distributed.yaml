# Two processes on this machine, each with its share of the rows: one GPU each, or else the CPU.
# Across machines, drop the trainer section and start with torchrun (docs/scale.md).
data: example:digits
target: digit
trainer:
  strategy: ddp
  devices: 2
