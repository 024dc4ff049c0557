"""What follows from coefficients and their covariance, by the delta method."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families import Family
from torchlogit.core.matrix.protocol import Matrix
from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.results.inference.covariance import uncentred
from torchlogit.results.inference.curvature import Covariance
from torchlogit.results.inference.statistics import chi_squared_tail

_SINGULAR = 1e-12  # the least eigenvalue of a correlation matrix that is more than rounding
_CANCELLED = 1e-6  # of the terms of a sum, that they may leave by rounding where they cancel
_NEAR = 1e-3  # standard deviations, within which a row still obeys a relation among the columns
_ENTRIES = 2**22  # of a temporary


@dataclass(frozen=True)
class Estimates:
    """A fit with standard errors or a posterior."""

    family: Family
    weight: Tensor  # (slopes, features)
    spread: Covariance
    freedom: float | None  # of Student's t, for clusters and survey weights

    @property
    def centred(self) -> Tensor:
        """The covariance as `covariances` gives it."""
        return self.spread.written_out()

    def covariance(self, base: int = 0) -> Tensor:
        """Of each slope's weights and biases, flattened, less those of a softmax's class `base`."""
        covariance = uncentred(self.centred, self.spread.centre, len(self.weight))
        for _ in range(2 * self.family.relative):  # its rows, then its columns
            by_output = covariance.unflatten(1, (len(self.weight), -1))
            covariance = (by_output - by_output[:, base, None]).flatten(1).T
        return covariance

    def errors(self, by_weight: Tensor, by_bias: Tensor) -> Tensor:
        """Of quantities with these gradients. (..., slopes, features), (..., outputs) -> (...)"""
        by_bias = by_bias.unflatten(-1, (len(self.weight), -1))
        by_weight = by_weight - by_bias.sum(-1, keepdim=True) * self.spread.centre
        gradient = torch.cat([by_weight, by_bias], -1)
        return (self.spread.times(gradient) * gradient).sum((-2, -1)).relu_().sqrt_()

    def log_odds(self, x: Matrix, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of each class against the rest, and their errors. Both are (rows, classes shown)."""
        if self.family.spacings:
            return self._by_autograd(x.dense(), logits)
        spread, outputs = self.spread.of_logits(x), len(self.weight)
        if outputs == 1:
            return logits, spread.sqrt()
        odds, errors, step = [], [], max(1, _ENTRIES // outputs**2)
        own = torch.eye(outputs, dtype=torch.bool, device=logits.device)
        for of_logits, z in zip(spread.split(step), logits.split(step), strict=True):
            others = z[:, None].masked_fill(own, -torch.inf)  # (rows, class, other)
            gradient = own.double() - others.softmax(2)
            moved = gradient @ of_logits if spread.ndim > 2 else gradient * of_logits[:, None]
            odds.append(z - others.logsumexp(2))
            errors.append(torch.linalg.vecdot(moved, gradient).relu_().sqrt_())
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

    def inflation(self, features: Tensor) -> float:
        """Return the generalised variance inflation of some features (Fox and Monette, 1992).

        That of a softmax is a geometric mean over its classes.
        """
        own, every = self._estimated(features), self._estimated(slice(self.weight.shape[1]))
        if not len(own):
            return math.nan
        correlations, inverse = self._correlations
        at = torch.searchsorted(every, own)
        logs = sum(each[at[:, None], at].logdet() for each in (correlations, inverse))
        return math.exp(logs / max(1, len(self.weight) - 1))

    @cached_property
    def _correlations(self) -> tuple[Tensor, Tensor]:
        """Among all the weights, and their inverse, which is NaN if they are singular."""
        every = self._estimated(slice(self.weight.shape[1]))
        block = self.centred[every[:, None], every]
        scale = block.diagonal().rsqrt()
        sizes, axes = torch.linalg.eigh(block := block * scale * scale[:, None])
        return block, (axes / sizes.where(sizes[0] >= _SINGULAR, math.nan)) @ axes.T

    def _estimated(self, features: Tensor | slice) -> Tensor:
        """Return the places in the covariance of some features' weights that are not held."""
        places = torch.arange(len(self.centred), device="cpu").view(len(self.weight), -1)
        places = places[:, features].flatten()
        return places[self.centred.diagonal()[places] > 0]

    def _wald(self, features: Tensor) -> tuple[int, float]:
        outputs = len(self.weight)
        weight = self.weight - self.weight[0] if outputs > 1 else self.weight
        places = self._estimated(features)
        values = F.pad(weight, (0, len(self.centred) // outputs - weight.shape[1])).flatten()[
            places
        ]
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
