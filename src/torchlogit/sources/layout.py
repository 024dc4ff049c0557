"""How a delimited file is laid out: its separator, its quoting, and where its header is."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from torchlogit import limits
from torchlogit.errors import DataError, count
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.cells import fold
from torchlogit.sources.text_files import open_text

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t|"  # a tie goes to the earlier
_HEADER_LINES = 100  # searched for the header: titles and notes above it are far shorter
_RECORDS_COMPARED = 10  # a header is as wide as most of this many records, counted from itself
_LEAST_NAMES = 2  # a line with fewer filled cells may be a title

# Patterns for one cell, in which Q is the quotation mark and S the separator.
_CLOSED_CELL = r" *Q(?:[^Q]|QQ)*Q(?:[^QS\n][^S\n]*)?| *(?:[^Q S\n][^S\n]*)?"
_PLAIN_CELL = r"Q(?:[^Q\n]|QQ)*Q|[^QS\n]*"


@dataclass(frozen=True)
class Layout:
    separator: str
    quote: str  # empty if the file does not quote
    names: list[str]
    skip: int  # lines above the first row

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.separator != " ",
            strict=strict,
        )

    def quotes_are_closed(self, text: str) -> bool:
        """Whether `text` ends outside any quoted cell."""
        return self._every_cell_is(_CLOSED_CELL, text)

    def quotes_are_plain(self, text: str) -> bool:
        """Whether quotation marks only ever enclose whole cells, each on one line."""
        return self._every_cell_is(_PLAIN_CELL, text)

    def _every_cell_is(self, cell: str, text: str) -> bool:
        if not self.quote or self.quote not in text:
            return True
        pattern = rf"\A(?:(?:{cell})[S\n])*\z"
        for letter, character in (("Q", self.quote), ("S", self.separator)):
            pattern = pattern.replace(letter, rf"\x{ord(character):02x}")
        return pl.Series([text]).str.contains(pattern).item()  # in linear time, unlike `re`


@dataclass(frozen=True)
class _Candidate:
    """One of the first records, split by one separator, as a possible header."""

    separator: str
    cells: list[str]
    line: int  # on which it ends
    wanted_names: int  # how many of them it has
    regular: bool  # whether it is as wide as most records just below

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def merit(self) -> tuple[int, bool, int, int, int]:
        """What makes a header, the weightiest first."""
        more_than_a_title = min(self.filled, _LEAST_NAMES)
        return self.wanted_names, self.regular, more_than_a_title, -self.line, len(self.cells)


def find_layout(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str]
) -> Layout:
    """`wanted` names find the header. A file with no header may lack the `optional` columns."""
    keys = {fold(name, read.case_sensitive) for name in wanted}
    candidates = _candidates(path, read, keys)
    if not candidates:
        raise DataError(f"{path} is empty.")
    header = max(candidates, key=lambda candidate: candidate.merit)

    # With read.names, a record is a header only if it has every wanted name and comes first.
    has_every_name = bool(keys) and header.wanted_names == len(keys)
    comes_first = header.line == min(candidate.line for candidate in candidates)
    if read.names is None or (has_every_name and comes_first):
        _refuse_rows_above(header, candidates, path)
        names = [cell.strip() or f"(column {at})" for at, cell in enumerate(header.cells, 1)]
        return Layout(header.separator, read.quote, names, header.line)

    dispensable = {fold(name) for name in optional}
    required = [name for name in read.names if fold(name) not in dispensable]
    for names in (read.names, required):
        separator = _separator_giving(len(names), candidates)
        if separator is not None:
            return Layout(separator, read.quote, names, skip=0)
    raise DataError(
        f"{path} has {count(len(header.cells), 'column')}, but read.names has {len(read.names)}."
    )


def is_blank(cells: Iterable[str]) -> bool:
    return not any(cell.strip() for cell in cells)


@contextmanager
def long_cells() -> Iterator[None]:
    """Let the csv module read cells up to our own limit."""
    previous = csv.field_size_limit(limits.CELL_CHARACTERS)  # process-wide, so put it back
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _candidates(path: Path, read: ReadOptions, keys: set[str]) -> list[_Candidate]:
    with open_text(path, read) as file:
        lines = list(itertools.islice(file.lines(), _HEADER_LINES))
    candidates = []
    for separator in [read.separator] if read.separator else _SEPARATORS:
        records = _filled_records(Layout(separator, read.quote, [], skip=0), lines)
        widths = [len(cells) for _, cells in records]
        for at, (line, cells) in enumerate(records):
            names = {fold(cell, read.case_sensitive) for cell in cells}
            nearby = widths[at : at + _RECORDS_COMPARED]
            regular = nearby.count(len(cells)) > len(nearby) / 2
            candidates.append(_Candidate(separator, cells, line, len(keys & names), regular))
    return candidates


def _filled_records(layout: Layout, lines: list[str]) -> list[tuple[int, list[str]]]:
    """The records that are not blank, each with the line on which it ends."""
    reader = layout.reader(lines, strict=False)
    records = []
    with long_cells(), suppress(csv.Error):  # parsing the rows will name the fault
        for cells in reader:
            if not is_blank(cells):
                records.append((reader.line_num, cells))
    return records


def _refuse_rows_above(header: _Candidate, candidates: list[_Candidate], path: Path) -> None:
    """Titles above a header are skipped, but a full row means that this is no header."""
    full = max(_LEAST_NAMES, header.filled)
    for other in candidates:
        above = other.separator == header.separator and other.line < header.line
        if above and other.filled >= full:
            raise DataError(
                f"{path}: line {header.line} looks like the header, but line {other.line} above it "
                "looks like a row. Remove what is above the header or, if there is none, give "
                "read.names."
            )


def _separator_giving(width: int, candidates: list[_Candidate]) -> str | None:
    """The separator that splits the most records into `width` cells."""
    votes = Counter(each.separator for each in candidates if len(each.cells) == width)
    return max(votes, key=lambda separator: votes[separator], default=None)
