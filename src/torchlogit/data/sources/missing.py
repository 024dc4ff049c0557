"""The cells that `read.missing` names, made empty as a table is read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from torchlogit.data.sources.table import Block, Table


def marks_as_numbers(marks: Sequence[str]) -> list[float]:
    texts = pl.Series([mark.strip() for mark in marks], dtype=pl.String)
    return texts.cast(pl.Float64, strict=False).drop_nulls().to_list()


def with_marks_emptied(table: Table, marks: Sequence[str]) -> Table:
    """Text matches in any case. A mark that is a number, such as -999, also matches by value."""
    texts = [mark.strip().lower() for mark in marks]
    numbers = marks_as_numbers(marks)

    def emptied(name: str, dtype: pl.DataType) -> pl.Expr | None:
        cells = pl.col(name)
        if dtype.is_float():  # in its own precision, where -99.9 is another number than in float64
            marked = cells.is_in(pl.Series(numbers, dtype=pl.Float64).cast(dtype).implode())
        elif dtype.is_numeric():
            marked = cells.cast(pl.Float64).is_in(numbers)
        elif dtype in (pl.String, pl.Categorical, pl.Enum, pl.Date):
            text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
            marked = text.is_in(texts) | text.cast(pl.Float64, strict=False).is_in(numbers)
        else:
            return None
        return pl.when(~marked.fill_null(False)).then(cells)

    def load() -> Iterator[Block]:
        for block in table.load():
            # By position, because polars would take a name such as "^a$" for a pattern.
            frame = block.frame.rename(
                {name: str(at) for at, name in enumerate(block.frame.columns)}
            )
            changes = [emptied(*column) for column in frame.schema.items()]
            frame = frame.with_columns(each for each in changes if each is not None)
            frame.columns = block.frame.columns
            yield replace(block, frame=frame)

    return replace(table, load=load)
