"""A table's columns of numbers or dates as floats, block by block."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import polars as pl

from torchlogit.data.columns.field import Field
from torchlogit.data.columns.parsing import forms
from torchlogit.data.columns.parsing.conventions import (
    Hints,
    file_convention,
    is_in_doubt,
    settle_dates,
    settle_numbers,
    unit_of,
)
from torchlogit.data.columns.parsing.dates import SECONDS_PER_DAY, date_readings, written_out
from torchlogit.data.columns.parsing.forms import Forms
from torchlogit.data.columns.parsing.plain import plain_numbers
from torchlogit.data.columns.parsing.stacking import as_text
from torchlogit.data.sources.missing import marks_as_numbers
from torchlogit.data.sources.table import Block, Table
from torchlogit.errors import DataError
from torchlogit.runtime.process import require_polars_threads

_FLOATS = (pl.Float64, pl.Float32)
_PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}


def typed_numbers(cells: pl.Series) -> np.ndarray | None:
    """None unless the column's own type is one of numbers. Times and durations are seconds."""
    dtype = cells.dtype
    if isinstance(dtype, pl.String):
        return None
    if isinstance(dtype, _FLOATS):
        return cells.to_numpy()
    if isinstance(dtype, pl.Duration):
        return cells.to_physical().to_numpy() / _PER_SECOND[dtype.time_unit]
    if isinstance(dtype, pl.Time):
        return cells.to_physical().to_numpy() / _PER_SECOND["ns"]
    if dtype.is_numeric() or isinstance(dtype, pl.Boolean | pl.Null):
        return cells.cast(pl.Float64).to_numpy()
    return None


def typed_days(cells: pl.Series) -> np.ndarray | None:
    """Likewise for dates, as days since 1970."""
    dtype = cells.dtype
    if isinstance(dtype, pl.Datetime):
        return cells.to_physical().to_numpy() / (_PER_SECOND[dtype.time_unit] * SECONDS_PER_DAY)
    if isinstance(dtype, pl.Date) or cells.null_count() == len(cells):
        return cells.to_physical().cast(pl.Float64).to_numpy()
    return None


class Parser:
    """Reads one table's columns, a block at a time."""

    def __init__(self, table: Table, survey: Callable[[], dict[str, Forms]] | None) -> None:
        """`survey` reads the whole table, and is called only if a block leaves a column in doubt.

        It is None for the training data, whose fields were settled on every row.
        """
        self.read, self.typed = table.read, table.typed
        self._survey = survey and cache(survey)
        marks = pl.Series(self.read.missing or [], dtype=pl.String)
        self._missing = {"number": np.zeros(0), "date": np.zeros(0)}
        if len(marks):
            self._missing["number"] = np.array(marks_as_numbers(marks.to_list()))
            self._missing["date"] = date_readings(marks, None)["year_first"].drop_nulls().to_numpy()

    def numbers(self, block: Block, fields: Mapping[str, Field]) -> dict[str, np.ndarray]:
        """By column, with NaN for missing."""
        found = {column: typed_numbers(block.stored[column]) for column in fields}
        written = [column for column, values in found.items() if values is None]
        for column, plain in zip(written, plain_numbers(block, written), strict=True):
            if plain is not None and not (plain.has_point and self.read.decimal == ","):
                found[column] = plain.values
        parsed = {}
        for column, values in found.items():
            if values is None:
                values = self._written(block, column, as_text(block, column), fields[column])
            _require_finite(block, column, values)
            parsed[column] = self._without_marks(values, "number")
        return parsed

    def days(self, block: Block, column: str, field: Field) -> np.ndarray:
        days = typed_days(block.cells(column))
        if days is None:
            require_polars_threads()
            days = self._written(block, column, written_out(as_text(block, column)), field)
        return self._without_marks(days, "date")

    def _written(self, block: Block, column: str, cells: pl.Series, field: Field) -> np.ndarray:
        readings = forms.with_readings(forms.distinct_cells(cells, 1), self.read)
        if not readings.height:
            return np.full(len(cells), np.nan)
        (found,) = forms.forms_of(block, [column], readings)
        hints = Hints(field.detail)
        if self._survey and is_in_doubt(found, field.kind):
            whole = self._survey()
            found = whole[column] if field.kind == "number" else found | _dates(whole[column])
            hints = Hints(field.detail, file_convention(whole.values()), self.typed)
        settle = settle_dates if field.kind == "date" else settle_numbers
        reading = settle(found, self.read, hints).reading
        if field.unit and unit_of(found) not in ("", field.unit):
            example = min(form.first for traits, form in found.items() if traits.unit)
            raise DataError(f"{example} is not in the unit of the training data, {field.unit}.")
        values = cells.replace_strict(
            readings["cell"], readings[reading], default=None, return_dtype=pl.Float64
        )
        return values.to_numpy()

    def _without_marks(self, values: np.ndarray, kind: str) -> np.ndarray:
        """`read.missing` holds for a value however it was spelt or stored."""
        marks = self._missing[kind]
        return np.where(np.isin(values, marks), np.nan, values) if len(marks) else values


def _dates(found: Forms) -> Forms:
    """A cell that is no date is left for its own block to name."""
    return {traits: form for traits, form in found.items() if traits.is_date}


def _require_finite(block: Block, column: str, values: np.ndarray) -> None:
    infinite = np.isinf(values)
    if np.count_nonzero(infinite):
        place = block.place(int(infinite.argmax()), column)
        raise DataError(f"{place} is infinite. Correct it, or add it to read.missing.")
