"""Metrics of how scores order the rows. Any increasing score will do, and ties are exact."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.errors import ConfigError, DataError
from torchlogit.metrics.inputs import (
    Rows,
    averaged,
    check_average,
    outcomes,
    positive_column,
    row_mean,
    scored,
)


class RocCurve(NamedTuple):
    """Point i is what `score > thresholds[i]` gives."""

    fpr: Tensor
    tpr: Tensor
    thresholds: Tensor


class PrCurve(NamedTuple):
    """Point i is what `score > thresholds[i]` gives."""

    precision: Tensor
    recall: Tensor
    thresholds: Tensor


class Sorted:
    """The scores of one class in order, to count how much of it lies below any score."""

    def __init__(self, scores: Tensor, weights: Tensor | None, members: Tensor) -> None:
        self.running = None
        if weights is None and scores.device.type == "cpu":  # NumPy's sort is many times faster
            values = np.compress(members.numpy(), scores.numpy())
            values.sort()
            self.scores = torch.from_numpy(values)
        elif weights is None:
            self.scores = scores[members].sort().values
        else:
            members = members & (weights > 0)
            self.scores, order = scores[members].sort()
            self.running = F.pad(weights[members][order].cumsum(0), (1, 0))
        self.total = len(self.scores) if self.running is None else float(self.running[-1])

    def below(self, scores: Tensor, *, or_equal: bool) -> Tensor:
        places = torch.searchsorted(
            self.scores, scores, right=or_equal, out_int32=self.total < 2**31
        )
        return places if self.running is None else self.running[places]

    def mean(self, values: Tensor) -> Tensor:
        """Of a value for each of these scores."""
        weighted = values if self.running is None else values * self.running.diff()
        return weighted.sum(dtype=torch.float64) / self.total


def by_class(scores: Tensor, positive: Tensor, weights: Tensor | None) -> tuple[Sorted, Sorted]:
    return Sorted(scores, weights, ~positive), Sorted(scores, weights, positive)


def sweep(
    scores: Tensor, positive: Tensor, weights: Tensor | None, points: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Every distinct threshold from the top down, with the FP and TP strictly above it.

    `points` thins the thresholds to about that many from each class.
    """
    negatives, positives = by_class(scores, positive, weights)
    steps = [
        (c.scores, 1 + len(c.scores) // points if points else 1) for c in (negatives, positives)
    ]
    levels = torch.cat([part for s, step in steps for part in (s[::step], s[-1:])]).unique()
    fp, tp = (
        F.pad(each.total - each.below(levels, or_equal=True).double(), (1, 0), value=each.total)
        for each in (negatives, positives)
    )
    return F.pad(levels, (1, 0), value=-torch.inf).flip(0), fp.flip(0), tp.flip(0)


def roc_curve(
    scores: Any, actual: Any, *, sample_weight: Any = None, points: int | None = None
) -> Any:
    """From (0, 0) to (1, 1). With a score for each of several classes, a list of curves."""

    def curve(thresholds: Tensor, fp: Tensor, tp: Tensor) -> RocCurve:
        return RocCurve(fp / fp[-1], tp / tp[-1], thresholds)

    return _curves(curve, scored(scores, actual, sample_weight, "scores"), points)


def pr_curve(
    scores: Any, actual: Any, *, sample_weight: Any = None, points: int | None = None
) -> Any:
    """By rising recall, from the first positive decision. A list for several classes."""

    def curve(thresholds: Tensor, fp: Tensor, tp: Tensor) -> PrCurve:
        return PrCurve((tp / (tp + fp))[1:], (tp / tp[-1])[1:], thresholds[1:])

    return _curves(curve, scored(scores, actual, sample_weight, "scores"), points)


def auroc(
    scores: Any, actual: Any, *, sample_weight: Any = None, average: str | None = "auto"
) -> Any:
    """The chance that a positive row outscores a negative one; a tie counts half."""

    def area(negatives: Sorted, positives: Sorted) -> Tensor:
        beaten = (negatives.below(positives.scores, or_equal=tie) for tie in (False, True))
        return sum(map(positives.mean, beaten)) / (2 * negatives.total)  # type: ignore[return-value]

    return _per_class(area, "AUROC", scores, actual, sample_weight, average)


def average_precision(
    scores: Any, actual: Any, *, sample_weight: Any = None, average: str | None = "auto"
) -> Any:
    """The mean, over the positive rows, of the precision at each one's score."""

    def area(*classes: Sorted) -> Tensor:
        fp, tp = (
            c.below(classes[1].scores, or_equal=False).double().sub_(c.total) for c in classes
        )
        return classes[1].mean(tp.div_(fp.add_(tp)).nan_to_num_(0))  # the signs cancel

    return _per_class(area, "Average precision", scores, actual, sample_weight, average)


def top_k_accuracy(scores: Any, actual: Any, k: int = 5, *, sample_weight: Any = None) -> float:
    """How often the true class is among the k highest. Tied classes share the places left."""
    scores, actual, weights = scored(scores, actual, sample_weight, "scores")
    if scores.ndim == actual.ndim:
        raise DataError("top_k_accuracy needs (rows, classes) scores and one class for each row.")
    if not isinstance(k, int) or k < 1:
        raise ConfigError(f"k must be a whole number from 1, not {k!r}.")
    true = scores.gather(1, actual.long()[:, None])
    places_left = (k - (scores > true).sum(1)).double()
    return float(row_mean((places_left / (scores == true).sum(1)).clamp(0, 1), weights))


def _curves(curve: Callable[..., Any], given: Rows, points: int | None) -> Any:
    scores, actual, weights = given
    scores = positive_column(scores, actual)
    truth = outcomes(scores, actual)
    if scores.ndim == 1:
        return curve(*sweep(scores, truth, weights, points))
    return [curve(*sweep(s, t, weights, points)) for s, t in zip(scores.T, truth.T, strict=True)]


def _per_class(
    area: Callable[[Sorted, Sorted], Tensor],
    name: str,
    scores: Any,
    actual: Any,
    sample_weight: Any,
    average: str | None,
) -> Any:
    check_average(average)
    scores, actual, weights = scored(scores, actual, sample_weight, "scores")
    scores = positive_column(scores, actual) if average == "auto" else scores
    truth = outcomes(scores, actual)
    if average == "micro" and scores.ndim == 2:
        weights = None if weights is None else weights.repeat_interleave(scores.shape[1])
        scores, truth = scores.flatten(), truth.flatten()
    if scores.ndim == 1:
        return float(area(*by_class(scores, truth, weights)))
    columns = zip(scores.T.contiguous(), truth.T.contiguous(), strict=True)
    values = torch.stack([area(*by_class(s, t, weights)) for s, t in columns])
    return averaged(values, row_mean(truth, weights), average, name, range(len(values)))
