"""What follows from coefficients and their covariance, by the delta method."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.results.inference.covariance import uncentred
from torchlogit.results.inference.statistics import chi_squared_tail

_SINGULAR = 1e-12  # the least eigenvalue of a correlation matrix that is more than rounding
_CANCELLED = 1e-6  # of the terms of a sum, that they may leave by rounding where they cancel
_NEAR = 1e-3  # standard deviations, within which a row still obeys a relation among the columns
_ENTRIES = 2**22  # of a temporary


@dataclass(frozen=True)
class Estimates:
    """A fit with standard errors. A softmax's outputs are each measured against the first."""

    family: Family
    weight: Tensor  # (slopes, features)
    centred: Tensor  # the covariance, as `covariances` gives it
    means: Tensor
    freedom: float | None  # of Student's t, for clusters and survey weights

    def covariance(self, base: int = 0) -> Tensor:
        """Of the coefficients in the shape of theta, flattened, less those of the class `base`."""
        covariance = uncentred(self.centred, self.means, len(self.weight))
        if not base:  # which is what they are already measured against
            return covariance
        for _ in range(2):  # its rows, then its columns
            by_output = covariance.unflatten(1, (len(self.weight), -1))
            covariance = (by_output - by_output[:, base, None]).flatten(1).T
        return covariance

    def errors(self, by_weight: Tensor, by_bias: Tensor) -> Tensor:
        """Of quantities with these gradients. (..., slopes, features), (..., outputs) -> (...)"""
        by_bias = by_bias.unflatten(-1, (len(self.weight), -1))
        by_weight = by_weight - by_bias.sum(-1, keepdim=True) * self.means
        gradient = torch.cat([by_weight, by_bias], -1).flatten(-2)
        return torch.linalg.vecdot(gradient @ self.centred, gradient).relu_().sqrt_()

    def log_odds(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of each class against the rest, and their errors. Both are (rows, classes shown)."""
        outputs, width = self.weight.shape
        if self.family.spacings:
            return self._by_autograd(x, logits)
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

    @torch.enable_grad()
    def _by_autograd(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        logits, odds, errors = logits.clone().requires_grad_(), [], []
        scores = self.family.class_logits(logits)
        for own in torch.eye(self.family.classes, dtype=torch.bool):
            odds.append(scores[:, own][:, 0] - scores[:, ~own].logsumexp(1))
            (pull,) = torch.autograd.grad(odds[-1].sum(), logits, retain_graph=True)
            errors.append(self.errors(self.family.by_slope(pull)[..., None] * x[:, None], pull))
        return torch.stack(odds, 1).detach(), torch.stack(errors, 1)

    def wald_test(self, features: Tensor, without: Tensor) -> tuple[int, float, float]:
        """Test that some features' coefficients are zero, given that those `without` are.

        That is the type II test of Fox and Weisberg's `car::Anova`. Return the degrees of freedom,
        chi-squared and p.
        """
        together, alone = self._wald(torch.cat([features, without])), self._wald(without)
        freedom, statistic = together[0] - alone[0], together[1] - alone[1]
        if not freedom or math.isnan(statistic):
            return freedom, math.nan, math.nan
        statistic = max(0.0, statistic)
        if self.freedom is None:
            return freedom, statistic, chi_squared_tail(statistic, freedom)
        from scipy.special import fdtrc

        return freedom, statistic, float(fdtrc(freedom, self.freedom, statistic / freedom))

    def _wald(self, features: Tensor) -> tuple[int, float]:
        outputs = len(self.weight)
        weight = self.weight - self.weight[0] if outputs > 1 else self.weight
        places = torch.arange(len(self.centred)).view(outputs, -1)[:, features].flatten()
        estimated = self.centred.diagonal()[places] > 0
        places, values = places[estimated], weight[:, features].flatten()[estimated]
        block = self.centred[places[:, None], places]
        scale = block.diagonal().rsqrt()
        sizes, axes = torch.linalg.eigh(block * scale * scale[:, None])
        if len(places) and sizes[0] < _SINGULAR:  # as with fewer clusters than coefficients
            return len(places), math.nan
        return len(places), float(((values * scale) @ axes).square().div(sizes).sum())


def are_estimable(aliases: Tensor | None, by_weight: Tensor, by_bias: Tensor) -> Tensor:
    """Say which quantities the rows settle: those that no alias moves (Searle, 1971).

    The gradients are (..., outputs, features) and (..., outputs), and the result is (...).
    """
    if aliases is None:
        return torch.ones(by_bias.shape[:-1], dtype=torch.bool)
    gradient = with_bias(by_weight, by_bias)
    moved, sizes = (gradient @ aliases.T).abs(), gradient.abs() @ aliases.abs().T
    return (moved <= _CANCELLED * sizes + _NEAR * by_bias.abs()[..., None]).flatten(-2).all(-1)


def stands_in(aliases: Tensor | None, own: Tensor, without: Tensor) -> bool:
    """Say whether a term's features carry the effect of one that is held, and is not tested too.

    The last feature of an alias is the held one. `own` and `without` are masks of the features.
    """
    if aliases is None:
        return False
    involved = feature_part(aliases) != 0
    held = involved.cumsum(1).argmax(1)
    return bool((involved[:, own].any(1) & ~(own | without)[held]).any())
