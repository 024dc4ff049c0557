"""Moving a model to other shares of its classes: a `prior`, or classes that have no rows."""

from collections.abc import Mapping, Sequence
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
from torchlogit.results.metrics.outcomes import Outcomes

ABSENT_BIAS = -30.0  # of a class with no rows: its probability is under 1e-13, and its loss finite
_FAR_CUTPOINT = 1000.0  # beyond the next, for an empty first or last rank, which no score reaches
_EMPTY_SPACING = 1e-13  # between the cutpoints of an empty rank
_SUM_ROUNDING = 0.02  # how far from 1 shares may sum, when written to two decimals


def prior_shares(prior: Mapping[Label, float] | None, data: LabelledData) -> list[float]:
    """Return each class's share. Those that `prior` does not name keep their proportions here."""
    if not prior:
        return []
    seen = shares_in(data)
    shares = np.full(len(seen), np.nan)
    for label, share in prior.items():
        shares[find(label, data.classes, "prior")] = share
    if absent := [data.classes[at] for at in data.empty if shares[at] > 0]:
        raise ConfigError(f"prior gives a share to {listing(absent)}, which has no rows.")
    rest, left = np.isnan(shares) & (seen > 0), 1 - np.nansum(shares)
    if left <= 0 if rest.any() else abs(left) > _SUM_ROUNDING:
        raise ConfigError(
            f"The shares in prior sum to {1 - left:g}, but those of {listing(data.classes)} must "
            "sum to 1, and each must be above 0."
        )
    shares[rest] = seen[rest] * left / (seen[rest].sum() or 1)
    return (np.nan_to_num(shares) / np.nansum(shares)).tolist()


def shares_in(data: LabelledData) -> np.ndarray:
    return data.class_totals() / data.total_weight


def prior_shift(family: Family, shares: list[float], data: LabelledData) -> Tensor:
    """Return what moves each bias from these rows' shares to others (Prentice and Pyke, 1979)."""
    if not shares:
        return torch.zeros(family.outputs, dtype=torch.float64, device="cpu")
    return family.base_logits(torch.from_numpy(shares / shares_in(data)))


def reweighted(
    shares: Sequence[float], targets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the targets and weights with which some rows have these shares of the classes."""
    outcomes = Outcomes(targets, weights, len(shares) if len(shares) > 2 else None)
    amounts = outcomes.class_amounts()
    totals = amounts.sum(0)
    amounts = amounts * (totals.new_tensor(shares) * totals.sum() / totals).where(totals > 0, 0)
    weights = amounts.sum(1)
    if outcomes.hard:
        return targets, weights
    fractions = (amounts / weights[:, None]).nan_to_num(0)
    return fractions if targets.ndim == 2 else fractions[:, 1], weights


def sampled_like(held: LabelledData, training: LabelledData) -> LabelledData:
    """Weight validation rows to the training rows' shares, which suit a model before its prior."""
    own = torch.from_numpy(held.mask * (1.0 if held.weights is None else held.weights))
    targets, weights = reweighted(shares_in(training).tolist(), torch.from_numpy(held.targets), own)
    return replace(held, targets=targets.numpy(), weights=weights.numpy(), trials=None, survey=True)


def at_prior(scored: Scored, shares: list[float]) -> Scored:
    """Weight rows that were sampled as the training rows were, to be as a model will meet them."""
    if not shares:
        return scored
    targets, weights = reweighted(shares, scored.targets, scored.weights)
    sampling = scored.sampling._replace(weighting="survey")
    return replace(scored, targets=targets, weights=weights, sampling=sampling, prior=shares)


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
