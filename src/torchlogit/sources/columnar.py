"""Parquet and Arrow files as tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources import arrow_types, partitions
from torchlogit.sources.data_file import DataFile
from torchlogit.sources.frames import block_rows, enum_orders, split_rows
from torchlogit.sources.table import STREAM_BYTES, Block, Table

_BLOCK_CELLS = 2**21  # bounds the memory of a streamed pass
_BYTES_PER_CELL = 4  # a guess at a file's size once it is read
_FAULTS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError)


@dataclass(frozen=True)
class _Part:
    """One file."""

    path: Path
    format: str
    scan: pl.LazyFrame
    columns: list[str]
    height: int
    orders: dict[str, list[Any]]
    indexes: set[str]

    @classmethod
    def open(cls, path: Path, format: str, added: dict[str, pl.Expr]) -> "_Part":
        with _readable(path, format):
            scan, sample = _open_parquet(path) if format == "Parquet" else _open_arrow(path)
            stored = scan.collect_schema()
            added = {name: value for name, value in added.items() if name not in stored}
            height = scan.select(pl.len()).collect().item()
        return cls(
            path,
            format,
            scan.with_columns(**added),
            [*stored, *added],
            height,
            arrow_types.declared_orders(sample) | enum_orders(stored),
            arrow_types.stored_indexes(sample.schema),
        )

    def block(self, rows: range, index: int) -> Block:
        with _readable(self.path, self.format):
            frame = self.scan.slice(rows.start, len(rows)).collect()
        frame = arrow_types.with_plain_types(frame, str(self.path))
        return Block(frame, index, str(self.path), range(rows.start + 1, rows.stop + 1), "row")


def read_columnar(file: DataFile, read: ReadOptions, ranks: Ranks) -> Table:
    """One file, or a folder of Parquet files that have the same columns."""
    parts = _open_all(file)
    first = parts[0]
    slices: list[tuple[_Part, range]] = []
    for part in parts:
        step = block_rows(_BLOCK_CELLS, len(first.columns))
        if len(parts) < ranks.size:
            step = min(step, part.height // ranks.size + 1)  # so that every rank gets rows
        slices += [(part, rows) for rows in split_rows(range(part.height), step)]

    def load() -> Iterator[Block]:
        for index in ranks.share(len(slices)):
            part, rows = slices[index]
            yield part.block(rows, index)

    size = _BYTES_PER_CELL * len(first.columns) * sum(part.height for part in parts)
    streamed = size > STREAM_BYTES if read.stream is None else read.stream
    agreed = {
        column: order
        for column, order in first.orders.items()
        if all(part.orders.get(column) == order for part in parts if part.height)
    }
    indexes = {name for part in parts for name in part.indexes}
    shared = [name for name in first.columns if all(name in part.columns for part in parts)]
    return Table(file.name, shared, load, read, streamed, ranks, orders=agreed, indexes=indexes)


def _open_all(file: DataFile) -> list[_Part]:
    root = file.path
    if not root.is_dir():
        return [_Part.open(root, file.format.capitalize(), {})]
    partitions.refuse_versioned(root)
    paths = partitions.parquet_files(root)
    if not paths:
        raise DataError(f"{root} is a folder with no .parquet files in it.")
    parts: list[_Part] = []
    for path, added in zip(paths, partitions.partition_columns(paths, root), strict=True):
        part = _Part.open(path, "Parquet", added)
        parts.append(part)
        # pandas stores an index only where it is not a plain range.
        if odd := sorted(({*part.columns} ^ {*parts[0].columns}) - part.indexes - parts[0].indexes):
            raise DataError(f"{path} and {paths[0]} differ in the columns {listing(odd)}.")
    return parts


def _open_parquet(path: Path) -> tuple[pl.LazyFrame, pa.Table]:
    """The rows, and enough of the file as Arrow to show its schema and its ordered levels."""
    with parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        ordered = arrow_types.ordered_columns(schema)
        sample = pa.table({})
        if ordered and file.num_row_groups:
            sample = file.read_row_group(0, ordered)
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return scan, sample.replace_schema_metadata(schema.metadata)


def _open_arrow(path: Path) -> tuple[pl.LazyFrame, pa.Table | pa.RecordBatch]:
    """Likewise. Hugging Face's data sets are Arrow streams, which have no index of their rows."""
    with path.open("rb") as file:
        is_stream = not file.read(len("ARROW")).startswith(b"ARROW")
        file.seek(0)
        if is_stream:
            table = pa.ipc.open_stream(file).read_all()
            return pl.DataFrame(table).lazy(), table
        reader = pa.ipc.open_file(file)
        sample = reader.get_batch(0) if reader.num_record_batches else reader.schema.empty_table()
    return pl.scan_ipc(path, glob=False, hive_partitioning=False), sample


@contextmanager
def _readable(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{path} cannot be read as {format}: {cause}") from None
