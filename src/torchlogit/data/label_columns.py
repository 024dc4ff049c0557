"""One column of labels, as either classes or numbers.

Numbers are probabilities, or counts of successes. They are floats, with NaN for no label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np

from torchlogit.data import labels
from torchlogit.data.coded import Coded
from torchlogit.errors import DataError
from torchlogit.model.families import NO_LABEL
from torchlogit.options.keywords import Label
from torchlogit.sources.cells import key

LabelColumn: TypeAlias = Coded | np.ndarray


@dataclass(frozen=True)
class LabelRules:
    """What is known about the labels before they are read."""

    classes: Sequence[Label] = ()  # those that the user declared, or that the model has
    relabel: dict[Label, Label] | None = None
    counts: bool = False  # whether they count successes
    multilabel: bool = False  # whether the model is known to be

    @property
    def allow_probabilities(self) -> bool:
        """A label such as 0.5 is a probability, unless it is known to be a class."""
        return not any(labels.is_fraction(each) or "%" in str(each) for each in self.classes)

    @property
    def allow_no_label(self) -> bool:
        return str(NO_LABEL) not in map(key, self.classes)


def of_vector(array: np.ndarray, rules: LabelRules, where: str) -> LabelColumn:
    numeric = array.dtype.kind in "iuf" and not rules.relabel
    if numeric and rules.counts:
        return without_marks(array)
    if numeric and rules.allow_probabilities and are_probabilities(array):
        return without_marks(array)
    return settled(labels.renamed(Coded.of(array), rules.relabel, True), rules, where)


def settled(column: Coded, rules: LabelRules, where: str) -> LabelColumn:
    """With `NO_LABEL` as missing, and as numbers if that is what the labels are."""
    values = distinct_numbers(column)
    if values is None:
        if rules.counts:
            raise DataError(f"With trials, {where} must hold numbers of successes.")
        return column
    if np.isinf(values).any():
        row = int(np.isinf(values)[column.codes].argmax())
        raise DataError(f"{where} is infinite at row {row} (from 0). For no label, use NaN.")
    if rules.counts or (rules.allow_probabilities and are_probabilities(values)):
        return without_marks(values)[column.codes]
    others = without_marks(values)
    are_indices = not (others < 0).any() and not (others % 1 > 0).any()
    if are_indices and rules.allow_no_label and NO_LABEL in column.values:
        return column.recoded([None if value == NO_LABEL else value for value in column.values])
    return column


def distinct_numbers(column: Coded) -> np.ndarray | None:
    """`column.values` as floats, unless some are text."""
    if not all(value is None or isinstance(value, Real) for value in column.values):
        return None
    return np.array([math.nan if value is None else value for value in column.values], float)


def in_unit_range(values: np.ndarray) -> bool:
    return not (((values < 0) & (values != NO_LABEL)) | (values > 1)).any()


def are_probabilities(values: np.ndarray) -> bool:
    """Within [0, 1], and not all 0 and 1."""
    fractional = values.dtype.kind == "f" and bool(((values > 0) & (values < 1)).any())
    return fractional and in_unit_range(values)


def without_marks(values: np.ndarray) -> np.ndarray:
    """A copy in float64, with NaN for `NO_LABEL`."""
    numbers = values.astype(np.float64)
    numbers[numbers == NO_LABEL] = np.nan
    return numbers


def missing(column: LabelColumn) -> np.ndarray | None:
    """Which rows have no label; None if all have one."""
    if isinstance(column, Coded):
        return column.missing()
    gaps = np.isnan(column)
    return gaps if gaps.any() else None
