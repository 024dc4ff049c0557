"""Checking what a metric is given, and averaging what it finds."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.errors import ConfigError, DataError, MetricWarning, listing, warn
from torchlogit.matrix.dense import share_memory

Rows = tuple[Tensor, Tensor, Tensor | None]  # scores, actual and weights


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not one array. Join batches with torch.cat.") from error


def as_tensor(values: Any, name: str, like: Tensor | None = None) -> Tensor:
    """Numbers with no NaN. A single column becomes a vector."""
    if not isinstance(values, Tensor):
        array = as_array(values, name)
        if array.dtype.kind not in "biuf":
            raise DataError(f"{name} must hold numbers; give labels as 0/1 or as class indices.")
        values = share_memory(array.astype(np.int64) if array.dtype.kind == "u" else array)
    values = values.detach() if like is None else values.detach().to(like.device)
    values = values.cpu() if values.device.type == "mps" else values  # it has no float64
    values = values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values
    if values.ndim not in (1, 2):
        raise DataError(
            f"{name} must have a row for each example, not shape {tuple(values.shape)}."
        )
    if values.is_floating_point() and values.sum().isnan() and values.isnan().any():
        raise DataError(f"{name} is NaN at row {int(values.isnan().nonzero()[0, 0])}.")
    if like is not None and len(values) != len(like):
        raise DataError(
            f"There are {len(like):,} predictions, but {name} has {len(values):,} rows."
        )
    return values


def as_weights(sample_weight: Any, like: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = as_tensor(sample_weight, "sample_weight", like).double()
    if weights.ndim != 1 or not (weights.isfinite() & (weights >= 0)).all():
        raise DataError("sample_weight must be one finite number, 0 or more, for each row.")
    return weights


def check_indices(values: Tensor, classes: int, name: str) -> None:
    if values.dtype == torch.bool or not values.numel():
        return
    low, high = values.aminmax()
    if low < 0 or high > classes - 1 or (values.is_floating_point() and values.frac().any()):
        odd = values[(values < 0) | (values > classes - 1) | (values % 1 != 0)][0].item()
        wanted = "0 or 1" if classes == 2 else f"class indices from 0 to {classes - 1}"
        raise DataError(f"{name} must hold {wanted}, but has {odd}.")


def scored(scores: Any, actual: Any, weights: Any, name: str) -> Rows:
    """Scores with outcomes of the same shape, or (rows, classes) scores with class indices."""
    scores = as_tensor(scores, name)
    actual = as_tensor(actual, "actual", scores)
    if actual.ndim == 2 and actual.shape != scores.shape:
        raise DataError(
            f"{name} has shape {tuple(scores.shape)}, but actual {tuple(actual.shape)}."
        )
    check_indices(actual, scores.shape[1] if scores.ndim > actual.ndim else 2, "actual")
    narrow = not scores.is_floating_point() or scores.element_size() < 4
    return scores.double() if narrow else scores, actual, as_weights(weights, scores)


def outcomes(scores: Tensor, actual: Tensor) -> Tensor:
    """Booleans in the shape of `scores`."""
    if scores.ndim == actual.ndim:
        return actual.bool()
    return actual[:, None] == torch.arange(scores.shape[1], device=scores.device)


def positive_column(scores: Tensor, actual: Tensor) -> Tensor:
    """Two columns for two classes, as `predict_proba` gives, are a binary problem."""
    return scores[:, 1] if scores.ndim > actual.ndim and scores.shape[1] == 2 else scores


def row_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    values = values.double()
    if weights is None:
        return values.mean(0)
    present = weights > 0  # or a row of no weight and infinite loss would give NaN
    return weights[present] @ values[present] / weights.sum()


def in_slices(scores: Tensor, actual: Tensor, weights: Tensor | None) -> Iterator[Rows]:
    """So that temporaries stay small, however many rows there are."""
    step = max(1, 2**17 // scores[:1].numel()) if len(scores) else 1
    for start in range(0, max(1, len(scores)), step):
        rows = slice(start, start + step)
        yield scores[rows].double(), actual[rows], None if weights is None else weights[rows]


def mean_of(per_row: Callable[[Tensor, Tensor], Tensor], given: Rows) -> Tensor:
    """The weighted mean of `per_row(scores, actual)`."""
    total: Any = 0
    for scores, actual, weights in in_slices(*given):
        weight = len(scores) if weights is None else weights.sum()
        mean = row_mean(per_row(scores, actual), weights)
        total = total + (mean * weight if weight else torch.zeros_like(mean))
    return total / (len(given[0]) if given[2] is None else given[2].sum())


def check_average(average: str | None) -> None:
    if average not in ("auto", "macro", "micro", "weighted", None):
        raise ConfigError(f'average must be "macro", "micro", "weighted" or None, not {average!r}.')


def averaged(
    values: Tensor, support: Tensor, average: str | None, name: str, labels: Sequence[Any]
) -> Any:
    """The mean over the classes for which the metric is defined."""
    if average is None:
        return values
    weights = support if average == "weighted" else torch.ones_like(values)
    defined = ~values.isnan()
    if defined.any() and (skipped := ~defined & (weights > 0)).any():
        names = listing(label for label, out in zip(labels, skipped.tolist(), strict=True) if out)
        warn(
            MetricWarning,
            f"{name} is undefined for class {names}; the mean is over the other classes.",
        )
    return float((values * weights)[defined].sum() / weights[defined].sum())
