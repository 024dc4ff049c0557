"""Parquet files and data frames as tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.arrays import declared_order
from torchlogit.sources.table import FEW_CELLS, STREAM_BYTES, Block, Table, index_columns

if TYPE_CHECKING:
    import pandas as pd

_FRAME_NAME = "the data frame"
_TEXT_DTYPES = ("str", "string")  # an object column can mix 1, 1.0 and True, which pandas equates
_PARQUET_BLOCK_CELLS = 2**21  # bounds the memory of a streamed pass
_FRAME_BLOCK_CELLS = 2**24  # larger, because a frame's blocks are views
_LEAST_BLOCK_ROWS = 1000  # or a wide table's time would go on the overhead of each column
_BYTES_PER_CELL = 4  # a guess at a Parquet file's size once it is read


def read_frame(
    data: "pl.DataFrame | pl.LazyFrame | pd.DataFrame",
    read: ReadOptions,
    ranks: Ranks,
    labels: Sequence[str] = (),
) -> Table:
    """A pandas categorical that is named in `labels` keeps the types of its values."""
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, pl.DataFrame):
        frame = data
        orders = _enum_orders(data.schema)
    else:
        frame, orders = _from_pandas(data, read, labels)

    def load() -> Iterator[Block]:
        step = _block_rows(_FRAME_BLOCK_CELLS, frame.width)
        for rows in _split(ranks.share(frame.height), step):
            yield Block(frame.slice(rows.start, len(rows)), rows.start, _FRAME_NAME, rows, "row")

    return Table(_FRAME_NAME, frame.columns, load, read, bool(read.stream), ranks, orders=orders)


def parquet_files(folder: Path) -> list[Path]:
    """Spark and its kin leave files that start with a dot or an underscore, and are not data."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in (".parquet", ".pq") and file.is_file()
        if not any(part[0] in "._" for part in file.relative_to(folder).parts)
    )


def read_parquet(path: Path, read: ReadOptions, ranks: Ranks) -> Table:
    """One file, or a folder of files that have the same columns."""
    files = _scan_all(path)
    columns = files[0].schema.names()
    slices: list[tuple[_ParquetFile, range]] = []
    for file in files:
        step = _block_rows(_PARQUET_BLOCK_CELLS, len(columns))
        if len(files) < ranks.size:
            step = min(step, file.height // ranks.size + 1)  # so that every rank gets rows
        slices += [(file, rows) for rows in _split(range(file.height), step)]

    def load() -> Iterator[Block]:
        for index in ranks.share(len(slices)):
            file, rows = slices[index]
            yield file.block(rows, index)

    size = _BYTES_PER_CELL * len(columns) * sum(file.height for file in files)
    streamed = size > STREAM_BYTES if read.stream is None else read.stream
    return Table(str(path), columns, load, read, streamed, ranks, orders=_agreed_orders(files))


@dataclass(frozen=True)
class _ParquetFile:
    path: Path
    scan: pl.LazyFrame
    schema: pl.Schema
    height: int

    @classmethod
    def open(cls, path: Path, root: Path) -> "_ParquetFile":
        with _readable(path):
            scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            scan = scan.with_columns(**_partitions(path, root))
            return cls(path, scan, scan.collect_schema(), scan.select(pl.len()).collect().item())

    def block(self, rows: range, index: int) -> Block:
        with _readable(self.path):
            frame = self.scan.slice(rows.start, len(rows)).collect()
        from_one = range(rows.start + 1, rows.stop + 1)
        return Block(frame, index, str(self.path), from_one, "row")


def _scan_all(root: Path) -> list[_ParquetFile]:
    paths = parquet_files(root) if root.is_dir() else [root]
    if not paths:
        raise DataError(f"{root} is a folder with no .parquet files in it.")
    files: list[_ParquetFile] = []
    for path in paths:
        files.append(_ParquetFile.open(path, root))
        if odd := sorted(set(files[-1].schema) ^ set(files[0].schema)):
            raise DataError(f"{path} and {paths[0]} differ in the columns {listing(odd)}.")
    return files


def _partitions(file: Path, folder: Path) -> dict[str, pl.Expr]:
    """The columns that a path such as label=spam/part-0.parquet holds."""
    folders = file.relative_to(folder).parts[:-1]
    pairs = [name.split("=", 1) for name in folders if "=" in name]
    return {column: pl.lit(value) for column, value in pairs}


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _block_rows(cells: int, width: int) -> int:
    return max(_LEAST_BLOCK_ROWS, cells // max(1, width))


def _split(rows: range, step: int) -> Iterator[range]:
    return (rows[at : at + step] for at in range(0, len(rows), step))


def _enum_orders(schema: pl.Schema) -> dict[str, list[Any]]:
    return {
        column: dtype.categories.to_list()
        for column, dtype in schema.items()
        if isinstance(dtype, pl.Enum)
    }


def _agreed_orders(files: list[_ParquetFile]) -> dict[str, list[Any]]:
    """Where the files of a folder disagree, no order is declared."""
    first = files[0].schema
    return {
        column: order
        for column, order in _enum_orders(first).items()
        if all(file.schema[column] == first[column] for file in files)
    }


def _from_pandas(
    data: "pd.DataFrame", read: ReadOptions, labels: Sequence[str]
) -> tuple[pl.DataFrame, dict[str, list[Any]]]:
    """The frame and its declared orders, which the polars types would not show."""
    names = [str(name) for name in data.columns]
    index_columns(_FRAME_NAME, names, read)  # to refuse duplicates in our words, before polars does
    columns = []
    orders = {}
    for name, (_, column) in zip(names, data.items(), strict=True):
        columns.append(_pandas_column(column, keep_type=name in labels).alias(name))
        if (order := declared_order(column)) is not None:
            orders[name] = order
    return pl.DataFrame(columns), orders


def _pandas_column(column: "pd.Series", *, keep_type: bool) -> pl.Series:
    """By way of NumPy, because polars' own conversion needs pyarrow."""
    if column.dtype.name.startswith("period"):
        column = column.dt.to_timestamp()
    kind = getattr(column.dtype, "kind", "O")
    if kind in "Mm":  # dates and durations
        return pl.Series(column.to_numpy(f"{kind}8[us]"))
    if column.dtype.name in ("float64", "int64") or (kind in "biuf" and not column.hasnans):
        return pl.Series(column.to_numpy())
    if kind in "iuf":
        return pl.Series(column.to_numpy("float64", na_value=float("nan")))

    if column.dtype.name == "category" and not keep_type:
        levels, codes = _levels(column)
        text = _as_text(levels)
        return text.cast(pl.Enum(text.drop_nulls().unique().sort())).gather(codes)
    if column.dtype.name in _TEXT_DTYPES and len(column) > FEW_CELLS:
        levels, codes = _levels(column)
        return _as_text(levels).gather(codes)
    return _from_objects(column.astype(object).to_numpy(na_value=None).tolist())


def _levels(column: "pd.Series") -> tuple[list[object], np.ndarray]:
    """A column's different values and then None, and each row's index among them."""
    codes, values = column.array.factorize()
    levels = [*values.tolist(), None]
    return levels, codes % len(levels)  # a missing cell's code is -1


def _from_objects(cells: list[object]) -> pl.Series:
    types = set(map(type, cells)) - {type(None)}
    if types == {str}:
        return pl.Series(cells, dtype=pl.String)
    if types in ({bool}, {int}, {float}):
        return pl.Series(cells, strict=False)
    return _as_text(cells)


def _as_text(cells: list[object]) -> pl.Series:
    return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
