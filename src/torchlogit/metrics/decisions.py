"""Metrics of decisions: class indices, the user's own labels, or a 0/1 matrix for multi-label.

`classes` is the number of classes, or their labels in order; by default, those that occur.
`positive` names the positive one of two labels that are not 0 and 1.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import ConfigError, DataError, listing, printable, quote
from torchlogit.metrics.inputs import (
    Values,
    as_actual,
    as_array,
    as_tensor,
    as_weights,
    averaged,
    check_average,
    check_indices,
    is_whole,
)
from torchlogit.metrics.outcomes import Outcomes, weighted_counts

Classes = int | Sequence[object] | None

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


def confusion_matrix(
    predicted: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    classes: Classes = None,
    positive: object = None,
) -> ConfusionMatrix:
    """Rows are the actual classes and columns the predicted. Unweighted counts are integers."""
    predicted, actual, labels = _indices(predicted, actual, classes, positive)
    weights = as_weights(sample_weight, predicted)
    outcomes = Outcomes(actual, weights, len(labels) if actual.ndim == 1 else None)
    counts = counts_of(predicted, outcomes)
    return ConfusionMatrix(counts.long() if weights is None else counts, labels)


def accuracy(predicted: Values, actual: Values, *, sample_weight: Values | None = None) -> float:
    """The share of right decisions; for multi-label, over all labelled cells."""
    predicted, actual, _ = _indices(predicted, actual, None, None)
    outcomes = Outcomes(actual, as_weights(sample_weight, predicted))
    return float(outcomes.totals(predicted == actual).pooled_mean())


def _rate(formula: Callable[[Cells], Tensor], doc: str) -> Callable[..., float | Tensor]:
    def metric(
        predicted: Values,
        actual: Values,
        *,
        sample_weight: Values | None = None,
        average: str | None = "auto",
        classes: Classes = None,
        positive: object = None,
    ) -> float | Tensor:
        check_average(average)
        matrix = confusion_matrix(
            predicted, actual, sample_weight=sample_weight, classes=classes, positive=positive
        )
        cells = matrix.cells
        if average == "auto" and len(matrix.labels) <= 2 and not matrix.multilabel:
            if positive is None and classes is None and matrix.labels not in ([0, 1], [-1, 1]):
                raise DataError(
                    f"Of {listing(matrix.labels)}, name one as positive, or pass average."
                )
            return float(formula(cells)[-1])
        if average == "micro":
            return float(formula(cells.summed()))
        return averaged(formula(cells), cells.support(), average, formula.__name__, matrix.labels)

    metric.__name__ = metric.__qualname__ = formula.__name__
    metric.__doc__ = doc
    return metric


precision = _rate(Cells.precision, "TP / (TP + FP): how often a positive decision is right.")
recall = _rate(Cells.recall, "TP / (TP + FN): the share of the positives that are found.")
fpr = _rate(Cells.fpr, "FP / (FP + TN): the share of the negatives that raise a false alarm.")
f1 = _rate(Cells.f1, "The harmonic mean of precision and recall.")


def balanced_accuracy(
    predicted: Values, actual: Values, *, sample_weight: Values | None = None
) -> float:
    """Mean recall over the classes that occur in `actual`; for multi-label, also over labels."""
    return balanced_accuracy_of(confusion_matrix(predicted, actual, sample_weight=sample_weight))


def mcc(predicted: Values, actual: Values, *, sample_weight: Values | None = None) -> float:
    """Matthews correlation, pooled over labels for multi-label. A constant predictor scores 0."""
    return mcc_of(confusion_matrix(predicted, actual, sample_weight=sample_weight))


def expected_cost(
    predicted: Values,
    actual: Values,
    cost_fp: float,
    cost_fn: float,
    *,
    sample_weight: Values | None = None,
    positive: object = None,
) -> float:
    """The mean cost of a row's mistakes, for two classes or summed over several labels."""
    if not all(isinstance(each, numbers.Real) and float(each) >= 0 for each in (cost_fp, cost_fn)):
        raise ConfigError("cost_fp and cost_fn must be numbers, 0 or more.")
    matrix = confusion_matrix(predicted, actual, sample_weight=sample_weight, positive=positive)
    if not matrix.multilabel and len(matrix.labels) > 2:
        raise ConfigError("expected_cost is for two classes or multi-label.")
    costs = matrix.cells.cost(cost_fp, cost_fn)
    return float(costs.sum() if matrix.multilabel else costs[-1])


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


def _indices(
    predicted: Values, actual: Values, classes: Classes, positive: object
) -> tuple[Tensor, Tensor, list[Any]]:
    """Both as indices into the labels, which for multi-label are the columns."""
    given = _given_labels(classes)
    predicted, actual, words = _numbered(predicted, actual)
    predicted = as_tensor(predicted, "predicted")
    actual = as_actual(actual, predicted)
    _require_decisions(predicted, actual)
    if actual.ndim == 2:
        check_indices(predicted, 2, "predicted")
        check_indices(_blanks_as_zero(actual), 2, "actual")
        actual = actual.bool() if is_whole(actual) else actual.double()
        return predicted.long(), actual, given or list(range(actual.shape[1]))

    both = torch.stack([predicted.long(), actual.long()])
    seen = _distinct(both)
    found = [words[code] for code in seen.tolist()] if words else seen.tolist()
    labels = _order(found, given, positive)
    if words or labels != list(range(len(labels))):
        places = {label: place for place, label in enumerate(labels)}
        place_of_seen = both.new_tensor([places[label] for label in found])
        both = place_of_seen[torch.searchsorted(seen, both)]
    return both[0], both[1], labels


def _given_labels(classes: Classes) -> list[Any]:
    if classes is None:
        return []
    given = np.asarray(classes).tolist()
    return list(range(given)) if isinstance(given, int) else given


def _require_decisions(predicted: Tensor, actual: Tensor) -> None:
    if not is_whole(_blanks_as_zero(actual)):
        raise DataError(
            "actual must hold labels, not scores. The order is (predicted, actual). This metric "
            "needs hard labels; Classifier.evaluate handles fractions."
        )
    if predicted.shape != actual.shape or not is_whole(predicted):
        raise DataError(
            "predicted must hold decisions in the shape of actual, not scores or probabilities. "
            "Apply a threshold or argmax first."
        )


def _blanks_as_zero(actual: Tensor) -> Tensor:
    return actual.where(~actual.isnan(), 0) if actual.is_floating_point() else actual


def _distinct(codes: Tensor) -> Tensor:
    """In order. Counting is quicker than sorting, where the codes are small."""
    if codes.numel():
        low, high = codes.aminmax()
        if low >= 0 and high < limits.CLASSES:
            return torch.bincount(codes.view(-1)).nonzero()[:, 0]
    return codes.unique()


def _order(found: list[Any], given: list[Any], positive: object) -> list[Any]:
    unknown = set(found) - set(given)
    if given and unknown:
        raise DataError(f"{listing(sorted(unknown))} is not among the classes {listing(given)}.")
    labels = given or ([0, 1] if set(found) <= {0, 1} else found)
    if len(labels) > limits.CLASSES:
        raise DataError(f"There are {len(labels):,} labels; the limit is {limits.CLASSES:,}.")
    if positive is None:
        return labels
    others = [label for label in labels if label != positive]
    if len(others) > 1:
        raise DataError(
            f"positive is {quote(positive)}, but must be one of two labels: {listing(labels)}."
        )
    return [*(others or ["(other)"]), positive]


def _numbered(predicted: Values, actual: Values) -> tuple[Values, Values, list[str]]:
    """Text labels as numbers, with the text of each."""
    if not isinstance(predicted, Tensor):
        predicted = as_array(predicted, "predicted")
    if not isinstance(actual, Tensor):
        actual = as_array(actual, "actual")
    texts = [
        each.astype(str).ravel()
        for each in (predicted, actual)
        if isinstance(each, np.ndarray) and each.dtype.kind in "OUST"
    ]
    if len(texts) == 1:
        raise DataError("Of predicted and actual, one holds text and the other numbers.")
    if not texts:
        return predicted, actual, []
    words, codes = np.unique(np.concatenate(texts), return_inverse=True)
    return codes[: len(texts[0])], codes[len(texts[0]) :], words.tolist()
