"""Numbers and dates as people write them.

A column has several possible readings, one for each convention. It is read in the one that fits
every cell. If two fit and disagree, or none fits, the user is asked.
"""

import math

import numpy as np
import polars as pl

from torchlogit.errors import DataError, quote
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.cells import MISSING_NUMBER
from torchlogit.sources.table import Block

Readings = dict[str, pl.Series]

# Each convention is named by how it writes a number: its decimal mark, then its grouping mark.
_NUMBERS = {"1234.5": (".", ""), "1234,5": (",", ""), "1,234.5": (".", ","), "1.234,5": (",", ".")}
PLAIN = "1234.5"
_TIME = (
    r"(?i)^(?<date>.+?)(?:(?:T|,?\s+)(?<h>\d{1,2}):(?<m>\d\d)(?::(?<s>\d\d(?:\.\d+)?))?\s*"
    r"(?<half>[ap]m)?\s*(?:Z|UTC|(?<sign>[+-])(?<zh>\d\d):?(?<zm>\d\d)?)?)?$"
)
_DAY = 86_400


def present(cells: pl.Series) -> pl.Series:
    """Trimmed text, with null for the marks that stand for a missing number or date."""
    cells = cells.cast(pl.String).str.strip_chars()
    return cells.set(cells.str.to_lowercase().is_in(sorted(MISSING_NUMBER)), None)


def plain_numbers(cells: pl.Series) -> pl.Series | None:
    """The common case, quickly: None unless every cell is missing or a number such as 1234.5."""
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        numbers = cells.str.strip_chars().cast(pl.Float64, strict=False)
        if present(cells.filter(numbers.is_null())).count():
            return None
    return numbers.fill_nan(None)


def number_readings(values: pl.Series, read: ReadOptions) -> Readings:
    text = values.str.replace_all("\N{MINUS SIGN}", "-").str.replace(r"^\((.*)\)$", "-$1")
    text = text.str.replace_all(r"\s*[$€£¥%]\s*", "")
    text = text.str.replace_all(r"[\s'\u2019](\d{3})\b", "$1")
    divisor = values.str.ends_with("%").cast(pl.Float64) * 99 + 1
    readings = {}
    for name, (decimal, group) in _NUMBERS.items():
        if read.decimal in (None, decimal):
            pattern = (
                rf"(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity"
            )
            if group:
                pattern += rf"|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{2,3}})*[{group}][0-9]{{3}}"
                pattern += rf"(?:[{decimal}][0-9]*)?"
            cells = text.set(~text.str.contains(rf"(?i)^[+-]?(?:{pattern})$"), None)
            cells = cells.str.replace_all(group, "", literal=True) if group else cells
            readings[name] = cells.str.replace(",", ".").cast(pl.Float64, strict=False) / divisor
    return readings


def date_readings(values: pl.Series, read: ReadOptions) -> Readings:
    """Days since 1970, in UTC where a zone is given."""
    parts = values.str.extract_groups(_TIME).struct.unnest()
    words = pl.col("date").str.replace(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
    words = words.str.replace(r"(?i)(\d)(st|nd|rd|th)\b", "$1").str.replace_all(r"[-/.,\s]+", " ")
    words = words.str.replace(r"([A-Za-z]{3})[A-Za-z]*", "$1").str.strip_chars()
    parts = parts.with_columns(date=words)

    def date(pattern: str, form: str) -> pl.Expr:
        fitting = pl.when(pl.col("date").str.contains(f"^{pattern}$")).then("date")
        return fitting.str.to_date(form, strict=False).cast(pl.Float64)

    def clock(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64, strict=False).fill_null(0)

    afternoon = (pl.col("half").str.to_lowercase() == "pm").cast(pl.Float64)
    hours = (clock("h") % 12 + 12 * afternoon).fill_null(clock("h"))
    zone = (60 * clock("zh") + clock("zm")) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    time = ((60 * hours + clock("m") - zone) * 60 + clock("s")) / _DAY
    n, month, years = r"\d{1,2}", "[A-Za-z]{3}", ((r"\d{4}", "%Y"), (r"\d\d", "%y"))
    certain = [date(rf"\d{{4}} {n} {n}", "%Y %m %d"), date(rf"\d{{4}} {month} {n}", "%Y %b %d")]
    certain += [date(f"{n} {month} {year}", f"%d %b {code}") for year, code in years]
    certain += [date(f"{month} {n} {year}", f"%b %d {code}") for year, code in years]
    readings = {}
    for name, order, day_first in (("day first", "%d %m", True), ("month first", "%m %d", False)):
        if read.day_first in (None, day_first):
            ordered = [date(f"{n} {n} {year}", f"{order} {code}") for year, code in years]
            readings[name] = parts.select(pl.coalesce(*certain, *ordered) + time).to_series()
    return readings


def complete(readings: Readings) -> Readings:
    return {name: values for name, values in readings.items() if not values.has_nulls()}


def decimal_mark(readings: Readings) -> str | None:
    """The decimal mark, if only one fits."""
    marks = {_NUMBERS[name][0] for name in complete(readings)}
    return marks.pop() if len(marks) == 1 else None


def with_mark(readings: Readings, mark: str | None) -> str | None:
    return next((name for name in complete(readings) if _NUMBERS[name][0] == mark), None)


def settle(
    block: Block, column: str, values: pl.Series, readings: Readings, preferred: str | None
) -> str:
    """The name of the reading to use for `values`, the distinct cells of a column."""
    fitting, dates = complete(readings), not readings.keys() & _NUMBERS.keys()
    if preferred in fitting:
        return preferred

    def first_cell(faulty: pl.Series) -> tuple[str, int]:
        rows = present(block.cells(column)).is_in(values.filter(faulty).implode()).fill_null(False)
        row = int(np.argmax(rows.to_numpy()))
        return (
            f"{block.place(row, column)}: {quote(block.cells(column).cast(pl.String)[row])}",
            int(rows.sum()),
        )

    if not fitting:
        cell, odd = first_cell(min(readings.values(), key=pl.Series.null_count).is_null())
        others = present(block.cells(column)).count() - odd
        raise DataError(
            f"{cell} is not a {'date' if dates else 'number'}"
            + f", though {others:,} other values are" * (others > 0)
            + ". Correct it, or train with this column in categorical or ignore."
        )
    name, *rivals = fitting
    for rival in rivals:
        if (differs := fitting[name] != fitting[rival]).any():
            doubt = (
                "could have the day or the month first. Set read.day_first to true or false."
                if dates
                else 'may have a decimal or a thousands mark. Set read.decimal to "." or ",".'
            )
            raise DataError(f"{first_cell(differs)[0]} {doubt}")
    return name


def parse(
    block: Block, column: str, kind: str, spelling: str | None, read: ReadOptions
) -> pl.Series:
    """A number or date column as floats, with null for missing."""
    cells = block.cells(column)
    if kind == "date" and cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("ms") / (1000 * _DAY)
    if kind == "number" and cells.dtype == pl.Duration:
        return cells.dt.total_milliseconds() / 1000
    numbers = None
    if kind == "number" and (cells.dtype.is_numeric() or cells.dtype == pl.Boolean):
        numbers = cells if cells.dtype in (pl.Float32, pl.Float64) else cells.cast(pl.Float64)
        if math.isfinite(numbers.sum()):  # the usual case, at the cost of one quick pass
            return numbers
        numbers = numbers.fill_nan(None)
    elif kind == "number" and spelling in (None, PLAIN, "1,234.5") and read.decimal != ",":
        numbers = plain_numbers(as_text(block, column))
    if numbers is None:
        cells = present(as_text(block, column))
        values = cells.drop_nulls().unique(maintain_order=True)
        if kind == "date" and spelling and read.day_first is None:
            read = read.updated({"day_first": spelling == "day first"})
        readings = (date_readings if kind == "date" else number_readings)(values, read)
        reading = readings[settle(block, column, values, readings, spelling)]
        numbers = cells.replace_strict(values, reading, default=None, return_dtype=pl.Float64)
    if (infinite := numbers.is_infinite()).any():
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
