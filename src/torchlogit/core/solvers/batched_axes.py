"""Preconditioners for a batch: each output's exact diagonal, along some axes.

The axes begin as the columns. They are turned to the eigenvectors of the Hessian's mean block
whenever the products spent since the last turn would have paid for one, so that easy problems never
pay. Fits that share their rows share the axes too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchlogit.core.objective.batch import Batch, Points, is_shared, of_fits
from torchlogit.core.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.core.solvers.preconditioners import Preconditioner, spread_about_mean

# Costs, in the floating-point operations of a matrix product.
_PER_LOGIT = 150  # the elementwise work of one Hessian product
_PER_PRODUCT = 10**7  # the Python around it
_EIGENVECTORS = (6000, 10)  # times the square and the cube of the side
_READ = 20  # of an entry that only one fit multiplies
_LARGEST_SIDE = 4096  # of a block whose eigenvectors may be taken


@dataclass(frozen=True)
class Axes:
    squares: Tensor  # of the rows along them, in the shape of the batch's x
    basis: Tensor | None = None  # None is the columns themselves

    @classmethod
    def of(cls, batch: Batch) -> "Axes":
        return cls(batch.x.square())

    @classmethod
    def turned(cls, batch: Batch, points: Points) -> "Axes":
        x = feature_part(batch.x)
        shares = _variances(batch, points).sum(1, keepdim=True)
        shares = shares.sum(0) if is_shared(x) else shares
        shares = shares.div_(shares.sum(-1, keepdim=True))
        centred = (x - shares @ x * batch.intercept).mul_(shares.sqrt().mT)
        basis = torch.linalg.eigh((centred.mT @ centred).nan_to_num_(0, 0, 0)).eigenvectors
        return cls(with_bias((x @ basis).square_(), 1.0), basis)

    def take(self, fits: Tensor) -> "Axes":
        basis = None if self.basis is None else of_fits(self.basis, fits)
        return Axes(of_fits(self.squares, fits), basis)

    def preconditioner(self, batch: Batch, points: Points) -> Preconditioner:
        variances = _variances(batch, points)
        sums, squares = variances @ batch.x, feature_part(variances @ self.squares)
        total = bias_part(sums).clamp(min=torch.finfo(sums.dtype).tiny ** 0.5)
        mean = feature_part(sums) / total[..., None] * batch.intercept
        along, l2 = mean, feature_part(batch.l2)
        if self.basis is not None:
            along, l2 = mean @ self.basis, l2 @ self.basis.square()
        spread = spread_about_mean(squares, total[..., None] * along.square(), sums.dtype)
        inverse = with_bias(spread.add_(l2).reciprocal_(), batch.intercept / total)
        return Preconditioner(
            with_bias(mean, 0.0),
            inverse.mul_(batch.present),
            basis=self.basis,
        )


def turn_cost(batch: Batch) -> float:
    """Of `Axes.turned`, in Hessian products."""
    rows, width = batch.x.shape[-2:]
    if width > _LARGEST_SIDE:
        return torch.inf
    copies = 1 if is_shared(batch.x) else len(batch)
    square, cube = _EIGENVECTORS
    turn = copies * (width**2 * (4 * rows + square + cube * width) + 4 * _READ * rows * width)
    logits = len(batch) * batch.family.outputs * rows
    product = logits * (4 * width + _PER_LOGIT) + copies * _READ * rows * width
    return (turn + _PER_PRODUCT) / (product + _PER_PRODUCT)


def _variances(batch: Batch, points: Points) -> Tensor:
    return batch.family.variances(points.curvature) * batch.weights
