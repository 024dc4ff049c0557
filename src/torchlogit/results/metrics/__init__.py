"""The metrics. `torchlogit.metrics` has the public ones."""
