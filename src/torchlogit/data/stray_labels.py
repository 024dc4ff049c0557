"""Labels that are probably not classes: a total, a header met again, or a typing mistake."""

import numpy as np

from torchlogit.data import labels
from torchlogit.data.columns import Columns
from torchlogit.data.labels import Coded
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.options.keywords import Label
from torchlogit.sources.cells import is_total, key

_ROWS_PER_STRAY = 1000  # a label is rare if it has one row, or one in this many,
_MOST_STRAY_ROWS = 3  # up to this many
_CLEARLY_MORE = 4  # times the rows of a rare label, that an ordinary class has
_FEWEST_OUTCOMES = 8  # rows of 0 and 1, among which a single fraction stands out
_MOST_NAMED = 5  # with more rare labels than this, the classes simply have a long tail


def check(columns: Columns, active: np.ndarray | None) -> None:
    """Refuse a rare label that is surely stray, or that makes two classes three. Name others."""
    if len(columns.labels) > 1:
        return
    ((name, column),) = columns.labels.items()
    if not isinstance(column, Coded):
        if columns.rows.numbers("trials") is None:
            _check_lone_fraction(columns, column, active)
        return
    counted = zip(column.values, column.counts(active), strict=True)
    sizes = {label: int(rows) for label, rows in counted if rows}
    labels.check_distinct(len(sizes), columns.where(name))
    most = min(_MOST_STRAY_ROWS, max(1, sum(sizes.values()) // _ROWS_PER_STRAY))
    rare = [label for label, rows in sizes.items() if rows <= most]
    others = [label for label, rows in sizes.items() if rows > most]
    # With weights, a row can stand for many.
    if not rare or len(others) < 2 or _stand_for_many(columns, column, rare, most):
        return

    few = len(rare) <= _MOST_NAMED
    binary = len(others) == 2 and min(map(sizes.__getitem__, others)) >= _CLEARLY_MORE * most
    for label in rare:
        if (few and binary) or is_total(str(label)) or key(label) == key(name):
            raise DataError(
                f"{_place(columns, column, label, active)}: the label {quote(label)} has only "
                f"{count(sizes[label], 'row')}, beside {listing(others, _MOST_NAMED)}. If that is "
                "a total, a header or a mistake, remove the row or use relabel. If it is a class, "
                "name every class in classes."
            )
    if np.median([sizes[label] for label in others]) >= _CLEARLY_MORE * most:
        warn(
            DataWarning,
            f"{columns.where(name)}: the labels {listing(rare)} have at most {count(most, 'row')} "
            "each, and became classes. If one is a mistake, correct it or use relabel.",
        )


def _stand_for_many(columns: Columns, column: Coded, rare: list[Label], most: int) -> bool:
    weights = columns.rows.numbers("sample_weight")
    if weights is None:
        return False
    totals = dict(zip(column.values, np.bincount(column.codes, weights), strict=False))
    return all(totals[label] > most * weights.mean() * _CLEARLY_MORE for label in rare)


def _check_lone_fraction(columns: Columns, shares: np.ndarray, active: np.ndarray | None) -> None:
    """One mean under a column of 0 and 1 would make every label a probability."""
    fractions = (shares > 0) & (shares < 1) & (True if active is None else active)
    if np.count_nonzero(fractions) == 1 and len(shares) > _FEWEST_OUTCOMES:
        row = int(fractions.argmax())
        place = columns.source.place(row, columns.target[0] if columns.target else None)
        warn(
            DataWarning,
            f"{place}: the label {shares[row]:g} is the only one between 0 and 1, and was taken "
            "for a probability. If that row is an average or a mistake, remove it.",
        )


def _place(columns: Columns, column: Coded, label: Label, active: np.ndarray | None) -> str:
    rows = (column.codes == column.values.index(label)) & (True if active is None else active)
    return columns.source.place(int(rows.argmax()), columns.target[0] if columns.target else None)
