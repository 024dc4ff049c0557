"""Numbers and dates as people write them.

A column has several interpretations, one for each convention. It is read in the one that fits
every cell. If two fit and disagree, or none fits, the user is asked.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.errors import DataError, quote
from torchlogit.features.dates import DAY_FIRST, SECONDS_PER_DAY, date_readings
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.cells import MISSING_NUMBER
from torchlogit.sources.table import Block

# By the name of each convention, the values under it, with null where a cell does not fit.
Interpretations = dict[str, pl.Series]


class _Marks(NamedTuple):
    decimal: str
    grouping: str


# A convention for numbers is named by an example. Model files hold these names.
PLAIN = "1234.5"
_GROUPED = "1,234.5"
_CONVENTIONS = {
    PLAIN: _Marks(".", ""),
    "1234,5": _Marks(",", ""),
    _GROUPED: _Marks(".", ","),
    "1.234,5": _Marks(",", "."),
}
_BRACKETED = r"^\((.*)\)$"  # an accountant's negative number
_UNIT = r"\s*[$€£¥%]\s*"
_SPACED_THOUSANDS = r"[\s'\u2019](\d{3})\b"  # as in France and Switzerland
_MILLISECONDS_PER_SECOND = 1000


def parse(
    block: Block, column: str, kind: str, spelling: str | None, read: ReadOptions
) -> pl.Series:
    """A "number" or "date" column as floats, with null for missing.

    `spelling` names the convention that the training data had, if that is known.
    """
    if kind == "date":
        return _parse_dates(block, column, spelling, read)
    cells = block.cells(column)
    if cells.dtype == pl.Duration:
        return cells.dt.total_milliseconds() / _MILLISECONDS_PER_SECOND
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        numbers = cells if cells.dtype in (pl.Float32, pl.Float64) else cells.cast(pl.Float64)
        if math.isfinite(numbers.sum()):  # the usual case, at the cost of one quick pass
            return numbers
        numbers = numbers.fill_nan(None)
    else:
        numbers = _parse_written_numbers(block, column, spelling, read)
    infinite = numbers.is_infinite()
    if infinite.any():
        row = int(infinite.arg_true()[0])
        raise DataError(f"{block.place(row, column)} is infinite. Correct it, or leave it empty.")
    return numbers


def as_text(block: Block, column: str) -> pl.Series:
    cells = block.cells(column)
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise DataError(
            f"{block.source}, column {quote(column)} holds {cells.dtype.base_type()} values. "
            "Turn it into plain columns, or list it in ignore."
        )
    return cells.cast(pl.String)


def present(cells: pl.Series) -> pl.Series:
    """Trimmed text, with null for the marks that stand for a missing number or date."""
    cells = cells.cast(pl.String).str.strip_chars()
    return cells.set(cells.str.to_lowercase().is_in(sorted(MISSING_NUMBER)), None)


def plain_numbers(cells: pl.Series) -> pl.Series | None:
    """The common case, quickly: None unless every cell is missing or a number such as 1234.5."""
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        numbers = cells.str.strip_chars().cast(pl.Float64, strict=False)
        unread = cells.filter(numbers.is_null()).drop_nulls()
        a_word = len(unread) and unread[0].strip().lower() not in MISSING_NUMBER  # the quick test
        if a_word or present(unread).count():
            return None
    return numbers.fill_nan(None)


def number_readings(values: pl.Series, read: ReadOptions) -> Interpretations:
    """The values under each convention that `read.decimal` allows."""
    text = values.str.replace_all("\N{MINUS SIGN}", "-")
    text = text.str.replace(_BRACKETED, "-$1")
    text = text.str.replace_all(_UNIT, "")
    text = text.str.replace_all(_SPACED_THOUSANDS, "$1")
    divisor = values.str.ends_with("%").replace_strict({True: 100.0, False: 1.0}, default=None)
    return {
        name: _numbers_written_with(marks, text) / divisor
        for name, marks in _CONVENTIONS.items()
        if read.decimal in (None, marks.decimal)
    }


def complete(readings: Interpretations) -> Interpretations:
    """Those that fit every cell."""
    return {name: values for name, values in readings.items() if not values.has_nulls()}


def decimal_mark(readings: Interpretations) -> str | None:
    """The decimal mark, if only one fits."""
    marks = {_CONVENTIONS[name].decimal for name in complete(readings)}
    return marks.pop() if len(marks) == 1 else None


def with_mark(readings: Interpretations, mark: str | None) -> str | None:
    """The first convention that has this decimal mark and fits every cell."""
    return next((name for name in complete(readings) if _CONVENTIONS[name].decimal == mark), None)


def settle(
    block: Block, column: str, values: pl.Series, readings: Interpretations, preferred: str | None
) -> str:
    """The name of the convention to use for `values`, the distinct cells of a column."""
    fitting = complete(readings)
    if preferred in fitting:
        return preferred
    of_numbers = any(name in _CONVENTIONS for name in readings)
    if not fitting:
        nearest = min(readings.values(), key=pl.Series.null_count)
        misfits = values.filter(nearest.is_null())
        raise _unreadable(block, column, misfits, "number" if of_numbers else "date")
    name, *rivals = fitting
    for rival in rivals:
        differs = fitting[name] != fitting[rival]
        if differs.any():
            raise _ambiguous(block, column, values.filter(differs), of_numbers)
    return name


def _parse_dates(block: Block, column: str, order: str | None, read: ReadOptions) -> pl.Series:
    cells = block.cells(column)
    if cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("ms") / (_MILLISECONDS_PER_SECOND * SECONDS_PER_DAY)
    day_first = read.day_first
    if day_first is None and order:
        day_first = order == DAY_FIRST
    cells, values = _cells_and_values(block, column)
    readings = date_readings(values, day_first)
    days = readings[settle(block, column, values, readings, order)]
    return cells.replace_strict(values, days, default=None, return_dtype=pl.Float64)


def _parse_written_numbers(
    block: Block, column: str, spelling: str | None, read: ReadOptions
) -> pl.Series:
    decimal_point = spelling in (None, PLAIN, _GROUPED) and read.decimal != ","
    if decimal_point and (plain := plain_numbers(as_text(block, column))) is not None:
        return plain
    cells, values = _cells_and_values(block, column)
    readings = number_readings(values, read)
    numbers = readings[settle(block, column, values, readings, spelling)]
    return cells.replace_strict(values, numbers, default=None, return_dtype=pl.Float64)


def _cells_and_values(block: Block, column: str) -> tuple[pl.Series, pl.Series]:
    """The trimmed cells, and their distinct values, which are all that need interpreting."""
    cells = present(as_text(block, column))
    return cells, cells.drop_nulls().unique(maintain_order=True)


def _numbers_written_with(marks: _Marks, text: pl.Series) -> pl.Series:
    cells = text.set(~text.str.contains(_number_pattern(marks)), None)
    if marks.grouping:
        cells = cells.str.replace_all(marks.grouping, "", literal=True)
    return cells.str.replace(",", ".").cast(pl.Float64, strict=False)


def _number_pattern(marks: _Marks) -> str:
    point = f"[{marks.decimal}]"
    forms = [rf"(?:[0-9]+{point}?[0-9]*|{point}[0-9]+)(?:e[+-]?[0-9]+)?", "inf", "infinity"]
    if marks.grouping:
        comma = f"[{marks.grouping}]"
        # Groups of two are India's, as in 12,34,567.
        whole = rf"[1-9][0-9]{{0,2}}(?:{comma}[0-9]{{2,3}})*{comma}[0-9]{{3}}"
        forms.append(rf"{whole}(?:{point}[0-9]*)?")
    return rf"(?i)^[+-]?(?:{'|'.join(forms)})$"


def _unreadable(block: Block, column: str, misfits: pl.Series, kind: str) -> DataError:
    faulty = _rows_holding(block, column, misfits)
    message = f"{_first_cell(block, column, faulty)} is not a {kind}"
    others = present(block.cells(column)).count() - int(faulty.sum())
    if others > 0:
        message += f", though {others:,} other values are"
    return DataError(f"{message}. Correct it, or train with this column in categorical or ignore.")


def _ambiguous(block: Block, column: str, doubtful: pl.Series, of_numbers: bool) -> DataError:
    if of_numbers:
        doubt = 'may have a decimal or a thousands mark. Set read.decimal to "." or ",".'
    else:
        doubt = "could have the day or the month first. Set read.day_first to true or false."
    faulty = _rows_holding(block, column, doubtful)
    return DataError(f"{_first_cell(block, column, faulty)} {doubt}")


def _rows_holding(block: Block, column: str, values: pl.Series) -> np.ndarray:
    return present(block.cells(column)).is_in(values.implode()).fill_null(False).to_numpy()


def _first_cell(block: Block, column: str, faulty: np.ndarray) -> str:
    """The place and the text of the first faulty cell."""
    row = int(faulty.argmax())
    text = block.cells(column).cast(pl.String)[row]
    return f"{block.place(row, column)}: {quote(text)}"
