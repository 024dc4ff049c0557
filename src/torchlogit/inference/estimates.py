"""What follows from coefficients and their covariance, by the delta method."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlogit.inference.covariance import uncentred
from torchlogit.inference.statistics import chi_squared_tail
from torchlogit.objective.coordinates import feature_part, with_bias

_SINGULAR = 1e-12  # the least eigenvalue of a correlation matrix that is more than rounding
_ENTRIES = 2**22  # of a temporary


@dataclass(frozen=True)
class Estimates:
    """A binary or softmax fit. A softmax's outputs are each measured against the first."""

    weight: Tensor  # (outputs, features)
    centred: Tensor  # the covariance, as `covariances` gives it
    means: Tensor
    freedom: float | None  # of Student's t, for survey weights

    def covariance(self, base: int = 0) -> Tensor:
        """Of the coefficients in the shape of theta, flattened, less those of the class `base`."""
        covariance = uncentred(self.centred, self.means)
        if not base:  # which is what they are already measured against
            return covariance
        for _ in range(2):  # its rows, then its columns
            by_output = covariance.unflatten(1, (len(self.weight), -1))
            covariance = (by_output - by_output[:, base, None]).flatten(1).T
        return covariance

    def errors(self, by_weight: Tensor, by_bias: Tensor) -> Tensor:
        """Of quantities with these gradients. (..., outputs, features), (..., outputs) -> (...)"""
        gradient = with_bias(by_weight - by_bias[..., None] * self.means, by_bias).flatten(-2)
        return torch.linalg.vecdot(gradient @ self.centred, gradient).relu_().sqrt_()

    def log_odds(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of each class against the rest, and their errors. Both are (rows, outputs)."""
        outputs, width = self.weight.shape
        if outputs == 1:
            return logits, self.errors(x[:, None], torch.ones_like(logits))[:, None]
        odds, errors = [], []
        grid = self.centred.view(outputs, width + 1, outputs, width + 1)
        own = torch.eye(outputs, dtype=torch.bool)
        step = max(1, _ENTRIES // (outputs**2 * (width + 1)))
        for rows, z in zip(
            with_bias(x - self.means, 1.0).split(step), logits.split(step), strict=True
        ):
            of_logits = torch.einsum("ri,aibj,rj->rab", rows, grid, rows)
            others = z[:, None].masked_fill(own, -torch.inf)  # (rows, class, other)
            gradient = own.double() - others.softmax(2)
            odds.append(z - others.logsumexp(2))
            errors.append(torch.linalg.vecdot(gradient @ of_logits, gradient).relu_().sqrt_())
        return torch.cat(odds), torch.cat(errors)

    def wald_test(self, features: Tensor) -> tuple[int, float, float]:
        """That these features' coefficients are all zero: the freedom, chi-squared and p."""
        outputs = len(self.weight)
        weight = self.weight - self.weight[0] if outputs > 1 else self.weight
        places = feature_part(torch.arange(len(self.centred)).view(outputs, -1))[
            :, features
        ].flatten()
        estimated = self.centred.diagonal()[places] > 0
        places, values = places[estimated], weight[:, features].flatten()[estimated]
        block = self.centred[places[:, None], places]
        scale = block.diagonal().rsqrt()
        sizes, axes = torch.linalg.eigh(block * scale * scale[:, None])
        if not len(places) or sizes[0] < _SINGULAR:  # as with fewer clusters than coefficients
            return len(places), math.nan, math.nan
        statistic = float(((values * scale) @ axes).square().div(sizes).sum())
        if self.freedom is None:
            return len(places), statistic, chi_squared_tail(statistic, len(places))
        from scipy.special import fdtrc

        return (
            len(places),
            statistic,
            float(fdtrc(len(places), self.freedom, statistic / len(places))),
        )
