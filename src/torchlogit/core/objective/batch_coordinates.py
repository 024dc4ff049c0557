"""The coordinates that a `Batch` is solved in, and the way back to the user's units.

Columns are centred and put on the scale that they are penalised on. With fewer rows than columns,
they are then replaced by a basis of the rows' span, as `solvers.starts.Span` explains.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlogit.core.objective.batch import is_shared
from torchlogit.core.objective.coordinates import bias_part, feature_part, with_bias

_RIDGE = 1e-13  # of the rows' largest inner product: above rounding, so that a factor exists
_CANCELLED = 1e-6  # of the mean square: a smaller variance has too few digits left


@dataclass(frozen=True)
class Frame:
    """A tensor has no dimension for the fit where the fits share it."""

    x: Tensor  # as the solver multiplies it
    mean: Tensor  # of each fit's columns, (fits, 1, features)
    deviation: Tensor  # likewise; exactly 0 for a constant column
    penalty: Tensor  # the L2 strengths for a weight decay of 1, (fits, 1, width of x)
    origin: Tensor  # (fits, 1, features), or (1, features)
    gain: Tensor  # likewise
    scaled: Tensor  # (x - origin) * gain
    factor: Tensor | None  # Cholesky's, of the scaled rows' inner products plus the ridge
    ridge: Tensor  # (fits,), or one number

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, *, standardize: bool, intercept: bool) -> "Frame":
        """`weights` are (fits, 1, rows), and each fit's sum to 1."""
        scaled = x.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        shared = is_shared(x)
        if not shared and not weights.all():
            scaled.masked_fill_(weights.mT == 0, 0)  # padding may hold anything
        all_alike = shared and bool((weights == weights[0]).all())
        mean, deviation = _moments(scaled, weights[:1] if all_alike else weights)
        spread = deviation if intercept else mean.hypot(deviation)
        scale = spread.where(spread > 0, 1) if standardize else torch.ones_like(mean)
        origin, gain = (mean.mean(0), 1 / scale.mean(0)) if shared else (mean, 1 / scale)
        if intercept:
            scaled.sub_(origin)
        if standardize:
            scaled.mul_(gain)
        penalty, factor, ridge = (scale * gain).square_(), None, mean.new_zeros(())
        evenly_penalised = all_alike or not (shared and standardize)
        if x.shape[-2] < x.shape[-1] and evenly_penalised:
            factor, ridge = _factor(scaled @ scaled.mT)
            penalty = torch.ones_like(weights)
        features = with_bias(scaled if factor is None else factor, float(intercept))
        own = (mean, deviation, with_bias(penalty, 0.0))
        mean, deviation, penalty = (each.expand(len(weights), -1, -1) for each in own)
        return cls(
            features, mean, deviation, penalty, origin * intercept, gain, scaled, factor, ridge
        )

    def take(self, fits: slice) -> "Frame":
        """Of some of the fits that share these rows."""
        mean, deviation, penalty = self.mean[fits], self.deviation[fits], self.penalty[fits]
        return replace(self, mean=mean, deviation=deviation, penalty=penalty)

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias in the user's units."""
        weight = self.spread(feature_part(theta)) * self.gain
        return weight, bias_part(theta) - (weight * self.origin).sum(-1)

    def spread(self, weight: Tensor) -> Tensor:
        """The weights of the scaled columns, from those that the solver has."""
        if self.factor is None:
            return weight
        return _divided(weight, self.factor, upper=False) @ self.scaled

    def gathered(self, gradient: Tensor) -> Tensor:
        """A gradient by the solver's weights, from one by those of the scaled columns."""
        if self.factor is None:
            return gradient
        return _divided(gradient @ self.scaled.mT, self.factor.mT, upper=True)


def _divided(values: Tensor, triangle: Tensor, *, upper: bool) -> Tensor:
    """values @ inverse(triangle). A shared triangle would be copied for each fit if broadcast."""
    rows = values.flatten(0, 1) if is_shared(triangle) else values
    return torch.linalg.solve_triangular(triangle, rows, upper=upper, left=False).view_as(values)


def _factor(gram: Tensor) -> tuple[Tensor, Tensor]:
    """With the ridge that it took, which is infinite where no factor was found."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    ridge = diagonal.amax(-1).mul_(_RIDGE).clamp_(min=torch.finfo(gram.dtype).tiny ** 0.5)
    diagonal += ridge[..., None]
    factor, failed = torch.linalg.cholesky_ex(gram)
    return factor, ridge.masked_fill(failed > 0, torch.inf)


def _moments(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Measured from one of each fit's own rows, so that a constant column gives exactly zero."""
    if not is_shared(x):
        anchors = x.gather(1, weights.argmax(2, keepdim=True).expand(-1, 1, x.shape[2]))
        offset, square = _averages(x - anchors, weights)
        return anchors + offset, (square - offset.square()).relu_().sqrt_()
    # One row serves all the fits, except where it is so far from their own that digits are lost.
    anchor = x.index_select(0, weights.sum(0).argmax(1))
    offset, square = _averages(x - anchor, weights)
    mean, variance = anchor + offset, square - offset.square()
    doubtful = (variance < _CANCELLED * square).flatten(1).any(1).nonzero()
    deviation = variance.sqrt_()
    for fit in doubtful:
        mean[fit], deviation[fit] = _moments(x[None], weights[fit])
    return mean, deviation


def _averages(temporary: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of the columns and of their squares."""
    return weights @ temporary, weights @ temporary.square_()
