"""Parquet and Arrow files as tables.

pyarrow reads both, because polars' own readers can end the process on a damaged file.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import parquet

from torchlogit.data.sources import arrow_types, partitions
from torchlogit.data.sources.data_file import DataFile
from torchlogit.data.sources.frames import block_rows, enum_orders, split_rows
from torchlogit.data.sources.table import STREAM_BYTES, Block, Table, unique_names
from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

_BLOCK_CELLS = 2**21  # bounds the memory of a streamed pass
_ARROW = b"ARROW1"
_BYTES_PER_CELL = 4  # a guess at a file's size once it is read
_BUFFER_BYTES = 2**16  # for each column, so that a large row group is never held whole
_FAULTS = (
    *(pa.ArrowException, OSError, UnicodeError, OverflowError),
    *(pl.exceptions.PolarsError, pl.exceptions.PanicException),
    TypeError,  # pandas cannot read back the intervals that it writes
)


class _Stored(NamedTuple):
    """What one file holds. Its rows are in groups, which can be read apart."""

    sizes: list[int]  # of the groups
    batches: Callable[[range], Iterable[pa.RecordBatch]]  # of some groups, in order
    schema: pa.Schema
    orders: dict[str, list[Any]]


@dataclass(frozen=True, eq=False)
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
            own = stored.schema.names
        added = {name: value for name, value in added.items() if name not in own}
        return cls(path, format, stored, added)

    @property
    def columns(self) -> list[str]:
        return [*unique_names(self.stored.schema.names), *self.added]

    @property
    def height(self) -> int:
        return sum(self.stored.sizes)

    @property
    def indexes(self) -> set[str]:
        return arrow_types.stored_indexes(self.stored.schema)

    def blocks(self, wanted: dict[int, range]) -> Iterator[Block]:
        """`wanted` has the rows of each block, by its index. They follow one another."""
        with _readable(self.path, self.format):
            for index, table in zip(wanted, _tables(self.stored, [*wanted.values()]), strict=True):
                table.validate(full=True)  # Arrow trusts a file's offsets, and may crash on them
                frame = arrow_types.with_plain_types(arrow_types.as_frame(table))
                numbers = range(wanted[index].start + 1, wanted[index].stop + 1)
                yield Block(frame.with_columns(**self.added), index, str(self.path), numbers, "row")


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
        for part, indices in groupby(ranks.share(len(slices)), lambda index: slices[index][0]):
            yield from part.blocks({index: slices[index][1] for index in indices})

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
    def opened() -> parquet.ParquetFile:
        return parquet.ParquetFile(
            path,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Spark's 9999-12-31 would overflow nanoseconds
        )

    def batches(groups: range) -> Iterator[pa.RecordBatch]:
        with opened() as file:
            yield from file.iter_batches(block_rows(_BLOCK_CELLS, len(schema)), list(groups))

    with opened() as file:
        schema = file.schema_arrow
        sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
        if min(sizes, default=0) < 0 or sum(sizes) != file.metadata.num_rows:
            raise pa.ArrowInvalid("its counts of rows disagree.")
        orders = {}
        if sizes and (ordered := arrow_types.ordered_columns(schema)):
            orders = arrow_types.declared_orders(file.read_row_group(0, ordered))
    return _Stored(sizes, batches, schema, orders | _enum_orders(schema))


def _enum_orders(schema: pa.Schema) -> dict[str, list[Any]]:
    """polars notes the levels of an Enum beside its column, as Parquet keeps only those in use."""
    noted = [each for each in schema if each.metadata and pa.types.is_dictionary(each.type)]
    return enum_orders(pl.Schema(pa.schema(noted)))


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
    sizes = [len(batch(at)) for at in range(number)]
    orders = arrow_types.declared_orders(batch(0)) if number else {}
    return _Stored(sizes, lambda groups: map(batch, groups), schema, orders)


def _tables(stored: _Stored, wanted: list[range]) -> Iterator[pa.Table]:
    """The rows of each range, from one pass over the groups that hold them."""
    starts = np.cumsum([0, *stored.sizes])
    first, last = (starts.searchsorted([wanted[0][0], wanted[-1][-1]], "right") - 1).tolist()
    batches = iter(stored.batches(range(first, last + 1)))
    held: list[pa.RecordBatch] = []
    end = int(starts[first])  # of the rows that have been read
    for rows in wanted:
        while end < rows.stop:
            if (batch := next(batches, None)) is None:
                raise pa.ArrowInvalid("it holds fewer rows than it declares.")
            held = [*held, batch] if end > rows.start else [batch]
            end += len(batch)
        table = pa.Table.from_batches(held)
        table = table.slice(len(table) - (end - rows.start))
        yield table.slice(0, len(rows))
        held = table.slice(len(rows)).to_batches()


@contextmanager
def _readable(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{path} cannot be read as {format}: {cause}") from None
