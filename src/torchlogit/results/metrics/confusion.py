"""The confusion matrix, and the rates that follow from its counts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchlogit.errors import printable
from torchlogit.results.metrics.outcomes import Outcomes, weighted_counts

_LABEL_WIDTH = 30  # characters of a class's name in a printed matrix


class Cells(NamedTuple):
    """For each class against the rest, or each label."""

    tp: Tensor
    fp: Tensor
    fn: Tensor
    tn: Tensor

    def precision(self) -> Tensor:
        return self.tp / (self.tp + self.fp)

    def recall(self) -> Tensor:
        return self.tp / (self.tp + self.fn)

    def fpr(self) -> Tensor:
        return self.fp / (self.fp + self.tn)

    def f1(self) -> Tensor:
        return 2 * self.tp / (2 * self.tp + self.fp + self.fn)

    def support(self) -> Tensor:
        return self.tp + self.fn

    def cost(self, of_fp: float, of_fn: float) -> Tensor:
        """For each row, on average."""
        return (of_fp * self.fp + of_fn * self.fn) / (self.tp + self.fp + self.fn + self.tn)

    def baseline_cost(self, of_fp: float, of_fn: float) -> Tensor:
        """That of always answering yes, or always no, whichever is the less."""
        negatives, positives = self.fp + self.tn, self.support()
        return (of_fp * negatives).minimum(of_fn * positives) / (negatives + positives)

    def summed(self) -> "Cells":
        return Cells(*(cell.sum() for cell in self))


@dataclass(frozen=True)
class ConfusionMatrix:
    """`counts[actual, predicted]`; for multi-label, one 2 x 2 matrix for each label."""

    counts: Tensor
    labels: list[Any]

    @property
    def cells(self) -> Cells:
        counts = self.counts.double()
        if self.multilabel:
            return Cells(counts[:, 1, 1], counts[:, 0, 1], counts[:, 1, 0], counts[:, 0, 0])
        tp = counts.diagonal()
        support = counts.sum(1)
        fp = counts.sum(0) - tp
        fn = support - tp
        others = support.sum() - support
        return Cells(tp, fp, fn, (others - fp).relu())

    @property
    def binary(self) -> bool:
        return self.counts.shape == (2, 2)

    @property
    def multilabel(self) -> bool:
        return self.counts.ndim == 3

    @property
    def tp(self) -> float | Tensor:
        """A number for two classes, else a tensor; and so are `fp`, `fn` and `tn`."""
        return self._reported(self.cells.tp)

    @property
    def fp(self) -> float | Tensor:
        return self._reported(self.cells.fp)

    @property
    def fn(self) -> float | Tensor:
        return self._reported(self.cells.fn)

    @property
    def tn(self) -> float | Tensor:
        return self._reported(self.cells.tn)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts.cpu().numpy(), dtype)

    def grid(self) -> list[list[str]]:
        """Rows of text, headings first."""
        names = [printable(label, _LABEL_WIDTH) for label in self.labels]
        if self.multilabel:
            heading = ["label", "TP", "FP", "FN", "TN"]
            values = torch.stack(self.cells, 1)
        else:
            heading = ["actual \\ predicted", *names]
            values = self.counts
        rows = [[amount(value) for value in row] for row in values.tolist()]
        if self.binary:
            (tn, fp), (fn, tp) = rows
            rows = [[f"TN {tn}", f"FP {fp}"], [f"FN {fn}", f"TP {tp}"]]
        return [heading, *([name, *row] for name, row in zip(names, rows, strict=True))]

    def __str__(self) -> str:
        grid = self.grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in grid)

    def _reported(self, cell: Tensor) -> float | Tensor:
        values = cell.to(self.counts.dtype)
        return values[1].item() if self.binary else values


def amount(rows: float) -> str:
    """A number of rows, which weights or fractional labels may keep from being whole."""
    return f"{round(rows, 3):,.10g}"


def counts_of(predicted: Tensor, outcomes: Outcomes) -> Tensor:
    """The `counts` of a `ConfusionMatrix`. They are integers for hard labels with no weights."""
    if predicted.ndim == 2:
        columns = enumerate(predicted.T)
        return torch.stack([counts_of(each, outcomes.column(place)) for place, each in columns])
    size = outcomes.classes or 2
    if outcomes.hard:
        pairs = outcomes.actual.long() * size + predicted
        return weighted_counts(pairs, outcomes.weights, size * size).view(size, size)
    amounts = outcomes.class_amounts()
    by_predicted = amounts.new_zeros(size, size).index_add_(0, predicted.long(), amounts)
    return by_predicted.T.contiguous()


def accuracy_of(matrix: ConfusionMatrix) -> float:
    counts = matrix.counts.double()
    return float(counts.diagonal(dim1=-2, dim2=-1).sum() / counts.sum())


def baseline_accuracy_of(matrix: ConfusionMatrix) -> float:
    """Of always answering the majority class; for multi-label, that of each label."""
    counts = matrix.counts.double()
    return float(counts.sum(-1).amax(-1).sum() / counts.sum())


def balanced_accuracy_of(matrix: ConfusionMatrix) -> float:
    counts = matrix.counts.double()
    recalls = counts.diagonal(dim1=-2, dim2=-1) / counts.sum(-1)
    return float(recalls.nanmean(-1).nanmean())


def mcc_of(matrix: ConfusionMatrix) -> float:
    counts = matrix.counts.double()
    if matrix.multilabel:
        counts = counts.sum(0)
    shares = counts / counts.sum()
    actual, predicted = shares.sum(1), shares.sum(0)
    constant = min(actual.count_nonzero(), predicted.count_nonzero()) < 2
    if constant and shares.isfinite().all():
        return 0.0
    spread = (1 - actual @ actual) * (1 - predicted @ predicted)
    return float((shares.trace() - actual @ predicted) / spread.sqrt())


def mean_rank_error_of(matrix: ConfusionMatrix) -> float:
    """Return how many classes away from the true one a prediction is, on average."""
    counts = matrix.counts.double()
    return float((counts * _distances(counts)).sum() / counts.sum())


def quadratic_kappa_of(matrix: ConfusionMatrix) -> float:
    """Return 1 less the squared error in ranks, as a share of that of chance (Cohen, 1968)."""
    counts = matrix.counts.double()
    by_chance = torch.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    costs = _distances(counts).square()
    return float(1 - (counts * costs).sum() / (by_chance * costs).sum())


def _distances(counts: Tensor) -> Tensor:
    ranks = torch.arange(len(counts), device=counts.device)
    return (ranks - ranks[:, None]).abs()


def exact_match_of(predicted: Tensor, outcomes: Outcomes) -> float:
    """The share of rows whose labelled cells are all right, among the rows that have any.

    The fractional labels of a row are taken to be independent of one another.
    """
    yes = outcomes.cells()
    if outcomes.hard:
        matches = (predicted.bool() == yes).all(1)
    else:
        right = torch.where(predicted.bool(), yes, 1 - yes)
        matches = right.nan_to_num(1).prod(1)
        matches[yes.isnan().all(1)] = torch.nan
    return float(Outcomes(matches, outcomes.weights).totals(matches).means())
