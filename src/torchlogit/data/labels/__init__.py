"""A source with its labels, weights, offsets and groups."""
