"""Telling from its cells what kind of thing one column holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from torchlogit.features import spelling
from torchlogit.features.dates import date_readings
from torchlogit.features.field import Field
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.table import Block

# Why a column is unused.
EMPTY = "empty"
IDENTIFIER = "an identifier"
FREE_TEXT = "free text"

_SAMPLE_CELLS = 1000  # enough to see how a column is written, at a cost that does not grow
_FEW_VALUES = 20  # so few distinct texts are a category, even if none repeats
_ROWS_PER_LEVEL = 2  # more are a category only if each has this many rows, on average
_SENTENCE_WORDS = 3  # on average; shorter texts that do not repeat are names or codes

_ROWS_PER_TYPO = 10  # a column that is nine tenths numbers is numbers with mistakes
_FEW_TYPOS = 2  # so few are mistakes in a short column too, or if each is in many rows

_LEAST_ID_ROWS = 20  # fewer whole numbers can be distinct, or count upwards, by chance
_ID_SAMPLE_CELLS = 100  # enough to rule out a column of measurements quickly
_ID_DISTINCT_SHARE = 0.95  # leaves room for a few repeated rows
_ID_NAME = re.compile(
    r"(?i:(^|[\s_.-])(id|uuid|key|index|idx|obs|row|rownames?)$|^unnamed|^\(column )|[a-z]I[dD]$"
)


def shared_decimal_mark(block: Block, names: Sequence[str], read: ReadOptions) -> str | None:
    """The mark that the file's unambiguous columns agree on, if it has any commas in numbers."""
    if read.decimal:
        return read.decimal
    columns = (block.cells(name) for name in names)
    samples = [cells.head(_SAMPLE_CELLS) for cells in columns if cells.dtype == pl.String]
    if not any(cells.str.contains(r"\d,\d").any() for cells in samples):
        return None
    marks = set()
    for cells in samples:
        values = spelling.present(cells).drop_nulls()
        marks.add(spelling.decimal_mark(spelling.number_readings(values, read)))
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


@dataclass(frozen=True)
class Guesser:
    """One column, and what is known that bears on its kind."""

    block: Block
    name: str
    read: ReadOptions
    decimal_mark: str | None  # of the file's other columns
    chosen: bool  # whether the user asked for this column, so that it is no identifier

    def field(self) -> Field:
        cells = self.block.cells(self.name)
        if cells.dtype in (pl.Date, pl.Datetime):
            return Field(self.name, "date")
        if cells.dtype in (pl.Boolean, pl.Categorical, pl.Enum):
            return Field(self.name, "category")
        if cells.dtype == pl.Duration:
            return Field(self.name, "number")
        if cells.dtype.is_numeric():
            return self._number_field(cells.cast(pl.Float64).fill_nan(None), spelt=None)
        return self._field_from_text(spelling.as_text(self.block, self.name))

    def _field_from_text(self, cells: pl.Series) -> Field:
        coded = _has_leading_zeros(cells.head(_SAMPLE_CELLS))
        if not coded and (numbers := self._plain_numbers(cells)) is not None:
            return self._number_field(numbers, spelling.PLAIN)
        values, counts = _value_counts(cells)
        if not len(values):
            return Field(self.name, "unused", EMPTY)
        field = None
        if not coded and _mostly_has_digits(values, counts):
            field = self._as_numbers(values, counts) or self._as_dates(values, counts)
        return field or self._as_words(values, counts)

    def _plain_numbers(self, cells: pl.Series) -> pl.Series | None:
        if self.decimal_mark == ",":
            return None
        if spelling.plain_numbers(cells.head(_SAMPLE_CELLS)) is None:  # spares a pass over words
            return None
        return spelling.plain_numbers(cells)

    def _as_numbers(self, values: pl.Series, counts: pl.Series) -> Field | None:
        readings = spelling.number_readings(values, self.read)
        if not _fit_but_for_typos(readings, counts):
            return None
        preferred = spelling.with_mark(readings, self.decimal_mark) or spelling.PLAIN
        spelt = spelling.settle(self.block, self.name, values, readings, preferred)
        numbers = spelling.parse(self.block, self.name, "number", spelt, self.read)
        return self._number_field(numbers, spelt)

    def _as_dates(self, values: pl.Series, counts: pl.Series) -> Field | None:
        readings = date_readings(values, self.read.day_first)
        if not _fit_but_for_typos(readings, counts):
            return None
        order = spelling.settle(self.block, self.name, values, readings, preferred=None)
        order_is_known = len(spelling.complete(readings)) == 1
        return Field(self.name, "date", order if order_is_known else None)

    def _as_words(self, values: pl.Series, counts: pl.Series) -> Field:
        repeats = _ROWS_PER_LEVEL * len(values) <= counts.sum()
        if self.chosen or repeats or len(values) <= _FEW_VALUES:
            return Field(self.name, "category")
        words = values.head(_SAMPLE_CELLS).str.count_matches(r"\S+").to_numpy()
        reason = FREE_TEXT if np.mean(words) >= _SENTENCE_WORDS else IDENTIFIER
        return Field(self.name, "unused", reason)

    def _number_field(self, numbers: pl.Series, spelt: str | None) -> Field:
        if not numbers.count():
            return Field(self.name, "unused", EMPTY)
        if not self.chosen and _is_identifier(self.name, numbers):
            return Field(self.name, "unused", IDENTIFIER)
        return Field(self.name, "number", spelt)


def _has_leading_zeros(cells: pl.Series) -> bool:
    """A code such as 007 is not the number 7, unless decimals beside it show it to be padded."""
    if not cells.str.contains(r"^\s*0[0-9]+\s*$").any():
        return False
    return not cells.str.contains(r"\d[.,]\d").any()


def _value_counts(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The trimmed values that are not missing, and the number of rows with each."""
    counted = cells.alias("value").value_counts(name="rows")
    counted = counted.with_columns(spelling.present(counted["value"])).drop_nulls().sort("value")
    return counted["value"], counted["rows"]


def _mostly_has_digits(values: pl.Series, counts: pl.Series) -> bool:
    with_digits = counts.filter(values.str.contains(r"\d")).sum()
    return 2 * with_digits > counts.sum()


def _fit_but_for_typos(readings: spelling.Interpretations, counts: pl.Series) -> bool:
    """Whether the values that fit no convention are few enough to be mistakes."""
    fits = pl.DataFrame(readings).select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    rows = counts.sum()
    odd_rows = counts.filter(~fits).sum()
    small_share = _ROWS_PER_TYPO * odd_rows <= rows
    few_rows = odd_rows <= _FEW_TYPOS and 2 * odd_rows < rows
    few_values = fits.sum() > _FEW_VALUES and (~fits).sum() <= _FEW_TYPOS
    return small_share or few_rows or few_values


def _is_identifier(name: str, numbers: pl.Series) -> bool:
    """Whole numbers that count the rows, or that are nearly all distinct under an id's name."""
    if len(numbers) < _LEAST_ID_ROWS or not (numbers.head(_ID_SAMPLE_CELLS) % 1 == 0).all():
        return False
    if numbers[0] in (0, 1) and (numbers.diff() == 1).all():
        return True
    return bool(_ID_NAME.search(name)) and numbers.n_unique() > _ID_DISTINCT_SHARE * len(numbers)
