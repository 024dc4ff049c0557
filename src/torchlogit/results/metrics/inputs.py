"""Checking what a metric is given, and averaging what it finds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchlogit.core.matrix.dense import share_memory
from torchlogit.data.labels.label_columns import as_numbers
from torchlogit.data.labels.outcomes import (
    are_exclusive,
    check_weights,
    hardened,
    is_whole,
    read_targets,
    row_of,
    sum_to_one,
)
from torchlogit.data.sources.arrays import as_vector
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    MetricWarning,
    count,
    listing,
    warn,
)
from torchlogit.results.metrics.outcomes import Outcomes

Values = Tensor | npt.ArrayLike

_FEWEST_PROBABILITIES = 10  # rows; fewer can sum to 1 by chance or by design
_FEWEST_CHANCES = 50  # and fewer binary logits can all lie between 0 and 1


def as_array(values: Values, name: str) -> np.ndarray:
    try:
        return as_vector(values, name)
    except DataError as error:
        raise DataError(f"{name} is not one array. Join batches with torch.cat.") from error


def as_tensor(values: Values, name: str, like: Tensor | None = None) -> Tensor:
    """Numbers with no NaN. A single column becomes a vector."""
    tensor = _as_rows(values, name, like)
    refuse_nan(tensor, name)
    return tensor


def as_actual(values: Values, like: Tensor) -> Tensor:
    """Return labels as `as_tensor` would, but they may be NaN."""
    return _as_rows(values, "actual", like)


def as_weights(sample_weight: Values | None, like: Tensor) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = _as_rows(sample_weight, "sample_weight", like).double()
    if weights.ndim != 1:
        raise DataError("sample_weight must be one number for each row.")
    check_weights(weights, row_of("sample_weight"))
    return weights


def refuse_nan(values: Tensor, name: str) -> None:
    # The sum is the quicker test, but infinities of both signs also make it NaN.
    if values.is_floating_point() and values.sum().isnan() and values.isnan().any():
        raise DataError(f"{name} is NaN at row {int(values.isnan().nonzero()[0, 0])}.")


def scored(
    scores: Values, actual: Values, sample_weight: Values | None, name: str, soft: bool | None
) -> tuple[Tensor, Outcomes]:
    """Check a metric's arguments, and return the labelled rows. `name` is that of its scores."""
    return labelled_rows(scores, actual, sample_weight, name, soft)[:2]


def labelled_rows(
    scores: Values, actual: Values, sample_weight: Values | None, name: str, soft: bool | None
) -> tuple[Tensor, Outcomes, slice | Tensor]:
    """Return what `scored` does, and which of the rows those are."""
    scores = as_tensor(scores, name)
    actual, weights = as_actual(actual, scores), as_weights(sample_weight, scores)
    one_against_two = scores.ndim == 1 and actual.shape[1:] == (2,)
    if actual.ndim == 2 and actual.shape != scores.shape and not one_against_two:
        raise DataError(
            f"{name} has shape {tuple(scores.shape)}, but actual {tuple(actual.shape)}."
        )
    if not soft:
        _refuse_swapped(scores, actual, name)
    if name == "logits":
        _refuse_probabilities(scores)
    exclusive = actual.ndim == 1 or one_against_two or are_exclusive(actual, soft, "actual")
    classes = scores.shape[1] if scores.ndim == 2 else 2
    targets, rows = read_actual(actual, classes, exclusive=exclusive)
    outcomes = Outcomes(targets, weights, classes if exclusive and scores.ndim == 2 else None)
    if outcomes.classes == 2 and not outcomes.hard:
        outcomes = replace(outcomes, actual=torch.stack([1 - targets, targets], 1))
    narrow = not scores.is_floating_point() or scores.dtype.itemsize < torch.float32.itemsize
    return (scores.double() if narrow else scores)[rows], outcomes.take(rows), rows


def read_actual(
    actual: Tensor, classes: int, *, exclusive: bool = True
) -> tuple[Tensor, slice | Tensor]:
    """Return the targets, hard where they can be, and the rows that have a label."""
    wide = actual.double() if actual.is_floating_point() else actual
    targets, labelled = read_targets(wide, classes, row_of("actual"), exclusive=exclusive)
    targets = hardened(targets, exclusive=exclusive)
    if targets.is_floating_point():
        targets = targets.double()
    if labelled is None or not exclusive:  # whose cells say for themselves that they have no label
        return targets, slice(None)
    return targets, without_unlabelled(labelled, gaps=bool(actual.isnan().any()))


def without_unlabelled(labelled: Tensor, *, gaps: bool) -> Tensor:
    """Return the labelled rows. -100 is put there on purpose, but `gaps` may be a mistake."""
    if gaps:
        rows = count(int((~labelled).sum()), "row")
        warn(DataWarning, f"actual: left out {rows} with no label.")
    return labelled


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
    array = as_numbers(as_array(values, name))
    if array is None:
        raise DataError(f"{name} must hold numbers; give labels as 0/1 or as class indices.")
    if array.dtype.kind == "u":  # torch can do little with unsigned types
        array = array.astype(np.int64)
    return share_memory(array)


def _refuse_probabilities(logits: Tensor) -> None:
    if len(logits) < _FEWEST_PROBABILITIES:
        return
    low, high = logits.aminmax()
    if low < 0 or high > 1 or low == high:
        return
    if logits.ndim == 2 and sum_to_one(logits.double()).all():
        raise DataError(
            "Each row of the logits sums to 1, so they are probabilities. Pass their log."
        )
    if len(logits) >= _FEWEST_CHANCES:
        warn(
            DataWarning,
            "Every logit lies between 0 and 1. If they are probabilities, pass their logit.",
        )


def _refuse_swapped(scores: Tensor, actual: Tensor, name: str) -> None:
    """Scores of 0 and 1 beside fractional labels are far likelier to be the labels."""
    if not actual.is_floating_point() or is_whole(actual.nan_to_num(0)):
        return
    zeros, ones = scores == 0, scores == 1
    if not (zeros | ones).all():
        return
    constant = scores.is_floating_point() and (zeros.all() or ones.all())
    if constant and name == "logits":  # as an untrained model gives
        return
    raise DataError(
        f"actual must hold 0 or 1 when all the {name} do. The order is ({name}, actual); "
        "if these fractions are the labels, pass soft=True."
    )
