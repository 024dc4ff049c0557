"""Labels and weights as every metric reads them, whether hard, fractional or partly absent.

A row with a fractional label counts as that share of a row in each class, so binomial counts give
the metrics of the 0/1 rows that they stand for. A cell with no label counts as nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family

_SLICE_CELLS = 2**17  # temporaries of this many float64 values stay in cache
_ROUNDING = 1e-14  # successes / trials * trials misses successes by a few ulps of trials


class Side(NamedTuple):
    """The rows that are in a class, or those that are not."""

    members: Tensor
    weights: Tensor | None  # of every row, though only those of members mean anything


class Totals(NamedTuple):
    """A weighted sum and the weight behind it, for each column."""

    sums: Tensor
    weights: Tensor

    def means(self) -> Tensor:
        return self.sums / self.weights

    def pooled_mean(self) -> Tensor:
        return self.sums.sum() / self.weights.sum()


@dataclass(frozen=True)
class Outcomes:
    """What happened to each row.

    | `classes` | `actual` of integers or booleans | `actual` of floats                     |
    | None      | 0 or 1: (rows,), (rows, labels)  | the share of yes; NaN for no label     |
    | a number  | class indices: (rows,)           | each class's share: (rows, classes)    |
    """

    actual: Tensor
    weights: Tensor | None = None  # (rows,) float64
    classes: int | None = None  # set where a row's classes exclude one another

    @classmethod
    def of(cls, family: Family, targets: Tensor, weights: Tensor | None) -> "Outcomes":
        """The targets of a model with this family."""
        return cls(
            targets.double() if targets.is_floating_point() else targets,
            None if weights is None else weights.double(),
            None if family.thresholded else family.classes,
        )

    def __len__(self) -> int:
        return len(self.actual)

    @property
    def hard(self) -> bool:
        """Whether every label is known to be present and whole."""
        return not self.actual.is_floating_point()

    def take(self, rows: slice | Tensor) -> "Outcomes":
        weights = None if self.weights is None else self.weights[rows]
        return Outcomes(self.actual[rows], weights, self.classes)

    def cells(self) -> Tensor:
        """The share of yes, shaped as the scores are. Booleans for hard labels."""
        if not self.hard:
            return self.actual
        if self.classes is None:
            return self.actual.bool()
        return self.actual[:, None] == torch.arange(self.classes, device=self.actual.device)

    def share_of(self, chosen: Tensor) -> Tensor:
        """How much of each row is in the class `chosen` for it. (rows,)"""
        if self.hard:
            return self.actual == chosen
        return self.actual.gather(1, chosen[:, None])[:, 0]

    def column(self, place: int) -> "Outcomes":
        """One class against the rest, or one label. A binary outcome is its own only column."""
        if self.actual.ndim == 2:
            return Outcomes(self.actual[:, place].contiguous(), self.weights)
        if self.classes is not None:
            return Outcomes(self.actual == place, self.weights)
        return self

    def pooled(self) -> "Outcomes":
        """Every cell as a binary row of its own, in the order of `scores.flatten()`."""
        cells = self.cells()
        if cells.ndim == 1 or self.weights is None:
            return Outcomes(cells.flatten(), self.weights)
        return Outcomes(cells.flatten(), self.weights.repeat_interleave(cells.shape[1]))

    def amounts(self) -> tuple[Tensor, Tensor]:
        """The weight of no and the weight of yes, each shaped as the scores are."""
        shares = self.cells().double()
        no = (1 - shares).nan_to_num(0)
        yes = shares.nan_to_num(0)
        if self.weights is None:
            return no, yes
        weights = _across(self.weights, shares)
        return _share_of_weight(no, weights), _share_of_weight(yes, weights)

    def class_amounts(self) -> Tensor:
        """The weight of each row in each class, of which a binary outcome has two."""
        no, yes = self.amounts()
        return torch.stack([no, yes], 1) if self.classes is None else yes

    def sides(self) -> tuple[Side, Side]:
        """The negatives and positives of a binary outcome. A fractional row is among both."""
        if self.hard:
            positive = self.cells()
            return Side(~positive, self.weights), Side(positive, self.weights)
        no, yes = self.amounts()
        return Side(no > 0, no), Side(yes > 0, yes)

    def totals(self, values: Tensor) -> Totals:
        """Of a value for each row or each cell, over those that have a label."""
        weights = None if self.weights is None else _across(self.weights, values)
        if not self.hard and self.classes is None:
            labelled = (~self.actual.isnan()).double()
            weights = labelled if weights is None else weights * labelled
        if weights is None:
            sums = values.sum(0, dtype=torch.float64)
            return Totals(sums, torch.full_like(sums, len(values)))
        # A row of no weight and infinite loss would otherwise give NaN.
        sums = (values * weights).where(weights > 0, 0).sum(0)
        return Totals(sums, weights.sum(0).expand_as(sums))

    def trial_counts(self) -> Tensor | None:
        """How many trials of each row fell in each class, if the labels are counts. (rows, classes)

        Fractional labels are taken for counts when every share of every weight is a whole number.
        """
        multilabel = self.classes is None and self.actual.ndim == 2
        if self.hard or self.weights is None or multilabel:
            return None
        counts = self.class_amounts()
        return None if counts.frac().any() else counts

    def observations(self) -> "Outcomes":
        """With each observation counted once: a trial for counts, and otherwise a row."""
        return replace(self, weights=None) if self.trial_counts() is None else self


def in_slices(scores: Tensor, outcomes: Outcomes) -> Iterator[tuple[Tensor, Outcomes]]:
    """So that temporaries stay small, however many rows there are. There is at least one slice."""
    step = max(1, _SLICE_CELLS // max(1, scores[:1].numel()))
    for start in range(0, max(1, len(scores)), step):
        rows = slice(start, start + step)
        yield scores[rows].double(), outcomes.take(rows)


def totals_of(
    measure: Callable[[Tensor, Outcomes], Tensor], scores: Tensor, outcomes: Outcomes
) -> Totals:
    """Of `measure(scores, outcomes)`, which gives a value for each row or each cell."""
    parts = (part.totals(measure(some, part)) for some, part in in_slices(scores, outcomes))
    sums, weights = next(parts)
    for more in parts:
        sums = sums + more.sums
        weights = weights + more.weights
    return Totals(sums, weights)


def _across(weights: Tensor, values: Tensor) -> Tensor:
    """Row weights in a shape that multiplies `values`."""
    return weights[:, None] if values.ndim == 2 else weights


def _share_of_weight(shares: Tensor, weights: Tensor) -> Tensor:
    """Whole where only rounding keeps it from being so, which makes counts exact."""
    amounts = shares * weights
    whole = amounts.round()
    return whole.where((amounts - whole).abs() <= _ROUNDING * weights, amounts)


def weighted_counts(places: Tensor, weights: Tensor | None, size: int) -> Tensor:
    """`bincount`, whose weighted form CUDA refuses when it must be deterministic."""
    if weights is None or places.is_cpu:
        return torch.bincount(places, weights, size)
    return weights.new_zeros(size).index_add_(0, places.long(), weights)
