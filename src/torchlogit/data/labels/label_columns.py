"""One column of labels, as either classes or numbers.

Numbers are probabilities, or counts of successes. They are floats, with NaN for no label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TypeAlias

import numpy as np

from torchlogit.core.families import NO_LABEL
from torchlogit.data.labels import labels
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.outcomes import are_probabilities, lacks_label
from torchlogit.data.sources.cells import key
from torchlogit.errors import DataError
from torchlogit.options.keywords import Label

LabelColumn: TypeAlias = Coded | np.ndarray


class Listed(dict[Label, LabelColumn]):
    """Label columns that came from lists, and so are multi-label whatever the rows hold."""


@dataclass(frozen=True)
class LabelRules:
    """What is known about the labels before they are read."""

    classes: Sequence[Label] = ()  # those that the user declared, or that the model has
    relabel: dict[Label, Label] | None = None
    counts: bool = False  # whether they count successes
    multilabel: bool = False  # whether the model is known to be
    ranked: bool = False  # whether they are ordered classes, even if they look like probabilities
    case_sensitive: bool = False
    #: The keys of `relabel` that no column has matched so far.
    idle: set[Label] = field(default_factory=set)

    def renamed(self, column: Coded) -> Coded:
        if self.idle:
            self.idle.intersection_update(
                labels.unmatched(self.relabel or {}, column, self.case_sensitive)
            )
        return labels.renamed(column, self.relabel, self.case_sensitive)

    @property
    def allow_probabilities(self) -> bool:
        """A label such as 0.5 is a probability, unless it is known to be a class."""
        fractions = (labels.is_fraction(each) or "%" in str(each) for each in self.classes)
        return not (self.ranked or any(fractions))

    @property
    def allow_no_label(self) -> bool:
        return str(NO_LABEL) not in map(key, self.classes)


def of_vector(array: np.ndarray, rules: LabelRules, where: str) -> LabelColumn:
    numeric = array.dtype.kind in "iuf" and not rules.relabel
    if numeric and rules.counts:
        return without_marks(array)
    if (
        numeric
        and rules.allow_probabilities
        and array.dtype.kind == "f"
        and are_probabilities(array)
    ):
        return without_marks(array)
    return of_values(rules.renamed(Coded.of(array)), rules, where, typed=True)


def of_values(column: Coded, rules: LabelRules, where: str, *, typed: bool) -> LabelColumn:
    """Read labels that have been renamed. If any is text, all are."""
    if any(isinstance(value, str) for value in column.values):
        text = column.as_text()
        negative = [value for value in text.values if value and value.lstrip().startswith("-")]
        if rules.allow_no_label and {*map(key, negative)} == {str(NO_LABEL)}:
            text = text.recoded([None if value in negative else value for value in text.values])
        column = labels.from_text(text, where, rules.case_sensitive, typed, rules.classes)
    return _settled(column, rules, where)


def _settled(column: Coded, rules: LabelRules, where: str) -> LabelColumn:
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
    are_signs = not (np.abs(others) > 1).any()
    are_indices = (are_signs or not (others < 0).any()) and not (others % 1 > 0).any()
    if are_indices and rules.allow_no_label and NO_LABEL in column.values:
        return column.recoded([None if value == NO_LABEL else value for value in column.values])
    return column


def distinct_numbers(column: Coded) -> np.ndarray | None:
    """`column.values` as floats, unless some are text."""
    if not all(value is None or isinstance(value, Real) for value in column.values):
        return None
    return np.array([math.nan if value is None else value for value in column.values], float)


def as_numbers(array: np.ndarray) -> np.ndarray | None:
    """Return an array of numbers as it is, and one of objects with NaN for gaps. None for text."""
    if array.dtype.kind != "O":
        return array if array.dtype.kind in "biuf" else None
    column = Coded.of(array.ravel())
    values = distinct_numbers(column)
    return None if values is None else values[column.codes].reshape(array.shape)


def without_marks(values: np.ndarray) -> np.ndarray:
    """A copy in float64, with NaN for `NO_LABEL`."""
    numbers = values.astype(np.float64)
    numbers[lacks_label(numbers)] = np.nan
    return numbers


def missing(column: LabelColumn) -> np.ndarray | None:
    """Which rows have no label; None if all have one."""
    if isinstance(column, Coded):
        return column.missing()
    gaps = np.isnan(column)
    return gaps if gaps.any() else None
