"""Linear probes: how well a linear classifier does on a network's features."""
