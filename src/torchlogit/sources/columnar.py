"""Parquet and Arrow files as tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import parquet

from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources import arrow_types, partitions
from torchlogit.sources.data_file import DataFile
from torchlogit.sources.frames import block_rows, enum_orders, split_rows
from torchlogit.sources.table import STREAM_BYTES, Block, Table, unique_names

_BLOCK_CELLS = 2**21  # bounds the memory of a streamed pass
_ARROW = b"ARROW1"
_BYTES_PER_CELL = 4  # a guess at a file's size once it is read
_FAULTS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError)


class _Stored(NamedTuple):
    """What one file holds."""

    rows: Callable[[range], pl.DataFrame]
    height: int
    schema: pa.Schema
    orders: dict[str, list[Any]]


@dataclass(frozen=True)
class _Part:
    """One file, with the columns that its path adds."""

    path: Path
    format: str
    stored: _Stored
    added: dict[str, pl.Expr]

    @classmethod
    def open(cls, path: Path, format: str, added: dict[str, pl.Expr]) -> "_Part":
        with _readable(path, format):
            stored = _open_parquet(path) if format == "Parquet" else _open_arrow(path)
        added = {name: value for name, value in added.items() if name not in stored.schema.names}
        return cls(path, format, stored, added)

    @property
    def columns(self) -> list[str]:
        return [*unique_names(self.stored.schema.names), *self.added]

    @property
    def height(self) -> int:
        return self.stored.height

    @property
    def indexes(self) -> set[str]:
        return arrow_types.stored_indexes(self.stored.schema)

    def block(self, rows: range, index: int) -> Block:
        with _readable(self.path, self.format):
            frame = arrow_types.with_plain_types(self.stored.rows(rows)).with_columns(**self.added)
        return Block(frame, index, str(self.path), range(rows.start + 1, rows.stop + 1), "row")


def read_columnar(file: DataFile, read: ReadOptions, ranks: Ranks) -> Table:
    """One file, or a folder of Parquet files that have the same columns."""
    parts = _open_all(file)
    shared = set.intersection(*({*part.columns} for part in parts))
    columns = [name for name in parts[0].columns if name in shared]
    slices: list[tuple[_Part, range]] = []
    for part in parts:
        step = block_rows(_BLOCK_CELLS, len(columns))
        if len(parts) < ranks.size:
            step = min(step, part.height // ranks.size + 1)  # so that every rank gets rows
        slices += [(part, rows) for rows in split_rows(range(part.height), step)]

    def load() -> Iterator[Block]:
        for index in ranks.share(len(slices)):
            part, rows = slices[index]
            yield part.block(rows, index)

    size = _BYTES_PER_CELL * len(columns) * sum(part.height for part in parts)
    streamed = size > STREAM_BYTES if read.stream is None else read.stream
    filled = [part.stored for part in parts if part.height]
    table = Table(file.name, columns, load, read, streamed, ranks)
    for column, order in filled[0].orders.items() if filled else ():
        if all(each.orders.get(column) == order for each in filled):
            table.orders[column] = order
    for part in parts:
        table.indexes |= part.indexes
        table.categorical |= arrow_types.categorical_columns(part.stored.schema)
    return table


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


def _open_parquet(path: Path) -> _Stored:
    with parquet.ParquetFile(path) as file:
        schema, height = file.schema_arrow, file.metadata.num_rows
        ordered = arrow_types.ordered_columns(schema)
        orders = {}
        if ordered and file.num_row_groups:
            orders = arrow_types.declared_orders(file.read_row_group(0, ordered))
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    orders |= enum_orders(scan.collect_schema())
    return _Stored(lambda rows: scan.slice(rows.start, len(rows)).collect(), height, schema, orders)


def _open_arrow(path: Path) -> _Stored:
    """Hugging Face's data sets are Arrow streams, which have no index of their rows."""
    mapped = pa.memory_map(str(path))
    if mapped.read_at(len(_ARROW), 0) == _ARROW:
        reader = pa.ipc.open_file(mapped)
        schema, number, batch = reader.schema, reader.num_record_batches, reader.get_batch
    else:
        table = pa.ipc.open_stream(mapped).read_all()
        batches = table.to_batches()
        schema, number, batch = table.schema, len(batches), batches.__getitem__
    batch = lru_cache(1)(batch)  # one batch may be cut into several blocks
    starts = np.cumsum([0, *(len(batch(at)) for at in range(number))])

    def rows(wanted: range) -> pl.DataFrame:
        first, last = (starts.searchsorted([wanted[0], wanted[-1]], "right") - 1).tolist()
        table = pa.Table.from_batches([batch(at) for at in range(first, last + 1)])
        table.validate(full=True)  # Arrow trusts a file's offsets, and crashes if they are wrong
        return arrow_types.as_frame(table.slice(wanted.start - starts[first], len(wanted)))

    orders = arrow_types.declared_orders(batch(0)) if number else {}
    return _Stored(rows, int(starts[-1]), schema, orders)


@contextmanager
def _readable(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except (*_FAULTS, TypeError) as error:  # pandas cannot read back the intervals it writes
        cause = str(error).partition("\n")[0]
        raise DataError(f"{path} cannot be read as {format}: {cause}") from None
