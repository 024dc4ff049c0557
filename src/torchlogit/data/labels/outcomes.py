"""The rules for labels, weights and offsets once they are numbers.

Fitting, scoring, the metrics, `fit_many` and `LogisticModule` all read through these, so a value
means the same wherever it is given. They work on tensors, and leave a batch on its device.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, NO_LABEL
from torchlogit.errors import DataError, DataWarning, warn

Numbers = TypeVar("Numbers", Tensor, np.ndarray)
#: Says where the user can find a row, from its index.
Place: TypeAlias = Callable[[int], str]
#: Whether weights count repeated rows, say how the rows were sampled, or could do either.
Weighting: TypeAlias = Literal["counts", "survey", "unknown"]

WHICH_WEIGHTS = (
    "whole-number weights may count repeated rows or come from a survey, and the uncertainty "
    "differs greatly. Pass survey=False for counts, or survey=True."
)
_SUM_ROUNDING = 0.02  # how far from 1 a row of probabilities may sum, when written to two decimals
_PROPORTIONS = 0.25  # of the labels, that must be fractions
_COUNT_ROUNDING = 1e-6  # of a weight: a share in float32, times its trials, misses a count by less


class Targets(NamedTuple):
    values: Tensor  # in one of the forms that `families/base.py` lists
    labelled: Tensor | None  # the rows that have a label, or None if all do


def row_of(name: str) -> Place:
    return lambda row: f"{name}, row {row} (from 0)"


def lacks_label(values: Numbers) -> Numbers:
    """Mark the cells that are NaN, or torch's `ignore_index`."""
    return (values == NO_LABEL) | (values != values)


def is_whole(values: Tensor) -> bool:
    """Say whether all are whole numbers. NaN is not one."""
    return not (values.is_floating_point() and values.frac().any())


def are_probabilities(values: Numbers) -> bool:
    """Say whether labels lie from 0 to 1, and some of them strictly between."""
    return bool(((values > 0) & (values < 1)).any()) and in_unit_range(values)


def in_unit_range(values: Numbers) -> bool:
    return not (((values < 0) & (values != NO_LABEL)) | (values > 1)).any()


def read_targets(y: Tensor, classes: int, place: Place, *, exclusive: bool = True) -> Targets:
    """Read the labels of a model whose classes are known. A row with no label gets a valid one."""
    if not exclusive or (classes == 2 and y.ndim == 1):
        return _yes_shares(y, place)
    if y.ndim == 1:
        return _class_indices(y, classes, place)
    shares, labelled = _class_shares(y, place)
    return Targets(shares[:, 1].contiguous() if classes == 2 else shares, labelled)


def hardened(targets: Tensor, *, exclusive: bool = True) -> Tensor:
    """Return targets as whole classes if every one is certain, which is quicker to work with."""
    if not (targets.is_floating_point() and is_whole(targets)):
        return targets
    return targets.argmax(1) if exclusive and targets.ndim == 2 else targets.to(torch.uint8)


def are_exclusive(y: Tensor, soft: bool | None, name: str) -> bool:
    """Say whether the columns of `y` are classes, and not labels that a row may have several of.

    Unless `soft` says which, they are classes if every row sums to 1, as one-hot rows do.
    """
    if soft is not None:
        return soft
    labelled = ~lacks_label(y).all(1)
    if not labelled.any() or not sum_to_one(y)[labelled].all():
        return False
    warn(
        DataWarning,
        f"Each row of {name} sums to 1, so its columns were taken for classes. Pass soft=True to "
        "say so, or soft=False if a row may have several labels.",
    )
    return True


def check_indices(values: Tensor, classes: int, place: Place) -> None:
    if values.dtype == torch.bool or not values.numel():
        return
    low, high = values.aminmax()
    if low < 0 or high > classes - 1 or not is_whole(values):
        wanted = "0 or 1" if classes == 2 else f"a class index from 0 to {classes - 1:,}"
        odd = (values < 0) | (values > classes - 1) | (values % 1 != 0)
        _refuse(odd, values, place, f"a label must be {wanted}")


def check_weights(weights: Tensor, place: Place) -> None:
    valid = (weights >= 0) & (weights < torch.inf)
    _refuse(~valid, weights, place, "a weight must be finite, and 0 or more")


def check_offsets(offsets: Tensor, place: Place) -> None:
    _refuse(~offsets.isfinite(), offsets, place, "an offset must be a finite number")


def weighting_of(weights: Tensor | None, targets: Tensor, survey: bool | None) -> Weighting:
    """Say what the weights stand for. `survey` is the user's word on it, if they gave one."""
    if survey is not None:
        return "survey" if survey else "counts"
    if weights is None:
        return "counts"
    if not is_whole(weights):  # a fraction of a row cannot have been observed
        return "survey"
    if (weights <= 1).all():
        return "counts"
    # Proportions may have their trials for weights. A few ties among other labels do not show that.
    fractions = (targets > 0) & (targets < 1) & (targets != EVEN)
    if targets.ndim == 1 and fractions.double().mean() >= _PROPORTIONS:
        successes = targets * weights
        if ((successes - successes.round()).abs() <= _COUNT_ROUNDING * weights).all():
            return "counts"
    return "unknown"


def _class_indices(y: Tensor, classes: int, place: Place) -> Targets:
    y, absent = _without_marks(y)
    check_indices(y, classes, place)
    return Targets(y.long(), None if absent is None else ~absent)


def _yes_shares(y: Tensor, place: Place) -> Targets:
    """Of a multi-label row, only the cells with no label are left out, and they become NaN."""
    y, absent = _without_marks(y)
    if y.is_floating_point():
        _refuse((y < 0) | (y > 1), y, place, "a label must be 0 or 1, or a probability between")
    else:
        check_indices(y, 2, place)
    if absent is None or y.ndim == 1:
        return Targets(y, None if absent is None else ~absent)
    shares = y if y.is_floating_point() else y.float()
    return Targets(shares.masked_fill(absent, torch.nan), ~absent.all(1))


def _class_shares(y: Tensor, place: Place) -> Targets:
    """Each row is made to sum to exactly 1."""
    labelled = ~lacks_label(y).all(1)
    shares = (y if y.is_floating_point() else y.float()).masked_fill(~labelled[:, None], 0)
    shares[:, 0] += ~labelled
    _refuse(~(shares >= 0), shares, place, "a class's probability must be 0 or more")
    totals = shares.sum(1, keepdim=True)
    if (odd := ~sum_to_one(shares)).any():
        row = int(odd.nonzero()[0])
        raise DataError(
            f"{place(row)}: the class probabilities sum to {totals[row, 0]:.4g}, not 1. Only a "
            "multi-label model takes labels that do not exclude each other."
        )
    return Targets(shares / totals, None if labelled.all() else labelled)


def sum_to_one(y: Tensor) -> Tensor:
    return (y.sum(1) - 1).abs() <= _SUM_ROUNDING


def _without_marks(y: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the labels with 0 where there is none, and those cells if there are any."""
    if not y.is_signed() or not (absent := lacks_label(y)).any():
        return y, None
    return y.masked_fill(absent, 0), absent


def _refuse(odd: Tensor, values: Tensor, place: Place, rule: str) -> None:
    if odd.any():
        first = odd.nonzero()[0].tolist()
        value = values[tuple(first)].item()
        shown = "missing" if value != value else f"{value:g}"
        raise DataError(f"{place(first[0])}: {rule}, not {shown}.")
