"""The L2 objectives of many small, dense problems, side by side.

The first dimension of every tensor is the fit. Logits are (fits, outputs, rows): the likelihoods
find the outputs along dimension 1, as torch's own losses do, and a product with rows that all the
fits share is one matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.runtime.process import cached_property

_RULED_OUT = -1e4  # a logit whose probability is zero
_MATRIX_DIMENSIONS = 2


class Points(NamedTuple):
    theta: Tensor  # (fits, outputs, features + 1)
    value: Tensor  # (fits,)
    logits: Tensor
    residual: Tensor  # weighted
    curvature: Tensor  # as `Derivatives` has it

    def take(self, fits: Tensor) -> "Points":
        return Points(*(each.index_select(0, fits) for each in self))


@dataclass(frozen=True)
class Batch:
    x: Tensor  # (fits, rows, features + 1), or (rows, features + 1) if shared; float64
    targets: Tensor  # (fits, rows), or (fits, outputs, rows)
    weights: Tensor  # (fits, 1, rows); each fit's sum to 1
    l2: Tensor  # (fits, 1, features + 1)
    family: Family
    present: Tensor  # (fits, outputs, 1); false for a softmax's class that a fit has no row of
    intercept: bool

    def __len__(self) -> int:
        return len(self.targets)

    def evaluate(self, theta: Tensor, logits: Tensor | None = None) -> Points:
        if logits is None:
            logits = (theta @ self.x.mT).masked_fill_(~self.present, _RULED_OUT)
        losses, residual, curvature = self.family.derivatives(logits, self.targets)
        value = torch.linalg.vecdot(losses, self.weights[:, 0]) + dot(self.l2 * theta, theta) / 2
        return Points(theta, value, logits, residual.mul_(self.weights), curvature)

    def gradient(self, points: Points) -> Tensor:
        return (points.residual @ self.x).addcmul_(self.l2, points.theta)

    def hessian(self, points: Points, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """As a product with directions of this dtype."""
        x = self.x if dtype == self.x.dtype else self._narrow_x
        curvature = points.curvature.to(dtype).clamp(min=torch.finfo(dtype).tiny ** 0.5)
        weights, l2 = self.weights.to(dtype), self.l2.to(dtype)

        def times(direction: Tensor) -> Tensor:
            curved = self.family.hessian_product(curvature, direction @ x.mT).mul_(weights)
            return (curved @ x).addcmul_(l2, direction)

        return times

    @cached_property
    def _narrow_x(self) -> Tensor:
        return self.x.float()

    def take(self, fits: Tensor) -> "Batch":
        names = ("targets", "weights", "l2", "present")
        parts = {name: getattr(self, name).index_select(0, fits) for name in names}
        return replace(self, x=of_fits(self.x, fits), **parts)


def of_fits(matrices: Tensor, fits: Tensor | slice) -> Tensor:
    """Some fits' matrices, or the one that they all share."""
    return matrices if is_shared(matrices) else matrices[fits]


def is_shared(matrices: Tensor) -> bool:
    return matrices.ndim == _MATRIX_DIMENSIONS


def dot(a: Tensor, b: Tensor) -> Tensor:
    """For each fit. (fits, ...) -> (fits,)"""
    return torch.linalg.vecdot(a.flatten(1), b.flatten(1))


def centred(values: Tensor, present: Tensor) -> Tensor:
    """Over the classes that are present, and zero for the others. Both are (..., classes, any)."""
    mean = (values * present).sum(-2, keepdim=True) / present.sum(-2, keepdim=True)
    return (values - mean) * present
