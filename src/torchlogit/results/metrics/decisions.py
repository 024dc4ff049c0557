"""Metrics of decisions: class indices, the user's own labels, or a 0/1 matrix for multi-label.

`classes` is the number of classes, or their labels in order; by default, those that occur.
`positive` names the positive one of two labels that are not 0 and 1. Two matrices of one-hot rows
are classes, unless `soft` is false.
"""

import numbers
from collections.abc import Callable

from torch import Tensor

from torchlogit.errors import ConfigError, DataError, listing
from torchlogit.results.metrics.confusion import (
    Cells,
    ConfusionMatrix,
    balanced_accuracy_of,
    counts_of,
    mcc_of,
)
from torchlogit.results.metrics.inputs import Values, averaged, check_average
from torchlogit.results.metrics.label_indices import Classes, as_indices


def confusion_matrix(
    predicted: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    classes: Classes = None,
    positive: object = None,
    soft: bool | None = None,
) -> ConfusionMatrix:
    """Rows are the actual classes and columns the predicted. Unweighted counts are integers."""
    predicted, outcomes, labels = as_indices(
        predicted, actual, sample_weight, classes, positive, soft=soft
    )
    counts = counts_of(predicted, outcomes)
    return ConfusionMatrix(counts.long() if sample_weight is None else counts, labels)


def accuracy(
    predicted: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """The share of right decisions; for multi-label, over all labelled cells."""
    predicted, outcomes, _ = as_indices(predicted, actual, sample_weight, soft=soft)
    return float(outcomes.totals(predicted == outcomes.actual).pooled_mean())


def _rate(formula: Callable[[Cells], Tensor], doc: str) -> Callable[..., float | Tensor]:
    def metric(
        predicted: Values,
        actual: Values,
        *,
        sample_weight: Values | None = None,
        average: str | None = "auto",
        classes: Classes = None,
        positive: object = None,
        soft: bool | None = None,
    ) -> float | Tensor:
        check_average(average)
        matrix = confusion_matrix(
            predicted,
            actual,
            sample_weight=sample_weight,
            classes=classes,
            positive=positive,
            soft=soft,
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
    predicted: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """Mean recall over the classes that occur in `actual`; for multi-label, also over labels."""
    return balanced_accuracy_of(
        confusion_matrix(predicted, actual, sample_weight=sample_weight, soft=soft)
    )


def mcc(
    predicted: Values,
    actual: Values,
    *,
    sample_weight: Values | None = None,
    soft: bool | None = None,
) -> float:
    """Matthews correlation, pooled over labels for multi-label. A constant predictor scores 0."""
    return mcc_of(confusion_matrix(predicted, actual, sample_weight=sample_weight, soft=soft))


def expected_cost(
    predicted: Values,
    actual: Values,
    cost_fp: float,
    cost_fn: float,
    *,
    sample_weight: Values | None = None,
    positive: object = None,
    soft: bool | None = None,
) -> float:
    """The mean cost of a row's mistakes, for two classes or summed over several labels."""
    if not all(isinstance(each, numbers.Real) and float(each) >= 0 for each in (cost_fp, cost_fn)):
        raise ConfigError("cost_fp and cost_fn must be numbers, 0 or more.")
    matrix = confusion_matrix(
        predicted, actual, sample_weight=sample_weight, positive=positive, soft=soft
    )
    if not matrix.multilabel and len(matrix.labels) > 2:
        raise ConfigError("expected_cost is for two classes or multi-label.")
    costs = matrix.cells.cost(cost_fp, cost_fn)
    return float(costs.sum() if matrix.multilabel else costs[-1])
