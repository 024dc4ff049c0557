"""A table's columns of numbers or dates as floats, block by block."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from torchlogit.errors import DataError, quote
from torchlogit.features.spelling import forms
from torchlogit.features.spelling.conventions import CONVENTIONS, settle_dates, settle_numbers
from torchlogit.features.spelling.dates import SECONDS_PER_DAY
from torchlogit.features.spelling.plain import plain_numbers
from torchlogit.features.spelling.stacking import as_text
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.table import Block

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
    """Reads one table. It remembers each column's convention, so that no two blocks differ."""

    def __init__(self, read: ReadOptions) -> None:
        self.read = read
        self._used: dict[str, str] = {}

    def numbers(
        self, block: Block, columns: Sequence[str], known: Sequence[str | None]
    ) -> list[np.ndarray]:
        """With NaN for missing. `known` names each column's convention in the training data."""
        found = {column: typed_numbers(block.stored[column]) for column in columns}
        written = [column for column, values in found.items() if values is None]
        for column, plain in zip(written, plain_numbers(block, written), strict=True):
            if plain is not None and not (plain.has_point and self.read.decimal == ","):
                found[column] = plain.values
        parsed = []
        for column, convention in zip(columns, known, strict=True):
            values = found[column]
            if values is None:
                values = self._written(block, column, "number", convention)
            _require_finite(block, column, values)
            parsed.append(values)
        return parsed

    def days(self, block: Block, column: str, known: str | None) -> np.ndarray:
        days = typed_days(block.cells(column))
        return self._written(block, column, "date", known) if days is None else days

    def _written(self, block: Block, column: str, kind: str, known: str | None) -> np.ndarray:
        cells = as_text(block, column)
        readings = forms.with_readings(forms.distinct_cells(cells, 1), self.read)
        if not readings.height:
            return np.full(len(cells), np.nan)
        (found,) = forms.forms_of(block, [column], readings)
        settle = settle_dates if kind == "date" else settle_numbers
        used = self._used.get(column)
        reading, name = settle(found, self.read, used or known)
        if name and used and CONVENTIONS[used].reading != reading:
            raise DataError(
                f"{block.source}, column {quote(column)} is written {used} at first, but {name} "
                f"from about {block.unit} {block.numbers[0]}. Set read.day_first or read.decimal."
            )
        if name and not used:
            self._used[column] = known if known and CONVENTIONS[known].reading == reading else name
        values = cells.replace_strict(
            readings["cell"], readings[reading], default=None, return_dtype=pl.Float64
        )
        return values.to_numpy()


def _require_finite(block: Block, column: str, values: np.ndarray) -> None:
    infinite = np.isinf(values)
    if np.count_nonzero(infinite):
        place = block.place(int(infinite.argmax()), column)
        raise DataError(f"{place} is infinite. Correct it, or add it to read.missing.")
