"""A training run: a config in, a folder out."""

from torchlogit.runs.training import Outcome, resumed, train

__all__ = ["Outcome", "resumed", "train"]
