"""Log loss from logits, with the derivatives that the full-batch solvers use.

`loss` is the definition, and autograd differentiates it. Tests hold the rest to it.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.matrix import kernels
from torchlogit.model.structure import Structure

_NEGLIGIBLE = -60.0  # exp of less would give denormal numbers, which slow every product


class Likelihood(Protocol):
    """Logits are (rows, outputs). Targets are class indices, or a 0/1 matrix of labels."""

    outputs: int
    coupled: bool  # whether outputs share one normalisation, so only their differences matter

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Log loss of each row. (rows,)"""

    def loss_and_residual(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """`loss`, and its derivative with respect to the logits."""

    def curvature(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplies a change of the logits by each row's second derivative."""

    def hessian(self, x: Tensor, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The diagonal blocks of the weighted second derivative for coefficients of dense `x`."""

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        """How far each logit favours the true outcome. Linear in the logits. (rows, outputs)"""

    def base_logits(self, counts: Tensor) -> Tensor:
        """The best bias without features, from the weight of each class. (outputs,)"""


class Bernoulli:
    """Independent yes/no outcomes: binary, multi-label, one-vs-rest and nested."""

    coupled = False

    def __init__(self, outputs: int, signs: Tensor | None = None) -> None:
        """`signs` maps a class to its outcomes, as in `Structure.signs`."""
        self.outputs, self.signs = outputs, signs

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.signs is None:
            outcomes = targets.reshape(logits.shape).to(logits.dtype)
            return _row_sums(F.binary_cross_entropy_with_logits(logits, outcomes, reduction="none"))
        signs = self._signs(logits, targets)
        losses = F.binary_cross_entropy_with_logits(logits, signs.relu(), reduction="none")
        return (losses * signs.abs()).sum(1)

    def loss_and_residual(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # Through the chance of being wrong, which keeps its digits where 1 - p would lose them.
        against = self._signs(logits, targets).neg_()
        errors = (logits * against).clamp_(min=_NEGLIGIBLE)
        losses = self._masked(F.softplus(errors, threshold=40), against)
        return _row_sums(losses), errors.sigmoid_().mul_(against)

    def curvature(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        return variance(self.loss_and_residual(logits, targets)[1]).mul

    def hessian(self, x: Tensor, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        roots = self.curvature(logits, targets)(weights[:, None]).sqrt_()
        return torch.stack([kernels.gram(x * root[:, None]) for root in roots.T])

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits * self._signs(logits, targets)

    def base_logits(self, counts: Tensor) -> Tensor:
        if self.signs is None:
            no, yes = counts.view(2, -1)
        else:
            signs = self.signs.to(counts)
            no, yes = counts @ (-signs).relu(), counts @ signs.relu()
        return (yes / no).log()

    def _signs(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.signs is None:
            return (targets.reshape(logits.shape).to(logits.dtype) * 2).sub_(1)
        return self.signs.to(logits).index_select(0, targets.long())

    def _masked(self, values: Tensor, signs: Tensor) -> Tensor:
        return values if self.signs is None else values * signs.abs()


class Categorical:
    """One class out of several: softmax."""

    coupled = True

    def __init__(self, outputs: int) -> None:
        self.outputs = outputs

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets.long(), reduction="none")

    def loss_and_residual(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        true = targets.long()[:, None]
        log_p = logits.log_softmax(1)
        losses = log_p.gather(1, true).neg_()
        residual = log_p.clamp_(min=_NEGLIGIBLE).exp_().scatter_(1, true, 0)
        wrong = residual.sum(1, keepdim=True).neg_()  # p - 1, with its digits kept
        losses = torch.where(wrong > -0.5, -wrong.log1p(), losses)
        return losses[:, 0], residual.scatter_(1, true, wrong)

    def curvature(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
        p = self._probabilities(logits)
        return lambda change: p * (change - (p * change).sum(1, keepdim=True))

    def hessian(self, x: Tensor, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        k, d = self.outputs, x.shape[1]
        p = squarable_softmax(logits) * weights.sqrt()[:, None]
        blocks = kernels.gram((p[:, :, None] * x[:, None, :]).flatten(1)).neg_().reshape(k, d, k, d)
        # Each block row sums to zero, which gives the diagonal blocks without cancellation.
        diagonal = blocks.diagonal(dim1=0, dim2=2).zero_()
        diagonal.copy_(-blocks.sum(2).permute(1, 2, 0))
        return blocks.view(1, k * d, k * d)

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.gather(1, targets.long()[:, None]) - logits

    def base_logits(self, counts: Tensor) -> Tensor:
        return counts.log() - counts.log().mean()

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1).clamp_(min=_NEGLIGIBLE).exp_()


def likelihood_of(structure: Structure, device: torch.device) -> Likelihood:
    if structure.kind == "softmax":
        return Categorical(structure.outputs)
    return Bernoulli(structure.outputs, None if structure.thresholded else structure.signs(device))


def squarable_softmax(logits: Tensor) -> Tensor:
    """Probabilities with a floor that keeps their products from being denormal."""
    return logits.softmax(1).clamp_(min=1e4 * torch.finfo(logits.dtype).tiny ** 0.5)


def variance(residual: Tensor) -> Tensor:
    """p (1 - p), the diagonal of each row's second derivative. A residual is one or the other."""
    size = residual.abs()
    return size.addcmul_(size, size, value=-1)


def _row_sums(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
