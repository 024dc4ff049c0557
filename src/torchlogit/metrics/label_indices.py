"""Decisions and labels of any kind, as indices into one list of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import DataError, listing, quote
from torchlogit.metrics.inputs import (
    Values,
    as_actual,
    as_array,
    as_tensor,
    check_indices,
    is_whole,
)

Classes = int | Sequence[object] | None


def as_indices(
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
