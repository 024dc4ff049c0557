"""Moving a model to other shares of its classes: a `prior`, or classes that have no rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.objective.batch import centred
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.cells import find
from torchlogit.errors import ConfigError, listing
from torchlogit.options.keywords import Label
from torchlogit.results.metrics.evaluation import Scored

ABSENT_BIAS = -30.0  # of a class with no rows: its probability is under 1e-13, and its loss finite
_FAR_CUTPOINT = 100.0  # beyond the next, for an empty first or last rank, which no score reaches
_EMPTY_SPACING = 1e-13  # between the cutpoints of an empty rank
_SUM_ROUNDING = 0.02  # how far from 1 shares may sum, when written to two decimals


def prior_ratios(prior: Mapping[Label, float], data: LabelledData) -> np.ndarray:
    """Return how many times as common each class will be as it is among these rows.

    Classes that `prior` does not name share the rest, in the proportions that they have here.
    """
    seen = data.class_totals() / data.total_weight
    shares = np.full(len(seen), np.nan)
    for label, share in prior.items():
        shares[find(label, data.classes, "prior")] = share
    rest, left = np.isnan(shares) & (seen > 0), 1 - np.nansum(shares)
    if left <= 0 if rest.any() else abs(left) > _SUM_ROUNDING:
        raise ConfigError(
            f"The shares in prior sum to {1 - left:g}, but those of {listing(data.classes)} must "
            "sum to 1, and each must be above 0."
        )
    shares[rest] = seen[rest] * left / (seen[rest].sum() or 1)
    return np.divide(shares / np.nansum(shares), seen, np.ones_like(seen), where=seen > 0)


def prior_shift(family: Family, ratios: np.ndarray) -> Tensor:
    """Return what the ratios add to each bias (Prentice and Pyke, 1979)."""
    return replace(family, smoothing=0.0).base_logits(torch.from_numpy(ratios))


def weighted_by(ratios: np.ndarray, targets: Tensor, weights: Tensor | None) -> Tensor:
    """Return weights that make rows sampled as the training rows were stand for the others."""
    each = torch.from_numpy(ratios)
    if not targets.is_floating_point():
        factors = each[targets.long()]
    else:
        factors = targets @ each if targets.ndim == 2 else each[0].lerp(each[1], targets)
    return factors if weights is None else factors * weights


def at_prior(scored: Scored, prior: Mapping[Label, float] | None, training: LabelledData) -> Scored:
    """Weight rows that were set aside from the `training` rows, as the model will meet them."""
    if not prior:
        return scored
    weights = weighted_by(prior_ratios(prior, training), scored.targets, scored.weights)
    return replace(scored, weights=weights, sampling=scored.sampling._replace(weighting="survey"))


def with_absent_classes(weight: Tensor, bias: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Centre a softmax's biases, and give no chance to the classes that are not `present`."""
    bias = centred(bias[..., None], present[..., None])[..., 0]
    return weight.mul_(present[..., None]), bias.where(present, ABSENT_BIAS)


def widened(family: Family, present: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return, as one of `family`, a model of only the `present` classes. One class has no bias."""
    if family.ordered:
        return weight, _with_empty_ranks(bias, present)
    if family.has_positive:
        return weight, (ABSENT_BIAS * ~present).diff().to(weight)
    if len(bias) < 2:  # two classes are one output's difference
        half = 1 if not family.relative else 0.5
        bias = torch.cat([-bias, bias]) * half if len(bias) else weight.new_zeros(1)
        weight = torch.cat([-weight, weight])[: len(bias)] * half
    wide = (
        weight.new_zeros(len(present), weight.shape[1]),
        weight.new_full(present.shape, ABSENT_BIAS),
    )
    wide[0][present], wide[1][present] = weight, bias
    return with_absent_classes(*wide, present) if family.relative else wide


def _with_empty_ranks(bias: Tensor, present: Tensor) -> Tensor:
    ends = bias[[0, -1]] if len(bias) else bias.new_zeros(2)
    known = torch.cat([ends[:1] + _FAR_CUTPOINT, bias, ends[1:] - _FAR_CUTPOINT])
    return known[present.cumsum(0)[:-1]] - _EMPTY_SPACING * (~present).cumsum(0)[:-1]
