"""The plots. `torchlogit.plots` has the public ones."""
