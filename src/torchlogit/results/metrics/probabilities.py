"""Metrics of how true the probabilities are.

Each public function checks its arguments, and hands them to the one whose name ends in `_of`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.errors import ConfigError, DataError
from torchlogit.results.metrics.inputs import Values, as_binary, scored
from torchlogit.results.metrics.outcomes import Outcomes, in_slices, totals_of, weighted_counts

BINS = 10
_MOST_BINS = 10**6  # every slice of rows makes a table of this size


class Calibration(NamedTuple):
    """For each bucket that has rows."""

    predicted: Tensor  # mean probability
    observed: Tensor  # share of positives
    weight: Tensor


def log_loss(
    logits: Values, actual: Values, *, sample_weight: Values | None = None, soft: bool | None = None
) -> float:
    """Mean negative log likelihood, from logits and never clipped; for multi-label, per cell."""
    return log_loss_of(*scored(logits, actual, sample_weight, "logits", soft))


def prediction_bias(
    probabilities: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float | Tensor:
    """Mean probability minus observed rate. With several classes or labels, a tensor of them."""
    bias = prediction_bias_of(*_inputs(probabilities, actual, sample_weight, soft))
    return bias if bias.ndim else float(bias)


def brier(
    probabilities: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """Mean squared error: summed over several classes, averaged over several labels.

    The error is against 0 and 1, so a fractional label y adds y(1 - y) to (p - y)^2.
    """
    return brier_of(*_inputs(probabilities, actual, sample_weight, soft))


def calibration_curve(
    probabilities: Values,
    actual: Values,
    bins: int = BINS,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> Calibration:
    """Of the positive class; of the likeliest among several; or of all labels pooled."""
    if not isinstance(bins, int) or not 1 <= bins <= _MOST_BINS:
        raise ConfigError(f"bins must be a whole number from 1 to a million, not {bins!r}.")
    return calibration_of(*_inputs(probabilities, actual, sample_weight, soft), bins)


def bias_by_bucket(
    probabilities: Values,
    actual: Values,
    bins: int = BINS,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> Tensor:
    """Prediction bias in each bucket of `calibration_curve`."""
    curve = calibration_curve(probabilities, actual, bins, sample_weight=sample_weight, soft=soft)
    return curve.predicted - curve.observed


def calibration_error(
    probabilities: Values,
    actual: Values,
    bins: int = BINS,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """The weighted mean size of `bias_by_bucket`."""
    curve = calibration_curve(probabilities, actual, bins, sample_weight=sample_weight, soft=soft)
    return calibration_error_of(curve)


def log_loss_of(logits: Tensor, outcomes: Outcomes) -> float:
    losses = _yes_no_losses if outcomes.classes is None else _class_losses
    return float(totals_of(losses, logits, outcomes).pooled_mean())


def prediction_bias_of(p: Tensor, outcomes: Outcomes) -> Tensor:
    return totals_of(_errors, p, outcomes).means()


def brier_of(p: Tensor, outcomes: Outcomes) -> float:
    totals = totals_of(_squared_errors, p, outcomes)
    return float(totals.pooled_mean() if outcomes.classes is None else totals.means().sum())


def calibration_of(
    p: Tensor, outcomes: Outcomes, bins: int = BINS, *, equal_rows: bool = False
) -> Calibration:
    """Its buckets are of equal width, or else hold `equal_rows`, as far as ties allow."""
    edges = _equal_edges(p, outcomes, bins) if equal_rows else None
    sums = p.new_zeros(3, bins, dtype=torch.float64)
    for some, part in in_slices(p, outcomes):
        sums += _bucket_sums(some, part, bins, edges)
    predicted, observed, weight = sums[:, sums[2] > 0]
    return Calibration(predicted / weight, observed / weight, weight)


def calibration_error_of(curve: Calibration) -> float:
    gaps = (curve.predicted - curve.observed).abs()
    return float(curve.weight @ gaps / curve.weight.sum())


def _yes_no_losses(logits: Tensor, outcomes: Outcomes) -> Tensor:
    yes = outcomes.cells()
    if outcomes.hard:
        return -F.logsigmoid(torch.where(yes, logits, -logits))
    return _surprise(yes, F.logsigmoid(logits)) + _surprise(1 - yes, F.logsigmoid(-logits))


def _class_losses(logits: Tensor, outcomes: Outcomes) -> Tensor:
    if outcomes.hard:
        return F.cross_entropy(logits, outcomes.actual.long(), reduction="none")
    return _surprise(outcomes.cells(), logits.log_softmax(1)).sum(1)


def _surprise(shares: Tensor, log_p: Tensor) -> Tensor:
    """A class with no share costs nothing, even at a probability of 0."""
    return (-shares * log_p).where(shares > 0, 0)


def _errors(p: Tensor, outcomes: Outcomes) -> Tensor:
    return p - outcomes.cells().double()


def _squared_errors(p: Tensor, outcomes: Outcomes) -> Tensor:
    squares = _errors(p, outcomes).square()
    if outcomes.hard:
        return squares
    yes = outcomes.cells()
    return squares + yes * (1 - yes)


def _equal_edges(p: Tensor, outcomes: Outcomes, bins: int) -> Tensor:
    """The least probability of each bucket but the first. A weight counts as that many rows."""
    values = p if outcomes.classes is None else p.amax(1)
    ranked, order = values.flatten().sort()
    weights = values.new_ones(len(values)) if outcomes.weights is None else outcomes.weights
    ends = weights[order // (values.numel() // len(values))].cumsum(0)
    starts = ends[-1] * torch.arange(1, bins, device=p.device) / bins
    return ranked[torch.searchsorted(ends, starts, right=True).clamp_(max=len(ranked) - 1)]


def _bucket_sums(p: Tensor, outcomes: Outcomes, bins: int, edges: Tensor | None) -> Tensor:
    """Of probabilities, outcomes and weights. (3, bins)"""
    if outcomes.classes is not None:
        p, likeliest = p.max(1)
        outcomes = Outcomes(outcomes.share_of(likeliest), outcomes.weights)
    p = p.flatten()
    pooled = outcomes.pooled()
    if pooled.hard:
        weights = torch.ones_like(p) if pooled.weights is None else pooled.weights
        yes = pooled.cells() * weights
    else:
        no, yes = pooled.amounts()
        weights = no + yes
    if edges is None:
        buckets = (p * bins).long().clamp_(max=bins - 1)
    else:
        buckets = torch.bucketize(p.contiguous(), edges, right=True)
    summed = (p * weights, yes, weights)
    return torch.stack([weighted_counts(buckets, values, bins) for values in summed])


def _inputs(
    probabilities: Values, actual: Values, sample_weight: Values | None, soft: bool | None
) -> tuple[Tensor, Outcomes]:
    p, outcomes = scored(probabilities, actual, sample_weight, "probabilities", soft)
    outside = (p < 0) | (p > 1)
    if outside.any():
        raise DataError(
            f"probabilities must lie between 0 and 1, but one is {p[outside][0].item():g}. "
            "Apply a sigmoid or softmax to logits first."
        )
    return as_binary(p, outcomes)
