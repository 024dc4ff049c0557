"""Metrics of how true the probabilities are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.errors import ConfigError, DataError
from torchlogit.metrics.inputs import (
    Rows,
    in_slices,
    mean_of,
    outcomes,
    positive_column,
    row_mean,
    scored,
)


class Calibration(NamedTuple):
    """For each bucket of equal width that has rows."""

    predicted: Tensor  # mean probability
    observed: Tensor  # share of positives
    weight: Tensor


def log_loss(logits: Any, actual: Any, *, sample_weight: Any = None) -> float:
    """Mean negative log likelihood, from logits and never clipped; for multi-label, per label."""

    def losses(logits: Tensor, actual: Tensor) -> Tensor:
        if logits.ndim > actual.ndim:
            return F.cross_entropy(logits, actual.long(), reduction="none")
        return -F.logsigmoid(torch.where(actual.bool(), logits, -logits))

    return float(mean_of(losses, scored(logits, actual, sample_weight, "logits")).mean())


def prediction_bias(probabilities: Any, actual: Any, *, sample_weight: Any = None) -> Any:
    """Mean probability minus observed rate. With several classes or labels, a tensor of them."""
    bias = mean_of(_errors, _inputs(probabilities, actual, sample_weight))
    return bias if bias.ndim else float(bias)


def brier(probabilities: Any, actual: Any, *, sample_weight: Any = None) -> float:
    """Mean squared error: summed over several classes, averaged over several labels."""
    p, actual, _ = given = _inputs(probabilities, actual, sample_weight)
    errors = mean_of(lambda p, actual: _errors(p, actual).square(), given)
    return float(errors.sum() if p.ndim > actual.ndim else errors.mean())


def calibration_curve(
    probabilities: Any, actual: Any, bins: int = 10, *, sample_weight: Any = None
) -> Calibration:
    """Of the positive class; of the likeliest among several; or of all labels pooled."""
    if not isinstance(bins, int) or not 1 <= bins <= 10**6:
        raise ConfigError(f"bins must be a whole number from 1 to a million, not {bins!r}.")
    slices = in_slices(*_inputs(probabilities, actual, sample_weight))
    sums: Any = sum(_bucket_sums(*rows, bins) for rows in slices)
    predicted, observed, weight = (each[sums[2] > 0] for each in sums)
    return Calibration(predicted / weight, observed / weight, weight)


def bias_by_bucket(
    probabilities: Any, actual: Any, bins: int = 10, *, sample_weight: Any = None
) -> Tensor:
    """Prediction bias in each bucket of `calibration_curve`."""
    curve = calibration_curve(probabilities, actual, bins, sample_weight=sample_weight)
    return curve.predicted - curve.observed


def calibration_error(
    probabilities: Any, actual: Any, bins: int = 10, *, sample_weight: Any = None
) -> float:
    """The weighted mean size of `bias_by_bucket`."""
    curve = calibration_curve(probabilities, actual, bins, sample_weight=sample_weight)
    return float(row_mean((curve.predicted - curve.observed).abs(), curve.weight))


def _errors(p: Tensor, actual: Tensor) -> Tensor:
    return p - outcomes(p, actual).double()


def _bucket_sums(p: Tensor, actual: Tensor, weights: Tensor | None, bins: int) -> Tensor:
    """Of probabilities, outcomes and weights. (3, bins)"""
    if p.ndim > actual.ndim:
        p, likeliest = p.max(1)
        actual = actual == likeliest
    if weights is not None and p.ndim == 2:
        weights = weights.repeat_interleave(p.shape[1])
    p, actual = p.flatten(), actual.flatten()
    weights = torch.ones_like(p) if weights is None else weights
    buckets = (p * bins).long().clamp_(max=bins - 1)
    return torch.stack([torch.bincount(buckets, v * weights, bins) for v in (p, actual, 1)])


def _inputs(probabilities: Any, actual: Any, weights: Any) -> Rows:
    p, actual, weights = scored(probabilities, actual, weights, "probabilities")
    if (outside := (p < 0) | (p > 1)).any():
        raise DataError(
            f"probabilities must lie between 0 and 1, but one is {p[outside][0].item():g}. "
            "Apply a sigmoid or softmax to logits first."
        )
    return positive_column(p, actual), actual, weights
