"""Parquet files and data frames as tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.table import STREAM_BYTES, Block, Table

_BLOCK_CELLS = 2**21


def read_frame(data: Any, read: ReadOptions, ranks: Ranks, labels: Sequence[str] = ()) -> Table:
    name = "the data frame"
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if not isinstance(data, pl.DataFrame):
        columns = [str(column) for column in data.columns]
        Table(name, columns, lambda: iter(()), read)  # refuses duplicates, as polars cannot
        data = pl.DataFrame(
            [_from_pandas(data.iloc[:, at], c in labels).alias(c) for at, c in enumerate(columns)]
        )

    def load() -> Iterator[Block]:
        share, step = ranks.share(data.height), max(1000, 8 * _BLOCK_CELLS // max(1, data.width))
        for start in range(share.start, share.stop, step):
            rows = range(start, min(start + step, share.stop))
            yield Block(data.slice(start, len(rows)), start, name, rows, "row")

    return Table(name, data.columns, load, read, bool(read.stream), ranks)


def parquet_files(folder: Path) -> list[Path]:
    """Spark and its kin leave files that start with a dot or an underscore, and are not data."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in (".parquet", ".pq") and file.is_file()
        if not any(part[0] in "._" for part in file.relative_to(folder).parts)
    )


def read_parquet(path: Path, read: ReadOptions, ranks: Ranks) -> Table:
    files = parquet_files(path) if path.is_dir() else [path]
    if not files:
        raise DataError(f"{path} is a folder with no .parquet files in it.")
    columns: list[str] = []
    slices: list[tuple[Path, pl.LazyFrame, range]] = []
    cells = 0
    for file in files:
        with _readable(file):
            scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
            scan = scan.with_columns(**_partitions(file, path))
            names, height = scan.collect_schema().names(), scan.select(pl.len()).collect().item()
        columns = columns or names
        if odd := set(names) ^ set(columns):
            raise DataError(f"{file} and {files[0]} differ in the columns {listing(sorted(odd))}.")
        step = max(1000, _BLOCK_CELLS // max(1, len(names)))
        step = min(step, height // ranks.size + 1) if len(files) < ranks.size else step
        slices += [(file, scan, range(at, min(at + step, height))) for at in range(0, height, step)]
        cells += height * len(names)

    def load() -> Iterator[Block]:
        for index in ranks.share(len(slices)):
            file, scan, rows = slices[index]
            with _readable(file):
                frame = scan.slice(rows.start, len(rows)).collect()
            yield Block(frame, index, str(file), range(rows.start + 1, rows.stop + 1), "row")

    streamed = 4 * cells > STREAM_BYTES if read.stream is None else read.stream
    return Table(str(path), columns, load, read, streamed, ranks)


def _partitions(file: Path, folder: Path) -> dict[str, pl.Expr]:
    """The columns that a path such as label=spam/part-0.parquet holds."""
    parts = [part.split("=", 1) for part in file.relative_to(folder).parts[:-1] if "=" in part]
    return {name: pl.lit(value) for name, value in parts}


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _from_pandas(column: Any, keep_type: bool) -> pl.Series:
    """By way of NumPy, because polars' own conversion needs pyarrow."""
    if column.dtype.name.startswith("period"):
        column = column.dt.to_timestamp()
    kind = getattr(column.dtype, "kind", "O")
    if kind in "Mm":
        return pl.Series(column.to_numpy(f"{kind}8[us]"))
    if kind in "biuf" and not column.hasnans:
        return pl.Series(column.to_numpy())
    if kind in "iuf":
        return pl.Series(column.to_numpy("float64", na_value=float("nan")))
    cells = column.astype(object).where(column.notna(), None).tolist()
    category = column.dtype.name == "category" and not keep_type
    if not category and {type(cell) for cell in cells} - {type(None)} in ({bool}, {int}, {float}):
        return pl.Series(cells, strict=False)
    text = pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return text.cast(pl.Enum(text.drop_nulls().unique().sort())) if category else text
