"""Metrics of how scores order the rows. Any increasing score will do, and ties are exact.

Each public function checks its arguments, and hands them to the one whose name ends in `_of`.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.errors import ConfigError, DataError
from torchlogit.results.metrics.inputs import Values, as_binary, averaged, check_average, scored
from torchlogit.results.metrics.outcomes import Outcomes, Side, totals_of

_MOST_PARTS = 10**6
_SCORED_CELLS = 2**18  # at a time, so that temporaries stay small
_FEWEST_SCORED_CLASSES = 8  # fill a cache line of each row


class RocCurve(NamedTuple):
    """Point i is what `score > thresholds[i]` gives."""

    fpr: Tensor
    tpr: Tensor
    thresholds: Tensor


class Gains(NamedTuple):
    share: Tensor  # of the rows, from the highest score down
    gain: Tensor  # the share of all positives that they hold
    lift: Tensor  # gain / share


class PrCurve(NamedTuple):
    """Point i is what `score > thresholds[i]` gives."""

    precision: Tensor
    recall: Tensor
    thresholds: Tensor


Curve = TypeVar("Curve", RocCurve, PrCurve, Gains)


class Sorted:
    """The scores of one class in order, to count how much of it lies below any score."""

    def __init__(self, scores: Tensor, side: Side) -> None:
        members, weights = side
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
        fits_int32 = len(self.scores) <= torch.iinfo(torch.int32).max
        places = torch.searchsorted(self.scores, scores, right=or_equal, out_int32=fits_int32)
        return places if self.running is None else self.running[places]

    def above(self, scores: Tensor, *, or_equal: bool) -> Tensor:
        """In float64, and in place, since there may be a value for every row."""
        return self.below(scores, or_equal=not or_equal).double().neg_().add_(self.total)

    def mean(self, values: Tensor) -> Tensor:
        """Of a value for each of these scores."""
        weighted = values if self.running is None else values * self.running.diff()
        return weighted.sum(dtype=torch.float64) / self.total

    def thinned(self, points: int | None) -> Tensor:
        """About `points` of the scores, with the lowest and the highest among them."""
        step = 1 + len(self.scores) // points if points else 1
        return torch.cat([self.scores[::step], self.scores[-1:]])


Area = Callable[[Sorted, Sorted], Tensor]  # of the negatives and the positives


def roc_curve(
    scores: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    points: int | None = None,
    soft: bool | None = None,
) -> RocCurve | list[RocCurve]:
    """From (0, 0) to (1, 1). With a score for each of several classes, a list of curves."""
    return _curves(roc_curve_of, *scored(scores, actual, sample_weight, "scores", soft), points)


def gains(
    scores: Values,
    actual: Values,
    parts: int = 10,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> Gains | list[Gains]:
    """For the top tenth of the rows, the top two tenths and so on. Ties count in proportion."""
    if not isinstance(parts, int) or not 1 <= parts <= _MOST_PARTS:
        raise ConfigError(f"parts must be a whole number from 1 to {_MOST_PARTS:,}, not {parts!r}.")
    return _curves(gains_of, *scored(scores, actual, sample_weight, "scores", soft), parts)


def pr_curve(
    scores: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    points: int | None = None,
    soft: bool | None = None,
) -> PrCurve | list[PrCurve]:
    """By rising recall, from the first positive decision. A list for several classes."""
    return _curves(pr_curve_of, *scored(scores, actual, sample_weight, "scores", soft), points)


def auroc(
    scores: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    average: str | None = "auto",
    soft: bool | None = None,
) -> float | Tensor:
    """The chance that a positive row outscores a negative one; a tie counts half."""
    check_average(average)
    scores, outcomes = scored(scores, actual, sample_weight, "scores", soft)
    return _averaged_area(auroc_of, "AUROC", scores, outcomes, average)


def average_precision(
    scores: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    average: str | None = "auto",
    soft: bool | None = None,
) -> float | Tensor:
    """The mean, over the positive rows, of the precision at each one's score."""
    check_average(average)
    scores, outcomes = scored(scores, actual, sample_weight, "scores", soft)
    return _averaged_area(average_precision_of, "Average precision", scores, outcomes, average)


def top_k_accuracy(
    scores: Values,
    actual: Values,
    k: int = 5,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """How often the true class is among the k highest. Tied classes share the places left."""
    scores, outcomes = scored(scores, actual, sample_weight, "scores", soft)
    if outcomes.classes is None:
        raise DataError(
            "top_k_accuracy needs (rows, classes) scores and one class for each row, or class "
            "probabilities with soft=True."
        )
    if not isinstance(k, int) or k < 1:
        raise ConfigError(f"k must be a whole number from 1, not {k!r}.")
    return top_k_accuracy_of(scores, outcomes, k)


def by_class(scores: Tensor, outcomes: Outcomes) -> tuple[Sorted, Sorted]:
    """The negatives and the positives of a binary outcome."""
    negatives, positives = outcomes.sides()
    return Sorted(scores, negatives), Sorted(scores, positives)


def each_column(scores: Tensor, outcomes: Outcomes) -> Iterator[tuple[Tensor, Outcomes]]:
    """A binary problem for each class or label, made one at a time."""
    columns = scores[None] if scores.ndim == 1 else scores.T.contiguous()
    for place, column in enumerate(columns):
        yield column, outcomes.column(place)


def sweep(
    scores: Tensor, outcomes: Outcomes, points: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Every distinct threshold from the top down, with the FP and TP strictly above it.

    `points` thins the thresholds to about that many from each class.
    """
    negatives, positives = by_class(scores, outcomes)
    levels = torch.cat([negatives.thinned(points), positives.thinned(points)]).unique()
    # The last threshold lies below every score.
    fp = F.pad(negatives.above(levels, or_equal=False), (1, 0), value=negatives.total)
    tp = F.pad(positives.above(levels, or_equal=False), (1, 0), value=positives.total)
    levels = F.pad(levels, (1, 0), value=-torch.inf)
    return levels.flip(0), fp.flip(0), tp.flip(0)


def roc_curve_of(scores: Tensor, outcomes: Outcomes, points: int | None) -> RocCurve:
    thresholds, fp, tp = sweep(scores, outcomes, points)
    return RocCurve(fp / fp[-1], tp / tp[-1], thresholds)


def gains_of(scores: Tensor, outcomes: Outcomes, parts: int | None) -> Gains:
    assert parts is not None
    _, fp, tp = (each.cpu() for each in sweep(scores, outcomes))
    share = torch.arange(1, parts + 1, dtype=torch.float64) / parts
    gain = torch.from_numpy(np.interp(share, (fp + tp) / (fp + tp)[-1], tp / tp[-1]))
    return Gains(share, gain, gain / share)


def pr_curve_of(scores: Tensor, outcomes: Outcomes, points: int | None) -> PrCurve:
    thresholds, fp, tp = sweep(scores, outcomes, points)
    precision = tp / (tp + fp)
    recall = tp / tp[-1]
    return PrCurve(precision[1:], recall[1:], thresholds[1:])


def auroc_of(negatives: Sorted, positives: Sorted) -> Tensor:
    beaten = positives.mean(negatives.below(positives.scores, or_equal=False))
    beaten_or_tied = positives.mean(negatives.below(positives.scores, or_equal=True))
    return (beaten + beaten_or_tied) / (2 * negatives.total)


def average_precision_of(negatives: Sorted, positives: Sorted) -> Tensor:
    fp = negatives.above(positives.scores, or_equal=True)
    tp = positives.above(positives.scores, or_equal=True)
    decided = fp.add_(tp)
    precision = tp.div_(decided).nan_to_num_(0)
    return positives.mean(precision)


def areas_of(area: Area, scores: Tensor, outcomes: Outcomes) -> Tensor:
    """For each class or label. A binary problem has one."""
    return torch.stack([area(*by_class(*column)) for column in each_column(scores, outcomes)])


def top_k_accuracy_of(scores: Tensor, outcomes: Outcomes, k: int) -> float:
    def credit(scores: Tensor, outcomes: Outcomes) -> Tensor:
        """A row's share in the classes above a cut, and part of its share in those tied at it."""
        if outcomes.hard:
            cut = scores.gather(1, outcomes.actual.long()[:, None])
        else:
            cut = scores.topk(min(k, scores.shape[1])).values[:, -1:]
        above, tied = scores > cut, scores == cut
        places_left = (k - above.sum(1)).double()
        tie_credit = (places_left / tied.sum(1)).clamp(0, 1)
        if outcomes.hard:  # the whole row is at the cut
            return tie_credit
        shares = outcomes.cells()
        return (shares * above).sum(1) + (shares * tied).sum(1) * tie_credit

    return float(totals_of(credit, scores, outcomes).means())


def _curves(
    curve: Callable[[Tensor, Outcomes, int | None], Curve],
    scores: Tensor,
    outcomes: Outcomes,
    points: int | None,
) -> Curve | list[Curve]:
    scores, outcomes = as_binary(scores, outcomes)
    curves = [curve(*column, points) for column in each_column(scores, outcomes)]
    return curves[0] if scores.ndim == 1 else curves


def _averaged_area(
    area: Area, name: str, scores: Tensor, outcomes: Outcomes, average: str | None
) -> float | Tensor:
    if average == "auto":
        scores, outcomes = as_binary(scores, outcomes)
    elif average == "micro":
        scores, outcomes = scores.flatten(), outcomes.pooled()
    values = areas_of(area, scores, outcomes)
    if scores.ndim == 1:
        return float(values[0])
    support = totals_of(lambda _, part: part.cells(), scores, outcomes).sums
    return averaged(values, support, average, name, range(len(values)))


def class_scores(logits: Tensor) -> Iterator[Tensor]:
    """Of a softmax's classes, some at a time. (classes, rows)

    A score is log p up to p = 1/2. Above that, where p loses its digits, it follows the log-odds.
    """
    rows, classes = logits.shape
    parts = []
    for some in logits.split(max(1, _SCORED_CELLS // classes)):
        highest, top = some.max(1, keepdim=True)
        others = some.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        parts.append((top, highest - others, highest.logaddexp(others)))
    top, top_odds, log_total = (torch.cat(each)[:, 0] for each in zip(*parts, strict=True))

    step = max(_FEWEST_SCORED_CLASSES, _SCORED_CELLS // max(1, rows))
    for start in range(0, classes, step):
        some = logits[:, start : start + step].T
        scores = torch.sub(some, log_total, out=some.new_empty(some.shape))
        (likely,) = ((top_odds > 0) & (top >= start) & (top < start + step)).nonzero().T
        scores[top[likely] - start, likely] = top_odds[likely] - math.log(2)
        yield scores
