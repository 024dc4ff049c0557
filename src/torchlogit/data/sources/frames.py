"""Rows that are already in memory, as a table: frames, Arrow tables, dicts and record arrays."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from torchlogit.data.sources import arrow_types
from torchlogit.data.sources.pandas_frames import from_column, from_objects, from_pandas
from torchlogit.data.sources.table import FEW_CELLS, Block, Table, unique_names
from torchlogit.errors import DataError, count, quote
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.process import require_polars_threads
from torchlogit.runtime.ranks import Ranks

_FRAME_NAME = "the data frame"
_POLARS_FRAMES = (pl.DataFrame, pl.LazyFrame)
_BLOCK_CELLS = 2**24  # large, because a frame's blocks are views
_LEAST_BLOCK_ROWS = 1000  # or a wide table's time would go on the overhead of each column


def read_frame(data: Any, read: ReadOptions, ranks: Ranks, labels: Sequence[str] = ()) -> Table:
    """`data` is anything that `opening.is_frame` accepts. `labels` may name its label columns."""
    pandas = sys.modules.get("pandas")  # which is loaded already, if `data` comes from it
    orders: dict[str, list[Any]] = {}
    indexes: set[str] = set()
    categorical: set[str] = set()
    if pandas is not None and isinstance(data, pandas.DataFrame):
        frame, orders = from_pandas(data, labels)
    elif isinstance(data, pl.DataFrame):
        frame = data
    elif isinstance(data, np.ndarray):
        frame = _from_columns({name: data[name].ravel() for name in data.dtype.names or ()})
    elif hasattr(data, "items"):
        frame = _from_mapping(dict(data.items()))
    elif isinstance(data, list | tuple):
        frame = _from_rows(data)
    else:
        require_polars_threads()
        if isinstance(data, pl.LazyFrame):
            frame = data.collect()
        else:
            import pyarrow as pa

            arrow = pa.table(data)
            frame, orders = arrow_types.as_frame(arrow), arrow_types.declared_orders(arrow)
            indexes = arrow_types.stored_indexes(arrow.schema)
            categorical = arrow_types.categorical_columns(arrow.schema)
    if frame.height > FEW_CELLS:
        require_polars_threads()

    if "" in frame.columns:
        frame = _from_columns(frame.to_dict())
    frame = arrow_types.with_plain_types(frame)
    table = frame_table(Block(frame, 0, _FRAME_NAME, range(frame.height), "row"), read, ranks)
    table.orders = enum_orders(frame.schema) if isinstance(data, _POLARS_FRAMES) else orders
    table.indexes, table.categorical = indexes, categorical
    return table


def frame_table(whole: Block, read: ReadOptions, ranks: Ranks) -> Table:
    """One block of every row, cut up and shared among the ranks."""
    frame = whole.frame

    def load() -> Iterator[Block]:
        for rows in split_rows(ranks.share(frame.height), block_rows(_BLOCK_CELLS, frame.width)):
            yield replace(whole.slice(rows.start, len(rows)), index=rows.start)

    return Table(whole.source, frame.columns, load, read, bool(read.stream), ranks)


def block_rows(cells: int, width: int) -> int:
    return max(_LEAST_BLOCK_ROWS, cells // max(1, width))


def split_rows(rows: range, step: int) -> Iterator[range]:
    return (rows[at : at + step] for at in range(0, len(rows), step))


def enum_orders(schema: pl.Schema) -> dict[str, list[Any]]:
    return {
        column: dtype.categories.to_list()
        for column, dtype in schema.items()
        if isinstance(dtype, pl.Enum)
    }


def _from_mapping(values: Mapping[object, Any]) -> pl.DataFrame:
    """Whole columns if every value is a sequence, or else one row."""
    if values and all(_is_sequence(each) for each in values.values()):
        return _from_columns(values)
    return _from_rows([values])


def _is_sequence(value: object) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes | Mapping)


def _from_rows(rows: Sequence[Mapping[object, object]]) -> pl.DataFrame:
    if odd := [at for at, row in enumerate(rows) if not isinstance(row, Mapping)]:
        raise DataError(f"Row {odd[0]} (from 0) is not a dict, though the first is.")
    names = dict.fromkeys(name for row in rows for name in row)
    return _from_columns({name: [row.get(name) for row in rows] for name in names})


def _from_columns(columns: Mapping[Any, Any]) -> pl.DataFrame:
    names = unique_names([str(name) for name in columns])
    made = [_series(cells).alias(name) for name, cells in zip(names, columns.values(), strict=True)]
    for cells in made:
        if len(cells) != len(made[0]):
            raise DataError(
                f"Column {quote(cells.name)} has {count(len(cells), 'value')}, "
                f"but {quote(made[0].name)} has {len(made[0]):,}."
            )
    return pl.DataFrame(made)


def _series(cells: Any) -> pl.Series:
    if isinstance(cells, pl.Series):
        return cells
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(cells, (pandas.Series, pandas.Index, pandas.Categorical)):
        return from_column(pandas.Series(cells), keep_type=False)
    if type(cells) is np.ndarray and cells.dtype.kind in "biuf" and cells.dtype.isnative:
        return pl.Series(cells)
    is_text = type(cells) is np.ndarray and cells.dtype.kind == "U" and cells.ndim == 1
    return from_objects(cells.tolist() if is_text else list(cells))
