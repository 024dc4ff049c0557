"""A column's cells, grouped by how they can be read. The groups add up over blocks and ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from torchlogit.data.columns.parsing.dates import MAY_BE_A_DATE, date_readings
from torchlogit.data.columns.parsing.numbers import number_readings
from torchlogit.data.columns.parsing.stacking import present
from torchlogit.data.sources.table import Block
from torchlogit.errors import quote
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.process import require_polars_threads

FEW_VALUES = 20  # a form remembers one more different text than this
NUMBER_READINGS = ("point", "comma")
DATE_READINGS = ("day_first", "month_first", "year_first")

_MAY_BE_A_NUMBER = r"^[^0-9]{0,8}[0-9][^A-DF-Za-df-z]*[^0-9]{0,8}$|\p{Sc}|(?i:^[+-]?inf)|^-?\d+ day"
_LONGEST = 60  # bytes of a number or date; longer texts are not examined


class Traits(NamedTuple):
    """What bears on how a cell is read. The default is a word."""

    # The readings that fit it:
    point: bool = False
    comma: bool = False
    day_first: bool = False
    month_first: bool = False
    year_first: bool = False
    # Of a number:
    has_point: bool = False
    has_comma: bool = False
    ends_in_zero: bool = False  # as 1.200 does, which only a fixed number of decimals explains
    unit: str = ""  # a currency, or %
    leading_dollar: bool = False  # or a pound, yen or rupee, which go with a decimal point
    zero: bool = False  # which is the same in any unit
    code: bool = False  # it only resembles a number, as 007 does
    padded: bool = False  # it has a point after a leading zero, as 008.45 does
    # Of a date:
    day_or_month: bool = False  # both orders fit, and disagree
    day_or_year: bool = False
    century_last: bool = False
    century_first: bool = False

    @property
    def is_number(self) -> bool:
        return self.point or self.comma

    @property
    def is_date(self) -> bool:
        return self.day_first or self.month_first or self.year_first

    @property
    def is_marked(self) -> bool:
        return self.is_number and (self.has_point or self.has_comma)


WHOLE_NUMBER = Traits(point=True, comma=True)
POINTED_NUMBER = Traits(point=True, has_point=True)
PLAIN_DATE = Traits(day_first=True, month_first=True, year_first=True)


class Example(NamedTuple):
    """A cell. Examples sort in the order of the table."""

    block: int
    row: int
    column: str
    text: object
    source: str
    row_name: str

    @classmethod
    def at(cls, block: Block, column: str, row: int, text: object) -> "Example":
        return cls(
            block.index, row, column, text, block.source, f"{block.unit} {block.numbers[row]}"
        )

    def __str__(self) -> str:
        return f"{self.source}, {self.row_name}, column {quote(self.column)}: {quote(self.text)}"


class Span(NamedTuple):
    low: float = math.inf
    high: float = -math.inf

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.low, other.low), max(self.high, other.high))


class Form(NamedTuple):
    """The cells of a column that have the same traits."""

    rows: int
    first: Example
    values: tuple[object, ...]  # different ones, up to one more than `FEW_VALUES`
    day_first: Span = Span()  # of the dates under that reading
    year_first: Span = Span()

    def joined(self, other: "Form") -> "Form":
        return Form(
            self.rows + other.rows,
            min(self.first, other.first),
            tuple({*self.values, *other.values})[: FEW_VALUES + 1],
            self.day_first.joined(other.day_first),
            self.year_first.joined(other.year_first),
        )


Forms = dict[Traits, Form]


def joined(ours: Forms, theirs: Forms) -> Forms:
    both = {
        traits: form.joined(theirs[traits]) for traits, form in ours.items() if traits in theirs
    }
    return ours | theirs | both


def distinct_cells(cells: pl.Series, columns: int) -> pl.DataFrame:
    """Of a stack: each `column`'s different `cell`s that are not missing, each with its trimmed
    `text`, its number of `rows` and the `first` of them.
    """
    require_polars_threads()
    height = max(1, len(cells) // columns)
    index = pl.int_range(pl.len(), dtype=pl.UInt32)
    found = (
        cells.to_frame("cell")
        .with_columns(column=index // height, first=index % height)
        .group_by("column", "cell")
        .agg(pl.col("first").min(), rows=pl.len())
    )
    return found.with_columns(text=present(found["cell"])).drop_nulls("text")


def with_readings(cells: pl.DataFrame, read: ReadOptions) -> pl.DataFrame:
    """`distinct_cells`, with each one's readings. A reading that fits no cell may be absent."""
    text = pl.col("text")
    short = cells.filter(text.str.len_bytes() <= _LONGEST).select(text.unique())
    numbers = short.filter(text.str.contains(_MAY_BE_A_NUMBER))
    if numbers.height:
        numbers = numbers.hstack(number_readings(numbers["text"]))
        numbers = numbers.filter(pl.any_horizontal(pl.col(NUMBER_READINGS).is_not_null()))
        cells = cells.join(numbers, on="text", how="left")
    dates = short.filter(text.str.contains(MAY_BE_A_DATE)).join(numbers, on="text", how="anti")
    if dates.height:
        dates = dates.hstack(date_readings(dates["text"], read.latest_year))
        dates = dates.filter(pl.any_horizontal(pl.col(DATE_READINGS).is_not_null()))
        cells = cells.join(dates, on="text", how="left")
    return cells


def forms_of(block: Block, names: Sequence[str], readings: pl.DataFrame) -> list[Forms]:
    """For each column of the stack that `with_readings` was given."""
    traits = _traits(readings.columns)
    spans = {}
    if "day_first" in readings:
        spans = {
            order: pl.concat_list(pl.col(order).min(), pl.col(order).max())
            for order in ("day_first", "year_first")
        }
    keys = [trait.alias(f"is {name}") for name, trait in traits.items()]
    groups = readings.group_by("column", *keys).agg(
        pl.col("rows").sum(),
        pl.col("first").min(),
        example=pl.col("text").get(pl.col("first").arg_min()),
        values=pl.col("text").head(FEW_VALUES + 1),
        **spans,
    )
    forms: list[Forms] = [{} for _ in names]
    for group in groups.iter_rows(named=True):
        at = group["column"]
        forms[at][Traits(**{name: group[f"is {name}"] for name in traits})] = Form(
            group["rows"],
            Example.at(block, names[at], group["first"], group["example"]),
            tuple(set(group["values"])),
            *(Span() if None in group[order] else Span(*group[order]) for order in spans),
        )
    return forms


def _traits(columns: list[str]) -> dict[str, pl.Expr]:
    traits = {name: pl.col(name).fill_null(False) for name in Traits._fields if name in columns}
    for name in (*NUMBER_READINGS, *DATE_READINGS):
        if name in columns:
            traits[name] = pl.col(name).is_not_null()
    if "point" in columns:
        traits["unit"] = pl.col("unit").fill_null("")
        traits["zero"] = (pl.coalesce(NUMBER_READINGS) == 0).fill_null(False)
    if "day_first" in columns:
        day_first = pl.col("day_first")
        traits["day_or_month"] = (day_first != pl.col("month_first")).fill_null(False)
        traits["day_or_year"] = (day_first != pl.col("year_first")).fill_null(False)
    return traits
