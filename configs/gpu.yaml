# Large minibatches on one GPU. Without the last three keys, the full-batch solver runs there.
data: example:digits
target: digit
device: cuda   # an error if there is none; the default, auto, falls back to the CPU
solver: adam
batch_size: 512
trainer:
  precision: bf16-mixed
