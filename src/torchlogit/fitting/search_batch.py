"""Solving every fold of a small search for several weight decays at once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.dense import Dense
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.many import ManyData
from torchlogit.data.sources.arrays import Array
from torchlogit.fitting.batched import solve_together
from torchlogit.fitting.folds import Fold
from torchlogit.options.groups import ModelOptions

# Warm starts along the path are usually faster past these sizes, and always for a lone fold.
_MOST_WORK = 1e5  # rows x features x outputs
_MOST_LOGITS = 2e4
_GAP, _TINY_GAP = 1e-7, 1e-16  # the first is far less than could change a choice
TINY_FOLD = 20_000  # entries, below which a rough solution saves little time


@dataclass(frozen=True)
class FoldBatch:
    folds: list[Fold]
    data: ManyData  # a fit for each fold
    options: ModelOptions

    @classmethod
    def of(cls, data: LabelledData, folds: list[Fold], options: ModelOptions) -> "FoldBatch | None":
        """None unless several folds share a small matrix and a plain likelihood."""
        source, family = data.source, folds[0].prepared.family
        if not (isinstance(source, Array) and isinstance(source.x, Dense)):
            return None
        logits = source.rows * family.outputs
        small = logits <= _MOST_LOGITS and logits * source.x.shape[1] <= _MOST_WORK
        plain = (
            (family.relative or family.separable)
            and family.blocks == 1
            and not data.soft
            and data.offsets is None
        )
        plain = plain and not (options.unpenalized or options.bounds or options.max_features)
        if not (small and plain and len(folds) > 1 and source.ranks.size == 1):
            return None
        weights = torch.from_numpy(np.stack([_weights(fold.rest) for fold in folds]))
        targets = torch.from_numpy(data.targets).long() * (weights > 0)
        return cls(folds, ManyData(source.x.values, targets, weights, family.classes), options)

    def solve(self, decays: list[float]) -> dict[float, list[Tensor]]:
        """Each fold's theta, for those of the decays that were solved in every fold."""
        data, size = self.data, len(self.folds)
        targets, weights = (each.repeat(len(decays), 1) for each in (data.targets, data.weights))
        every = ManyData(data.x, targets, weights, data.classes)
        strengths = weights.new_tensor(decays).repeat_interleave(size)
        device = self.folds[0].prepared.problem.rows.device
        gap = _TINY_GAP if data.x.numel() < TINY_FOLD else _GAP
        groups = list(solve_together(every, strengths, self.options, device, gap))
        weight, bias, solved = (
            torch.cat([getattr(group, name) for group in groups]).unflatten(0, (-1, size))
            for name in ("weight", "bias", "solved")
        )
        return {
            decay: [
                fold.prepared.problem.theta(weight[at, place], bias[at, place])
                for place, fold in enumerate(self.folds)
            ]
            for at, (decay, whole) in enumerate(zip(decays, solved.all(1).tolist(), strict=True))
            if whole
        }


def _weights(rest: LabelledData) -> np.ndarray:
    """Of a fold's training rows, with zero for the others."""
    return np.where(rest.mask, 1.0 if rest.weights is None else rest.weights, 0)
