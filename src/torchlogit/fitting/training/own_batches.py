"""How `LogisticModule` trains on a user's own batches, of which it knows nothing beforehand."""

from typing import Any

import torch
from torch import Tensor

from torchlogit.fitting.training.tally import LossTally
from torchlogit.runtime.ranks import Ranks

_SMALLEST_WEIGHT = 1e-30  # so that batches of no weight give a loss of zero


class OwnBatches:
    def __init__(self) -> None:
        self.tally: LossTally | None = None  # of the current epoch
        self.mean_weight: float | None = None  # of a row, known once an epoch is over

    def mean_loss(self, losses: Tensor, weights: Tensor | None) -> Tensor:
        """Not divided by the batch's own weight, or the objective would depend on its size."""
        self.tally = self.tally or LossTally(losses.device)
        self.tally.add(losses, weights)
        summed = losses.sum() if weights is None else (losses * weights.to(losses)).sum()
        if self.mean_weight:
            return summed / (len(losses) * self.mean_weight)
        return summed / (
            len(losses) * self.tally.mean_weight.clamp(min=_SMALLEST_WEIGHT).to(summed)
        )

    def penalised(self, weight: Tensor) -> Tensor:
        return weight

    def end_epoch(self, ranks: Ranks) -> float:
        """The epoch's training loss: the mean over its batches, each as it was met."""
        tally, self.tally = self.tally, None
        if tally is None:  # a subclass's own `training_step` computed the loss
            return torch.nan
        loss = tally.close(ranks, "train")
        self.mean_weight = float(tally.mean_weight)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"mean_weight": self.mean_weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean_weight = state["mean_weight"]
