"""Decisions and labels of any kind, as indices into one list of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.families import NO_LABEL
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelRules, of_values
from torchlogit.data.labels.labels import sort_key
from torchlogit.data.labels.outcomes import (
    are_exclusive,
    check_indices,
    is_whole,
    lacks_label,
    row_of,
    sum_to_one,
)
from torchlogit.data.sources.arrays import as_vector, declared_order
from torchlogit.data.sources.cells import places_of
from torchlogit.errors import DataError, listing, quote
from torchlogit.results.metrics.inputs import (
    Values,
    as_actual,
    as_array,
    as_tensor,
    as_weights,
    read_actual,
    without_unlabelled,
)
from torchlogit.results.metrics.outcomes import Outcomes

Classes = int | Sequence[object] | None


def as_indices(
    predicted: Values,
    actual: Values,
    sample_weight: Values | None,
    classes: Classes = None,
    positive: object = None,
    *,
    soft: bool | None = None,
) -> tuple[Tensor, Outcomes, list[Any]]:
    """Return the labelled rows as indices into the labels. Multi-label columns are the labels."""
    given = _given_labels(classes)
    declared = declared_order(actual) or []
    predicted, actual, words = _numbered(predicted, actual)
    predicted = as_tensor(predicted, "predicted")
    actual, weights = as_actual(actual, predicted), as_weights(sample_weight, predicted)
    _require_decisions(predicted, actual)
    rows: slice | Tensor = slice(None)
    if predicted.ndim == 2:
        check_indices(predicted, 2, row_of("predicted"))
        if sum_to_one(predicted).all() and are_exclusive(actual, soft, "actual"):
            predicted = predicted.long().argmax(1)
    if predicted.ndim == 2:
        cells, _ = read_actual(actual, 2, exclusive=False)
        return predicted.long(), Outcomes(cells, weights), given or list(range(actual.shape[1]))
    if actual.ndim == 2:  # one-hot
        actual, rows = read_actual(actual, actual.shape[1])
    elif actual.is_signed() and (absent := lacks_label(actual)).any():
        if NO_LABEL in given or (predicted == NO_LABEL).any():  # so it is a class
            absent = actual.isnan()
        rows = without_unlabelled(~absent, gaps=bool(actual.isnan().any()))
    predicted, actual = predicted[rows], actual[rows]
    weights = None if weights is None else weights[rows]
    both = torch.stack([predicted.long(), actual.long()])
    seen = _distinct(both)
    found = [words[code] for code in seen.tolist()] if words else seen.tolist()
    if words:  # as `classes` and `positive` spell them
        named = given or ([] if positive is None else [positive])
        known = places_of(found, named)
        found = [named[known[each]] if each in known else each for each in found]
    if not given and set(found) <= set(declared):
        given = [label for label in declared if label in found or len(declared) == 2]
    labels = _order(found, given, positive)
    if words or labels != list(range(len(labels))):
        places = {label: place for place, label in enumerate(labels)}
        place_of_seen = both.new_tensor([places[label] for label in found])
        both = place_of_seen[torch.searchsorted(seen, both)]
    return both[0], Outcomes(both[1], weights, len(labels)), labels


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
    if predicted.shape not in (actual.shape, actual.shape[:1]) or not is_whole(predicted):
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


def _numbered(predicted: Values, actual: Values) -> tuple[Values, Values, list[Any]]:
    """Read text labels as `fit` does, and return them as numbers, with the label of each."""
    both = [
        each if isinstance(each, Tensor) else as_array(each, name)
        for each, name in ((predicted, "predicted"), (actual, "actual"))
    ]
    if not any(isinstance(each, np.ndarray) and each.dtype.kind in "OUST" for each in both):
        return both[0], both[1], []
    columns = [Coded.of(as_vector(each, "actual").ravel()) for each in both]
    if len({any(isinstance(value, str) for value in each.values) for each in columns}) > 1:
        raise DataError("Of predicted and actual, one holds text and the other numbers.")
    column = of_values(Coded.joined(columns), LabelRules(), "actual", typed=True)
    if not isinstance(column, Coded):
        raise DataError("predicted and actual must hold labels, not probabilities.")
    words = sorted((value for value in column.values if value is not None), key=sort_key)
    places = {word: place for place, word in enumerate(words)}
    codes = np.array([places.get(value, np.nan) for value in column.values])[column.codes]
    return codes[: len(columns[0].codes)], codes[len(columns[0].codes) :], words
