"""Splitting delimited text into cells: by polars where the text is regular, else by `csv`."""

import csv
import io
from collections.abc import Iterator

import numpy as np
import polars as pl

from torchlogit import limits
from torchlogit.data.sources.header import is_blank
from torchlogit.data.sources.layout import Layout, long_cells
from torchlogit.errors import DataError, DataWarning, count, warn

_QUOTE_ADVICE = "If the file does not quote its cells, set read.quote to none."


def parse_records(
    text: str, first_line: int, layout: Layout, source: str, *, plain: bool
) -> tuple[pl.DataFrame, range | np.ndarray]:
    """The cells as text, and the line on which each row starts.

    `plain` says that the text's quotes are already known to be so.
    """
    if len(layout.names) > 1:  # so that a skipped line under the header keeps the fast way open
        first_line += len(text) - len(text := text.lstrip("\n"))
    text = layout.tidied(text).rstrip("\n") + "\n"
    frame = _parse_regular(text, layout) if plain or layout.quotes_are_plain(text) else None
    if frame is not None:
        return frame, range(first_line, first_line + frame.height)
    rows, lines = _parse_irregular(text, first_line, layout, source)
    frame = pl.DataFrame(rows, schema=dict.fromkeys(layout.names, pl.String), orient="row")
    return frame, np.array(lines, dtype=np.int64)


def _parse_regular(text: str, layout: Layout) -> pl.DataFrame | None:
    """The fast way, for one full record on each line. None if the text is anything else."""
    # polars makes a column for each cell of the first line, however many there are.
    if text.count(layout.separator, 0, text.index("\n")) > limits.COLUMNS:
        return None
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
    if _has_long_cell(frame, text) or _has_short_rows(frame, text, layout.separator):
        return None
    frame.columns = layout.names
    return frame


def _has_long_cell(frame: pl.DataFrame, text: str) -> bool:
    """A line over the limit covers one of these windows, so most texts need no closer look."""
    window = limits.CELL_CHARACTERS // 2
    if all(text.find("\n", at, at + window) >= 0 for at in range(0, len(text), window)):
        return False
    longest = frame.select(pl.max_horizontal(pl.all().str.len_bytes().max())).item() or 0
    return longest > limits.CELL_CHARACTERS


def _has_short_rows(frame: pl.DataFrame, text: str, separator: str) -> bool:
    """polars refuses a long row but pads a short one, which only a count of separators shows."""
    if not frame.to_series(-1).has_nulls():
        return False
    within_cells = frame.select(pl.all().str.count_matches(separator, literal=True).sum())
    between_cells = text.count(separator) - sum(within_cells.row(0))
    return between_cells != frame.height * (frame.width - 1)


def _parse_irregular(
    text: str, first_line: int, layout: Layout, source: str
) -> tuple[list[list[str]], list[int]]:
    """The slow way, which takes blank lines and cells of several lines, and names any fault."""
    width = len(layout.names)
    rows: list[list[str]] = []
    lines: list[int] = []
    merged = None  # the first lines that a stray quotation mark may have joined
    with long_cells():
        for line, last_line, cells in _numbered_records(text, first_line, layout, source):
            if len(cells) != width:
                cells = _fitted(cells, width, source, line)
            if merged is None and last_line > line and _may_hold_rows(cells, layout):
                merged = f"lines {line} to {last_line}"
            if cells:
                rows.append(cells)
                lines.append(line)
    if merged:
        warn(DataWarning, f"{source}: quotation marks join {merged} into one row. {_QUOTE_ADVICE}")
    return rows, lines


def _numbered_records(
    text: str, first_line: int, layout: Layout, source: str
) -> Iterator[tuple[int, int, list[str]]]:
    """Each record's first line, last line and cells."""
    reader = layout.reader(io.StringIO(text))
    line = first_line
    try:
        for cells in reader:
            next_line = first_line + reader.line_num
            yield line, next_line - 1, cells
            line = next_line
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters"
        else:
            cause = "a quotation mark opens a cell but does not end it"
        raise DataError(f"{source}, line {line}: {cause}. {_QUOTE_ADVICE}") from None


def _fitted(cells: list[str], width: int, source: str, line: int) -> list[str]:
    """A record of the wrong width as a row, or as no cells if it is a blank line to skip."""
    if is_blank(cells):
        return [""] if width == 1 else []  # in a lone column, a blank line is an empty cell
    if len(cells) > width and is_blank(cells[width:]):
        return cells[:width]
    raise DataError(
        f"{source}, line {line}: {count(len(cells), 'cell')}, but there are "
        f"{count(width, 'column')}. Correct the line, or set read.separator or read.quote."
    )


def _may_hold_rows(cells: list[str], layout: Layout) -> bool:
    return any("\n" in cell and layout.separator in cell for cell in cells)
