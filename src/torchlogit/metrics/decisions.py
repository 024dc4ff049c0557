"""Metrics of decisions: class indices, the user's own labels, or a 0/1 matrix for multi-label.

`classes` is the number of classes, or their labels in order; by default, those that occur.
`positive` names the positive one of two labels that are not 0 and 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import DataError, listing, printable, quote
from torchlogit.metrics.inputs import (
    as_array,
    as_tensor,
    as_weights,
    averaged,
    check_average,
    check_indices,
    row_mean,
)

Classes = int | Sequence[Any] | None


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
        if counts.ndim == 3:
            return Cells(counts[:, 1, 1], counts[:, 0, 1], counts[:, 1, 0], counts[:, 0, 0])
        tp = counts.diagonal()
        fp, fn = counts.sum(0) - tp, counts.sum(1) - tp
        others = counts.sum(1).sum() - counts.sum(1)
        return Cells(tp, fp, fn, (others - fp).relu())

    @property
    def binary(self) -> bool:
        return self.counts.shape == (2, 2)

    def _cell(self, name: str) -> Any:
        values = getattr(self.cells, name).to(self.counts.dtype)
        return values[1].item() if self.binary else values

    tp = property(lambda self: self._cell("tp"), doc="A number for two classes, else a tensor.")
    fp = property(lambda self: self._cell("fp"))
    fn = property(lambda self: self._cell("fn"))
    tn = property(lambda self: self._cell("tn"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts.cpu().numpy(), dtype)

    def grid(self) -> list[list[str]]:
        """Rows of text, headings first."""
        names = [printable(label, 30) for label in self.labels]
        if self.counts.ndim == 3:
            heading, values = ["label", "TP", "FP", "FN", "TN"], torch.stack(self.cells, 1)
        else:
            heading, values = ["actual \\ predicted", *names], self.counts
        rows = [
            [f"{value:,.10g}" for value in row]
            for row in values.double().round(decimals=3).tolist()
        ]
        if self.binary:
            tags = (("TN", "FP"), ("FN", "TP"))
            rows = [[f"{tags[i][j]} {rows[i][j]}" for j in (0, 1)] for i in (0, 1)]
        return [heading, *([name, *row] for name, row in zip(names, rows, strict=True))]

    def __str__(self) -> str:
        grid = self.grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in grid)


def confusion_matrix(
    predicted: Any,
    actual: Any,
    *,
    sample_weight: Any = None,
    classes: Classes = None,
    positive: Any = None,
) -> ConfusionMatrix:
    """Rows are the actual classes and columns the predicted. Unweighted counts are integers."""
    predicted, actual, labels = _indices(predicted, actual, classes, positive)
    weights, size = as_weights(sample_weight, predicted), len(labels)
    if actual.ndim == 1:
        counts = torch.bincount(actual * size + predicted, weights, size * size)
        return ConfusionMatrix(counts.view(size, size), labels)
    pairs = (2 * actual + predicted).T
    counts = torch.stack([torch.bincount(column, weights, 4) for column in pairs])
    return ConfusionMatrix(counts.view(size, 2, 2), labels)


def accuracy(predicted: Any, actual: Any, *, sample_weight: Any = None) -> float:
    """The share of right decisions; for multi-label, over all labels of all rows."""
    predicted, actual, _ = _indices(predicted, actual, None, None)
    return float(row_mean(predicted == actual, as_weights(sample_weight, predicted)).mean())


def _rate(formula: Callable[[Cells], Tensor], doc: str) -> Callable[..., Any]:
    def metric(
        predicted: Any,
        actual: Any,
        *,
        sample_weight: Any = None,
        average: str | None = "auto",
        classes: Classes = None,
        positive: Any = None,
    ) -> Any:
        check_average(average)
        given = {"sample_weight": sample_weight, "classes": classes, "positive": positive}
        matrix = confusion_matrix(predicted, actual, **given)
        cells = matrix.cells
        if average == "auto" and len(matrix.counts) <= 2 and matrix.counts.ndim == 2:
            if positive is None and classes is None and matrix.labels not in ([0, 1], [-1, 1]):
                raise DataError(
                    f"Of {listing(matrix.labels)}, name one as positive, or pass average."
                )
            return float(formula(cells)[-1])
        if average == "micro":
            return float(formula(cells.summed()))
        return averaged(
            formula(cells), cells.tp + cells.fn, average, formula.__name__, matrix.labels
        )

    metric.__name__ = metric.__qualname__ = formula.__name__
    metric.__doc__ = doc
    return metric


precision = _rate(Cells.precision, "TP / (TP + FP): how often a positive decision is right.")
recall = _rate(Cells.recall, "TP / (TP + FN): the share of the positives that are found.")
fpr = _rate(Cells.fpr, "FP / (FP + TN): the share of the negatives that raise a false alarm.")
f1 = _rate(Cells.f1, "The harmonic mean of precision and recall.")


def balanced_accuracy(predicted: Any, actual: Any, *, sample_weight: Any = None) -> float:
    """Mean recall over the classes that occur in `actual`; for multi-label, also over labels."""
    return balanced_accuracy_of(confusion_matrix(predicted, actual, sample_weight=sample_weight))


def mcc(predicted: Any, actual: Any, *, sample_weight: Any = None) -> float:
    """Matthews correlation, pooled over labels for multi-label. A constant predictor scores 0."""
    return mcc_of(confusion_matrix(predicted, actual, sample_weight=sample_weight))


def balanced_accuracy_of(matrix: ConfusionMatrix) -> float:
    counts = matrix.counts.double()
    return float((counts.diagonal(dim1=-2, dim2=-1) / counts.sum(-1)).nanmean(-1).mean())


def mcc_of(matrix: ConfusionMatrix) -> float:
    counts = matrix.counts.double()
    counts = counts.sum(0) if counts.ndim == 3 else counts
    shares = counts / counts.sum()
    actual, predicted = shares.sum(1), shares.sum(0)
    if shares.isfinite().all() and min(actual.count_nonzero(), predicted.count_nonzero()) < 2:
        return 0.0
    spread = (1 - actual @ actual) * (1 - predicted @ predicted)
    return float((shares.trace() - actual @ predicted) / spread.sqrt())


def _indices(
    predicted: Any, actual: Any, classes: Classes, positive: Any
) -> tuple[Tensor, Tensor, list[Any]]:
    """Both as indices into the labels, which for multi-label are the columns."""
    given = None if classes is None else np.asarray(classes).tolist()
    given = list(range(given)) if isinstance(given, int) else given
    predicted, actual, words = _numbered(predicted, actual)
    predicted = as_tensor(predicted, "predicted")
    actual = as_tensor(actual, "actual", predicted)
    if predicted.shape != actual.shape or (
        predicted.is_floating_point() and predicted.frac().any()
    ):
        raise DataError(
            "predicted must hold decisions in the shape of actual, not scores or probabilities. "
            "Apply a threshold or argmax first."
        )
    if actual.ndim == 2:
        check_indices(predicted, 2, "predicted")
        check_indices(actual, 2, "actual")
        return predicted.long(), actual.long(), given or list(range(actual.shape[1]))
    if actual.is_floating_point() and actual.frac().any():
        raise DataError("actual must hold labels, not scores. The order is (predicted, actual).")

    both = torch.stack([predicted.long(), actual.long()])
    low, high = map(int, both.aminmax()) if len(actual) else (0, 0)
    if low >= 0 and high < limits.CLASSES:
        seen = torch.bincount(both.view(-1)).nonzero()[:, 0]
    else:
        seen = both.unique()
    found = [words[code] for code in seen.tolist()] if words else seen.tolist()
    labels = _order(found, given or None, positive)
    if not words and labels == list(range(len(labels))):
        return both[0], both[1], labels
    places = {label: place for place, label in enumerate(labels)}
    both = both.new_tensor([places[label] for label in found])[torch.searchsorted(seen, both)]
    return both[0], both[1], labels


def _order(found: list[Any], given: list[Any] | None, positive: Any) -> list[Any]:
    if given is not None and (unknown := set(found) - set(given)):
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


def _numbered(predicted: Any, actual: Any) -> tuple[Any, Any, list[str]]:
    """Text labels as numbers, with the text of each."""
    arrays = [
        v if isinstance(v, Tensor) else as_array(v, "A metric's input") for v in (predicted, actual)
    ]
    texts = [
        v.astype(str).ravel()
        for v in arrays
        if isinstance(v, np.ndarray) and v.dtype.kind in "OUST"
    ]
    if len(texts) == 1:
        raise DataError("Of predicted and actual, one holds text and the other numbers.")
    if not texts:
        return arrays[0], arrays[1], []
    words, codes = np.unique(np.concatenate(texts), return_inverse=True)
    return codes[: len(texts[0])], codes[len(texts[0]) :], words.tolist()
