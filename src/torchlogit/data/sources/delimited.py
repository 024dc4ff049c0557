"""CSV and its relatives as a table, read as text. Types come later."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from torchlogit.data.sources.data_file import DataFile
from torchlogit.data.sources.layout import Layout, find_layout, long_cells
from torchlogit.data.sources.records import parse_records
from torchlogit.data.sources.stray_rows import without_stray_rows
from torchlogit.data.sources.table import ROW_NAMES, STREAM_BYTES, STREAM_CELLS, Block, Table
from torchlogit.data.sources.text_files import TextFile, open_text
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

_BLOCK_CHARACTERS = 2**24  # enough to keep polars' threads busy, yet small beside memory
_BLOCK_CELLS = 2**22  # a cell takes 16 bytes once parsed, however short it is
_SAMPLE_CHARACTERS = 2**18  # from which the number of cells is estimated


def read_delimited(
    file: DataFile, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> Table:
    """`wanted` names find the header. A file with no header may lack the `optional` columns."""
    layout = find_layout(file, read, wanted, optional)
    size = file.size
    cell_bytes = _bytes_per_cell(file, read, layout)
    step = min(_BLOCK_CHARACTERS, int(_BLOCK_CELLS * cell_bytes))
    whole = size < step
    if ranks.size > 1:
        step = min(step, size // ranks.size + 1)  # so that even a small file is shared

    def load() -> Iterator[Block]:
        for index, (line, text, plain) in enumerate(_cut(file, read, layout, step)):
            if index % ranks.size == ranks.rank:
                frame, lines = parse_records(text, line, layout, file.name, plain=plain)
                block = Block(frame, index, file.name, lines)
                yield without_stray_rows(block, has_header=layout.skip > 0, whole=whole)

    large = size > STREAM_BYTES or size / cell_bytes > STREAM_CELLS
    streamed = large if read.stream is None else read.stream
    found = replace(read, separator=layout.separator)
    if not read.header and read.names is None:
        found = replace(found, names=layout.names)
    indexes = {ROW_NAMES} & {*layout.names}
    return Table(file.name, layout.names, load, found, streamed, ranks, False, indexes=indexes)


def _bytes_per_cell(file: DataFile, read: ReadOptions, layout: Layout) -> float:
    with open_text(file, read) as text:
        start = text.piece(_SAMPLE_CHARACTERS)
    return max(1, len(start) / (start.count("\n") * len(layout.names)))


def _cut(
    data: DataFile, read: ReadOptions, layout: Layout, size: int
) -> Iterator[tuple[int, str, bool]]:
    """Pieces of the file that end with a record, each with its first line number.

    The last part says whether a piece's quotes are known to be plain, which spares a second look.
    """
    with open_text(data, read) as file:
        skipped = sum(1 for _ in itertools.islice(file.lines(), layout.skip))
        line = skipped + 1
        while text := file.piece(size):
            plain = layout.quotes_are_plain(text)
            if not (plain or layout.quotes_are_closed(text)):
                text += _rest_of_record(file, layout)
            yield line, text, plain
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
