"""One row out of a set: the conditional logit (McFadden, 1974).

Only the differences within a set matter, so a fit sees each set as its *rivals*: the rows that were
not chosen, less the row that was. The chosen row's logit is then zero. A set's rivals are adjacent,
and their targets are 1 for the first and 0 for the others. Each has an equal share of the set's
weight, and reports the whole set's loss.

A network's batch may instead keep its sets whole, as logits of shape (sets, candidates, 1) with the
index of each chosen candidate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families.base import NEGLIGIBLE_LOGIT, Chances, Derivatives, without_negligible
from torchlogit.core.families.yes_no import Binary
from torchlogit.core.matrix import kernels

WHOLE_SETS = 3  # dimensions of their logits


class Sets(NamedTuple):
    """Sums within sets. They never wait for a GPU, as they leave room for a set in every row."""

    numbers: Tensor  # of each row's set, and each below the number of rows

    @classmethod
    def of(cls, codes: Tensor) -> "Sets":
        return cls(codes.unique(return_inverse=True)[1])

    @classmethod
    def starting_at(cls, firsts: Tensor) -> "Sets":
        return cls(firsts.cumsum(0, dtype=torch.int64).sub_(1))

    def totals(self, values: Tensor) -> Tensor:
        """Return for each row the sum over its set."""
        sums = values.new_zeros(values.shape).index_add_(0, self.numbers, values)
        return sums.index_select(0, self.numbers)

    def highest(self, values: Tensor, least: float) -> Tensor:
        """Return for each row the largest value in its set, or `least` if that is more."""
        tops = torch.full_like(values, least).scatter_reduce_(0, self.numbers, values, "amax")
        return tops.index_select(0, self.numbers)


class _Curvature(NamedTuple):
    """Each is (rows,)."""

    chance: Tensor
    of_chosen: Tensor  # the chance of the set's chosen row
    rivals: Tensor  # how many the set has
    firsts: Tensor

    @property
    def sets(self) -> Sets:
        return Sets.starting_at(self.firsts)


@dataclass(frozen=True)
class Choice(Binary):
    """Once a row has its log-odds against the rest of its set, it is scored as a binary row is."""

    name = "choice"
    title = "Conditional"
    in_sets = True
    separable = False

    @property
    def multiclass(self) -> str:
        return self.name

    def probabilities(self, logits: Tensor) -> Tensor:
        if logits.ndim == WHOLE_SETS:
            return logits[..., 0].softmax(1)
        return super().probabilities(logits)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.ndim == WHOLE_SETS:
            return F.cross_entropy(logits[..., 0], targets, reduction="none")
        return _losses(logits[:, 0], Sets.starting_at(targets))

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        sets, least = Sets.starting_at(targets), NEGLIGIBLE_LOGIT[logits.dtype]
        losses = _losses(logits[:, 0], sets)
        chance, of_chosen = (z.clamp_(min=least).exp_() for z in (logits[:, 0] - losses, -losses))
        rivals = sets.totals(torch.ones_like(chance))
        curvature = torch.stack(_Curvature(chance, of_chosen, rivals, targets.to(chance.dtype)))
        return Derivatives(losses, (rivals * chance)[:, None], curvature.T)

    def hessian_product(self, curvature: Tensor, change: Tensor) -> Tensor:
        own = _Curvature(*curvature.T)
        mean = own.sets.totals(own.chance * change[:, 0])
        return change.sub_(mean[:, None]).mul_((own.rivals * own.chance)[:, None])

    def variances(self, curvature: Tensor) -> Tensor:
        own = _Curvature(*curvature.T)
        return (own.rivals * own.chance * (1 - own.chance).maximum(own.of_chosen))[:, None]

    def hessian(self, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
        own = _Curvature(*curvature.T)
        # Less this share of their mean, the rivals' squares also hold the chosen row's part.
        mean = own.sets.totals(x * (own.chance / (1 + own.of_chosen.sqrt()))[:, None])
        roots = (weights * own.rivals * own.chance).sqrt_()
        return kernels.gram(x.sub_(mean).mul_(roots[:, None]))[None]

    def against_rest(self, logits: Tensor, curvature: Tensor, change: Tensor) -> Chances:
        own = _Curvature(*curvature.T)
        chances = torch.stack([own.chance, own.of_chosen], 1)
        mean = own.sets.totals(own.chance * change[:, 0])
        return Chances(without_negligible(chances, chances), F.pad(change, (0, 1)) - mean[:, None])

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        return -change


def _losses(rivals: Tensor, sets: Sets) -> Tensor:
    """Return log(1 + the set's sum of exp(rival)), which keeps its digits when it is small."""
    top = sets.highest(rivals.detach(), least=0)
    odds = (rivals - top).clamp(min=NEGLIGIBLE_LOGIT[rivals.dtype]).exp()
    return top + (sets.totals(odds) + (-top).expm1()).log1p()
