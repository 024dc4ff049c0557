"""Adding up an epoch's losses, and keeping its logits where metrics need them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchlogit.core.families import EVEN, Family
from torchlogit.data.labels.outcomes import hardened
from torchlogit.data.sources.batches import unpadded_rows
from torchlogit.errors import ConvergenceError
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.runtime.ranks import Ranks


class LossTally:
    """The summed loss, row weight and rows of one rank's batches."""

    def __init__(self, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        self.sums = torch.zeros(3, dtype=dtype, device=device)

    @property
    def mean_weight(self) -> Tensor:
        return self.sums[1] / self.sums[2]

    def add(self, losses: Tensor, weights: Tensor | None) -> None:
        losses = losses.detach().to(self.sums.dtype)
        ones = torch.ones_like(losses)
        weights = ones if weights is None else weights.to(losses)
        self.sums = self.sums + torch.stack([losses * weights, weights, ones]).sum(1)

    def close(self, ranks: Ranks, stage: str) -> float:
        """The mean loss over all ranks. They hold different numbers of rows, so sums come first."""
        (self.sums,) = ranks.sum(self.sums)
        loss, weight, _ = self.sums
        if not loss.isfinite():
            raise ConvergenceError(
                f"The {stage} loss is not finite. Check x for NaN, scale it, or lower lr."
            )
        return float(loss / weight)


class Evaluation:
    """One pass over one validation or test loader."""

    def __init__(self, loader: object, device: torch.device, metrics: Sequence[str]) -> None:
        self.loss = LossTally(device)
        self.metrics = metrics
        sampler = getattr(loader, "sampler", None)
        self.rows_left = unpadded_rows(sampler) if isinstance(sampler, DistributedSampler) else None
        self.kept: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, logits: Tensor, targets: Tensor, losses: Tensor, weights: Tensor | None) -> None:
        rows = slice(self.rows_left)
        if self.rows_left is not None:
            self.rows_left = max(0, self.rows_left - len(losses))
        self.loss.add(losses[rows], None if weights is None else weights[rows])
        if self.metrics:
            weights = torch.ones_like(losses) if weights is None else weights
            self.kept.append((logits[rows].cpu(), targets[rows].cpu(), weights[rows].cpu()))

    def close(self, ranks: Ranks, stage: str, family: Family) -> dict[str, float]:
        """The loss and each metric, of all ranks' rows together."""
        values = {"loss": self.loss.close(ranks, stage)}
        if self.metrics:
            scored = _scored([part for rank in ranks.gather(self.kept) for part in rank], family)
            values |= {name: scored.metric(name) for name in self.metrics}
        return values


def _scored(batches: list[tuple[Tensor, Tensor, Tensor]], family: Family) -> Scored:
    if family.in_sets:
        return _scored_sets(batches, family)
    logits, targets, weights = (torch.cat(parts) for parts in zip(*batches, strict=True))
    counted = weights > 0
    logits, targets, weights = logits[counted], targets[counted], weights[counted]
    targets = hardened(targets, exclusive=family.exclusive)
    return Scored(
        fixed_rule(family, EVEN),
        list(range(family.classes)),
        logits.double(),
        targets,
        None if (weights == 1).all() else weights.double(),
    )


def _scored_sets(batches: list[tuple[Tensor, Tensor, Tensor]], family: Family) -> Scored:
    """Each candidate becomes a row, unless it is only padding."""
    rows, sets = [], 0
    for logits, chosen, weights in batches:
        numbers, places = (logits[..., 0].isfinite() & (weights[:, None] > 0)).nonzero().T
        rows.append(
            (logits[numbers, places], places == chosen[numbers], weights[numbers], numbers + sets)
        )
        sets += len(chosen)
    logits, targets, weights, numbers = (torch.cat(parts) for parts in zip(*rows, strict=True))
    scored = Scored(
        fixed_rule(family, EVEN), [0, 1], logits.double(), targets.byte(), weights.double()
    )
    return scored.within(numbers.numpy())
