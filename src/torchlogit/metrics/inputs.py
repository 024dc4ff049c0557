"""Checking what a metric is given, and averaging what it finds."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchlogit.errors import ConfigError, DataError, MetricWarning, listing, warn
from torchlogit.matrix.dense import share_memory
from torchlogit.metrics.outcomes import Outcomes

Values = Tensor | npt.ArrayLike

_SUM_TOLERANCE = 0.01  # probabilities in half precision miss a sum of 1 by up to this much


def as_array(values: Values, name: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{name} is not one array. Join batches with torch.cat.") from error


def as_tensor(values: Values, name: str, like: Tensor | None = None) -> Tensor:
    """Numbers with no NaN. A single column becomes a vector."""
    tensor = _as_rows(values, name, like)
    refuse_nan(tensor, name)
    return tensor


def as_actual(values: Values, like: Tensor) -> Tensor:
    """As `as_tensor`, but a matrix may hold NaN, for a cell with no label."""
    actual = _as_rows(values, "actual", like)
    if actual.ndim == 1:
        refuse_nan(actual, "actual")
    return actual


def as_weights(sample_weight: Values | None, like: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = as_tensor(sample_weight, "sample_weight", like).double()
    if weights.ndim != 1 or not (weights.isfinite() & (weights >= 0)).all():
        raise DataError("sample_weight must be one finite number, 0 or more, for each row.")
    return weights


def refuse_nan(values: Tensor, name: str) -> None:
    # The sum is the quicker test, but infinities of both signs also make it NaN.
    if values.is_floating_point() and values.sum().isnan() and values.isnan().any():
        raise DataError(f"{name} is NaN at row {int(values.isnan().nonzero()[0, 0])}.")


def is_whole(values: Tensor) -> bool:
    """NaN is not."""
    return not (values.is_floating_point() and values.frac().any())


def check_indices(values: Tensor, classes: int, name: str) -> None:
    if values.dtype == torch.bool or not values.numel():
        return
    low, high = values.aminmax()
    if low < 0 or high > classes - 1 or not is_whole(values):
        odd = values[(values < 0) | (values > classes - 1) | (values % 1 != 0)][0].item()
        wanted = "0 or 1" if classes == 2 else f"class indices from 0 to {classes - 1}"
        raise DataError(f"{name} must hold {wanted}, but has {odd}.")


def scored(
    scores: Values, actual: Values, sample_weight: Values | None, name: str, soft: bool
) -> tuple[Tensor, Outcomes]:
    """A metric's arguments, checked. `name` is what the metric calls its scores."""
    scores = as_tensor(scores, name)
    actual = as_actual(actual, scores)
    if actual.ndim == 2 and actual.shape != scores.shape:
        raise DataError(
            f"{name} has shape {tuple(scores.shape)}, but actual {tuple(actual.shape)}."
        )
    outcomes = _outcomes(scores, actual, as_weights(sample_weight, scores), soft)
    if not soft and not outcomes.hard:
        _refuse_swapped(scores, actual, name)
    narrow = not scores.is_floating_point() or scores.dtype.itemsize < torch.float32.itemsize
    return scores.double() if narrow else scores, outcomes


def as_binary(scores: Tensor, outcomes: Outcomes) -> tuple[Tensor, Outcomes]:
    """Two columns for two classes, as `predict_proba` gives, are a binary problem."""
    if outcomes.classes == 2:
        return scores[:, 1], outcomes.column(1)
    return scores, outcomes


def check_average(average: str | None) -> None:
    if average not in ("auto", "macro", "micro", "weighted", None):
        raise ConfigError(f'average must be "macro", "micro", "weighted" or None, not {average!r}.')


def averaged(
    values: Tensor, support: Tensor, average: str | None, name: str, labels: Sequence[object]
) -> float | Tensor:
    """The mean over the classes for which the metric is defined."""
    if average is None:
        return values
    weights = support if average == "weighted" else torch.ones_like(values)
    defined = ~values.isnan()
    skipped = ~defined & (weights > 0)
    if defined.any() and skipped.any():
        warn(
            MetricWarning,
            f"{name} is undefined for class {listing(chosen(labels, skipped))}; "
            "the mean is over the other classes.",
        )
    return float((values * weights)[defined].sum() / weights[defined].sum())


def chosen(labels: Sequence[object], mask: Tensor) -> list[object]:
    """The labels at which `mask` is true."""
    return [label for label, wanted in zip(labels, mask.tolist(), strict=True) if wanted]


def _as_rows(values: Values, name: str, like: Tensor | None) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else _from_array(values, name)
    if like is not None:
        tensor = tensor.to(like.device)
    if tensor.device.type == "mps":  # it has no float64
        tensor = tensor.cpu()
    if tensor.ndim == 2 and tensor.shape[1] == 1:
        tensor = tensor[:, 0]
    if tensor.ndim not in (1, 2):
        raise DataError(
            f"{name} must have a row for each example, not shape {tuple(tensor.shape)}."
        )
    if like is not None and len(tensor) != len(like):
        raise DataError(
            f"There are {len(like):,} predictions, but {name} has {len(tensor):,} rows."
        )
    return tensor


def _from_array(values: Values, name: str) -> Tensor:
    array = as_array(values, name)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} must hold numbers; give labels as 0/1 or as class indices.")
    if array.dtype.kind == "u":  # torch can do little with unsigned types
        array = array.astype(np.int64)
    return share_memory(array)


def _outcomes(scores: Tensor, actual: Tensor, weights: Tensor | None, soft: bool) -> Outcomes:
    if soft and actual.ndim == 2:
        return Outcomes(_class_shares(actual), weights, actual.shape[1])
    if scores.ndim == actual.ndim:
        return Outcomes(_yes_shares(actual), weights)
    classes = scores.shape[1]
    if classes == 2 and not is_whole(actual):
        yes = _yes_shares(actual)
        return Outcomes(torch.stack([1 - yes, yes], 1), weights, classes)
    check_indices(actual, classes, "actual")
    return Outcomes(actual.long() if actual.is_floating_point() else actual, weights, classes)


def _yes_shares(actual: Tensor) -> Tensor:
    """Booleans where every label is hard, since those are quicker to score."""
    if is_whole(actual):
        check_indices(actual, 2, "actual")
        return actual.bool()
    outside = (actual < 0) | (actual > 1)
    if outside.any():
        raise DataError(
            f"actual must hold 0 or 1, or a fraction between, but has {actual[outside][0]:g}. "
            "The order is (predicted, actual)."
        )
    return actual.double()


def _class_shares(actual: Tensor) -> Tensor:
    refuse_nan(actual, "actual")
    shares = actual.double()
    wrong = (shares < 0).any(1) | ((shares.sum(1) - 1).abs() > _SUM_TOLERANCE)
    if wrong.any():
        raise DataError(
            "With soft=True each row of actual must hold class probabilities that add up to 1, "
            f"but row {int(wrong.nonzero()[0, 0])} does not. Leave soft out for multi-label."
        )
    return shares


def _refuse_swapped(scores: Tensor, actual: Tensor, name: str) -> None:
    """Scores of 0 and 1 beside fractional labels are far likelier to be the labels."""
    zeros, ones = scores == 0, scores == 1
    if not (zeros | ones).all() or is_whole(actual.nan_to_num(0)):
        return
    constant = scores.is_floating_point() and (zeros.all() or ones.all())
    if constant and name == "logits":  # as an untrained model gives
        return
    raise DataError(
        f"actual must hold 0 or 1 when all the {name} do. The order is ({name}, actual); "
        "if these fractions are the labels, pass soft=True."
    )
