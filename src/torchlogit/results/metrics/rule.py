"""How a model's logits become decisions."""

from dataclasses import dataclass

from torch import Tensor

from torchlogit.core.families import Family


@dataclass(frozen=True)
class Rule:
    """A threshold for each yes/no output, or else the likeliest class after weighting."""

    family: Family
    thresholds: list[float]
    class_weights: list[float] | None = None
    goal: str | dict[str, float] | None = None  # that the thresholds were chosen for
    costs: list[float] | None = None  # of a false positive and a false negative

    def decide(self, logits: Tensor) -> Tensor:
        """Class indices (rows,), or for multi-label 0 and 1 (rows, labels)."""
        return self.family.decide(logits, self.thresholds, self.class_weights)
