"""CSV and its relatives, read as text. Types come later."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from torchlogit import limits
from torchlogit.errors import DataError, DataWarning, count, warn
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.cells import fold
from torchlogit.sources.table import STREAM_BYTES, Block, Table
from torchlogit.sources.text_files import TextFile, open_text, text_size

_BLOCK_CHARACTERS = 2**24
_HEADER_LINES = 100
_QUOTE_ADVICE = "If the file does not quote its cells, set read.quote to none."


@dataclass(frozen=True)
class Layout:
    separator: str
    quote: str
    names: list[str]
    skip: int  # lines above the first row

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    def reader(self, lines: Any, *, strict: bool = True) -> Any:
        quoting: Any = {"quotechar": self.quote} if self.quote else {"quoting": csv.QUOTE_NONE}
        padded = self.separator != " "
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=padded, strict=strict, **quoting
        )

    def matches(self, text: str, cell: str) -> bool:
        """Whether `text` is all cells of a pattern in which Q is the quote and S the separator."""
        pattern = rf"\A(?:(?:{cell})[S\n])*\z"
        for letter, character in (("Q", self.quote), ("S", self.separator)):
            pattern = pattern.replace(letter, rf"\x{ord(character):02x}")
        return pl.Series([text]).str.contains(pattern).item()

    def quotes_are_closed(self, text: str) -> bool:
        cell = r" *Q(?:[^Q]|QQ)*Q(?:[^QS\n][^S\n]*)?| *(?:[^Q S\n][^S\n]*)?"
        return not self.quote or self.quote not in text or self.matches(text, cell)

    def quotes_are_plain(self, text: str) -> bool:
        cell = r"Q(?:[^Q\n]|QQ)*Q|[^QS\n]*"
        return not self.quote or self.quote not in text or self.matches(text, cell)


def read_delimited(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> Table:
    """`wanted` names find the header. A file with no header may lack the `optional` columns."""
    layout = _find_layout(path, read, wanted, optional)
    size = text_size(path)
    step = min(_BLOCK_CHARACTERS, size // ranks.size + 1) if ranks.size > 1 else _BLOCK_CHARACTERS

    def load() -> Iterator[Block]:
        for index, (line, text) in enumerate(_cut(path, read, layout, step)):
            if index % ranks.size == ranks.rank:
                block = Block(pl.DataFrame(), index, str(path), [])
                yield _without_empty_rows(_parse(block, text, line, layout))

    streamed = size > STREAM_BYTES if read.stream is None else read.stream
    return Table(str(path), layout.names, load, read, streamed, ranks, typed=False)


def _find_layout(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str]
) -> Layout:
    with open_text(path, read) as file:
        lines = list(itertools.islice(file.lines(), _HEADER_LINES))
    keys = {fold(name, read.case_sensitive) for name in wanted}
    candidates = []
    for separator in [read.separator] if read.separator else ",;\t|":
        layout = Layout(separator, read.quote, [], 0)
        records = _records(layout, lines)
        widths = [len(cells) for _, cells in records]
        for place, (line, cells) in enumerate(records):
            candidate = replace(layout, names=cells, skip=line)
            hits = len(keys & {fold(cell, read.case_sensitive) for cell in cells})
            below = widths[place : place + 10]
            regular = 2 * below.count(len(cells)) > len(below)
            rank = (hits, regular, min(candidate.filled, 2), -line, len(cells))
            candidates.append((rank, candidate))
    if not candidates:
        raise DataError(f"{path} is empty.")
    (hits, *_), layout = max(candidates, key=lambda candidate: candidate[0])
    # With read.names, a row is a header only if it has every wanted name and comes first.
    named = keys and hits == len(keys) and layout.skip == min(c.skip for _, c in candidates)
    if read.names is None or named:
        above = [
            c for _, c in candidates if c.separator == layout.separator and c.skip < layout.skip
        ]
        if full := [c.skip for c in above if c.filled >= max(2, layout.filled)]:
            raise DataError(
                f"{path}: line {layout.skip} looks like the header, but line {full[0]} above it "
                "looks like a row. Remove what is above the header or, if there is none, give "
                "read.names."
            )
        names = [name.strip() or f"(column {at})" for at, name in enumerate(layout.names, 1)]
        return replace(layout, names=names)
    absent = {fold(name) for name in optional}
    for names in (read.names, [name for name in read.names if fold(name) not in absent]):
        votes = Counter(c.separator for _, c in candidates if len(c.names) == len(names))
        for separator, _ in votes.most_common(1):
            return Layout(separator, read.quote, names, 0)
    raise DataError(
        f"{path} has {count(len(layout.names), 'column')}, but read.names has {len(read.names)}."
    )


def _records(layout: Layout, lines: list[str]) -> list[tuple[int, list[str]]]:
    """The first records that are not blank, each with the line on which it ends."""
    reader, records = layout.reader(lines, strict=False), []
    with _long_cells(), suppress(csv.Error):  # parsing the rows will name the fault
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((reader.line_num, cells))
    return records


def _cut(path: Path, read: ReadOptions, layout: Layout, size: int) -> Iterator[tuple[int, str]]:
    """Pieces of the file that end with a record, each with its first line number."""
    with open_text(path, read) as file:
        line = 1 + sum(1 for _ in itertools.islice(file.lines(), layout.skip))
        while text := file.piece(size):
            if not layout.quotes_are_closed(text):
                text += _rest_of_record(file, layout)
            yield line, text
            line += text.count("\n")


def _rest_of_record(file: TextFile, layout: Layout) -> str:
    """The lines that finish a record, when the text so far ends inside a quoted cell."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        yield layout.quote + "\n"
        for line in file.lines():
            taken.append(line)
            yield line

    with _long_cells(), suppress(csv.Error):  # parsing the rows will name the fault
        next(layout.reader(lines()))
    return "".join(taken)


def _parse(block: Block, text: str, line: int, layout: Layout) -> Block:
    text = text.rstrip("\n") + "\n"
    frame = _parse_regular(text, layout) if layout.quotes_are_plain(text) else None
    if frame is not None:
        return replace(block, frame=frame, numbers=range(line, line + frame.height))
    rows, numbers = _parse_any(text, line, layout, block.source)
    schema = dict.fromkeys(layout.names, pl.String)
    frame = pl.DataFrame(rows, schema=schema, orient="row")
    return replace(block, frame=frame, numbers=np.array(numbers, dtype=np.int64))


def _parse_regular(text: str, layout: Layout) -> pl.DataFrame | None:
    """The fast way, for one full record on each line. None if the text is anything else."""
    try:
        frame = pl.read_csv(
            text.encode(),
            has_header=False,
            separator=layout.separator,
            quote_char=layout.quote or None,
            infer_schema=False,
        )
    except pl.exceptions.PolarsError:
        return None
    if frame.width != len(layout.names) or frame.height != text.count("\n"):
        return None
    longest = frame.select(pl.max_horizontal(pl.all().str.len_bytes().max())).item() or 0
    if longest > limits.CELL_CHARACTERS:
        return None
    # polars refuses a long row but pads a short one, which only a count of separators shows.
    if frame.to_series(-1).has_nulls():
        inside = frame.select(pl.all().str.count_matches(layout.separator, literal=True).sum())
        if text.count(layout.separator) - sum(inside.row(0)) != frame.height * (frame.width - 1):
            return None
    frame.columns = layout.names
    return frame


def _parse_any(text: str, first: int, layout: Layout, source: str) -> tuple[list[Any], list[int]]:
    reader, width = layout.reader(io.StringIO(text)), len(layout.names)
    rows, numbers, line, merged = [], [], first, None
    with _long_cells():
        try:
            for cells in reader:
                last = first + reader.line_num - 1
                if len(cells) != width and any(cell.strip() for cell in cells):
                    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                        raise DataError(
                            f"{source}, line {line}: {count(len(cells), 'cell')}, but there are "
                            f"{count(width, 'column')}. Correct the line, or set read.separator "
                            "or read.quote."
                        )
                    cells = cells[:width]
                if last > line and any("\n" in c and layout.separator in c for c in cells):
                    merged = merged or f"lines {line} to {last}"
                if len(cells) == width or width == 1:
                    rows.append(cells or [""])
                    numbers.append(line)
                line = last + 1
        except csv.Error as error:
            if "field limit" in str(error):
                cause = f"a cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters"
            else:
                cause = "a quotation mark opens a cell but does not end it"
            raise DataError(f"{source}, line {line}: {cause}. {_QUOTE_ADVICE}") from None
    if merged:
        warn(DataWarning, f"{source}: quotation marks join {merged} into one row. {_QUOTE_ADVICE}")
    return rows, numbers


def _without_empty_rows(block: Block) -> Block:
    empty = pl.Series([True]).new_from_index(0, block.frame.height)
    for cells in map(block.cells, block.frame.columns):
        empty &= cells.str.strip_chars().fill_null("") == ""
        if not empty.any():
            return block
    numbers, gone = np.asarray(block.numbers), empty.to_numpy()
    warn(
        DataWarning,
        f"{block.source}: skipped {count(gone.sum(), 'empty row')}, from line {numbers[gone][0]}.",
    )
    return replace(block, frame=block.frame.filter(~empty), numbers=numbers[~gone])


@contextmanager
def _long_cells() -> Iterator[None]:
    previous = csv.field_size_limit(limits.CELL_CHARACTERS)  # process-wide, so put it back
    try:
        yield
    finally:
        csv.field_size_limit(previous)
