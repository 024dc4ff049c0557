"""How a model's logits become decisions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchlogit.model.structure import Structure

EVEN = 0.5  # the threshold that decides for the likelier side


@dataclass(frozen=True)
class Rule:
    """A threshold for each yes/no output, or else the likeliest class after weighting."""

    structure: Structure
    thresholds: list[float]
    class_weights: list[float] | None = None
    goal: str | dict[str, float] | None = None  # that the thresholds were chosen for
    costs: list[float] | None = None  # of a false positive and a false negative

    def decide(self, logits: Tensor) -> Tensor:
        """Class indices (rows,), or for multi-label 0 and 1 (rows, labels)."""
        if not self.structure.thresholded:
            scores = self.structure.class_logits(logits)
            if self.class_weights:
                scores = scores + logits.new_tensor(self.class_weights).log()
            return scores.argmax(1)
        thresholds = logits.new_tensor(self.thresholds)
        # At one half the logit's sign is exact, where its sigmoid may have rounded.
        yes = torch.where(thresholds == EVEN, logits > 0, logits.sigmoid() > thresholds)
        if self.structure.kind == "binary":
            yes = yes[:, 0]
        return yes.to(torch.uint8)
