"""CSV and its relatives as a table, read as text. Types come later."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from torchlogit.errors import DataWarning, count, warn
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.layout import Layout, find_layout, long_cells
from torchlogit.sources.records import parse_records
from torchlogit.sources.table import STREAM_BYTES, Block, Table
from torchlogit.sources.text_files import TextFile, open_text, text_size

_BLOCK_CHARACTERS = 2**24  # enough to keep polars' threads busy, yet small beside memory


def read_delimited(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> Table:
    """`wanted` names find the header. A file with no header may lack the `optional` columns."""
    name = str(path)
    layout = find_layout(path, read, wanted, optional)
    size = text_size(path)
    step = _BLOCK_CHARACTERS
    if ranks.size > 1:
        step = min(step, size // ranks.size + 1)  # so that even a small file is shared

    def load() -> Iterator[Block]:
        for index, (line, text) in enumerate(_cut(path, read, layout, step)):
            if index % ranks.size == ranks.rank:
                frame, lines = parse_records(text, line, layout, name)
                yield _without_empty_rows(Block(frame, index, name, lines))

    streamed = size > STREAM_BYTES if read.stream is None else read.stream
    return Table(name, layout.names, load, read, streamed, ranks, typed=False)


def _cut(path: Path, read: ReadOptions, layout: Layout, size: int) -> Iterator[tuple[int, str]]:
    """Pieces of the file that end with a record, each with its first line number."""
    with open_text(path, read) as file:
        skipped = sum(1 for _ in itertools.islice(file.lines(), layout.skip))
        line = skipped + 1
        while text := file.piece(size):
            if not layout.quotes_are_closed(text):
                text += _rest_of_record(file, layout)
            yield line, text
            line += text.count("\n")


def _rest_of_record(file: TextFile, layout: Layout) -> str:
    """The lines that finish a record, when the text so far ends inside a quoted cell."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        yield layout.quote + "\n"  # puts the reader inside a quoted cell too
        for line in file.lines():
            taken.append(line)
            yield line

    with long_cells(), suppress(csv.Error):  # parsing the rows will name the fault
        next(layout.reader(lines()))
    return "".join(taken)


def _without_empty_rows(block: Block) -> Block:
    empty = pl.Series([True]).new_from_index(0, block.frame.height)
    for column in block.frame.columns:
        empty &= block.cells(column).str.strip_chars().fill_null("") == ""
        if not empty.any():
            return block
    skipped = np.asarray(block.numbers)[empty.to_numpy()]
    warn(
        DataWarning,
        f"{block.source}: skipped {count(len(skipped), 'empty row')}, from line {skipped[0]}.",
    )
    return block.filter(~empty.to_numpy())
