"""Labels that are probably not classes: a total, a header met again, or a typing mistake."""

import statistics

import numpy as np

from torchlogit.data.labels import labels
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.reading import Columns
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.cells import is_total, key
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.options.keywords import Label

_ROWS_PER_RARE, _MOST_RARE_ROWS = 100, 10  # a label is rare with one row in so many, up to so many
_ROWS_PER_STRAY, _MOST_STRAY_ROWS = 200, 3  # and likewise too rare to be a third class
_HEADING_SHARE = 10  # a total with more than one row for this many of the largest class is a class
_CLEARLY_MORE = 4  # times the rows of a rare label, that an ordinary class has
_FEWEST_OUTCOMES = 8  # rows of 0 and 1, among which a single fraction stands out
_MOST_NAMED = 5  # with more rare labels than this, the classes simply have a long tail


def check(columns: Columns, active: np.ndarray | None) -> None:
    """Refuse a label that is surely stray, or makes two classes three. Name other rare ones."""
    if len(columns.labels) > 1:
        return
    ((name, column),) = columns.labels.items()
    is_table = not isinstance(columns.source, Array)
    if not isinstance(column, Coded):
        if is_table and columns.rows.numbers("trials") is None:
            _check_lone_fraction(columns, column, active)
        return
    counted = zip(column.values, column.counts(active), strict=True)
    sizes = {label: int(rows) for label, rows in counted if rows}
    labels.check_distinct(len(sizes), columns.where(name))

    stray = _headings(sizes, name)
    # In a matrix, classes of a row or two are ordinary few-shot input.
    rare = _rare(columns, column, sizes) if is_table else []
    most = min(_MOST_STRAY_ROWS, max(1, sum(sizes.values()) // _ROWS_PER_STRAY))
    if len(sizes) - len(rare) == 2 and len(rare) <= _MOST_NAMED:
        stray += [label for label in rare if sizes[label] <= most]
    if stray:
        others = [label for label in sizes if label not in stray]
        raise DataError(
            f"{_place(columns, column, stray[0], active)}: the label {quote(stray[0])} has only "
            f"{count(sizes[stray[0]], 'row')}, beside {listing(others, _MOST_NAMED)}. If that is a "
            "total, a header or a mistake, remove the row, or use read.skip or relabel. If it is "
            "a class, name every class in classes."
        )
    if rare:
        rows = count(max(sizes[label] for label in rare), "row")
        warn(
            DataWarning,
            f"{columns.where(name)}: the labels {listing(rare)} have at most {rows} each, and "
            "became classes. If one is a mistake, correct it or use relabel.",
        )


def _headings(sizes: dict[Label, int], column: Label) -> list[Label]:
    """Labels such as Total, or the column's own name, with clearly fewer rows than the largest."""
    largest = max(sizes.values())
    few = max(1, largest // _HEADING_SHARE)
    return [
        label
        for label, rows in sizes.items()
        if isinstance(label, str) and rows <= few and _CLEARLY_MORE * rows <= largest
        if is_total(label) or key(label) == key(column)
    ]


def _rare(columns: Columns, column: Coded, sizes: dict[Label, int]) -> list[Label]:
    """Those with far fewer rows than two or more ordinary classes have."""
    most = min(_MOST_RARE_ROWS, max(1, sum(sizes.values()) // _ROWS_PER_RARE))
    rare = [label for label, rows in sizes.items() if rows <= most]
    others = [rows for rows in sizes.values() if rows > most]
    if len(others) < 2 or statistics.median_low(others) < _CLEARLY_MORE * most:
        return []
    weights = columns.rows.numbers("sample_weight")
    if weights is None:
        return rare
    # A weighted row can stand for many.
    totals = dict(zip(column.values, np.bincount(column.codes, weights), strict=False))
    return [label for label in rare if totals[label] <= _CLEARLY_MORE * most * weights.mean()]


def _check_lone_fraction(columns: Columns, shares: np.ndarray, active: np.ndarray | None) -> None:
    """One mean under a column of 0 and 1 would make every label a probability."""
    fractions = (shares > 0) & (shares < 1) & (True if active is None else active)
    if np.count_nonzero(fractions) == 1 and len(shares) > _FEWEST_OUTCOMES:
        row = int(fractions.argmax())
        place = columns.place(row)
        warn(
            DataWarning,
            f"{place}: the label {shares[row]:g} is the only one between 0 and 1, and was taken "
            "for a probability. If that row is an average or a mistake, remove it.",
        )


def _place(columns: Columns, column: Coded, label: Label, active: np.ndarray | None) -> str:
    rows = (column.codes == column.values.index(label)) & (True if active is None else active)
    return columns.place(int(rows.argmax()))
