"""How a delimited file is laid out: its separator, its quoting, and where its header is."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl

from torchlogit import limits
from torchlogit.data.sources import formats
from torchlogit.data.sources.cells import fold
from torchlogit.data.sources.data_file import DataFile
from torchlogit.data.sources.header import (
    HEADER_LINES,
    Candidate,
    Record,
    candidates,
    is_blank,
    name_lists,
    numbered_names,
    refuse_rows_above,
)
from torchlogit.data.sources.table import unique_names
from torchlogit.data.sources.text_files import open_text
from torchlogit.errors import DataError, count
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.process import shared

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t| "  # a tie goes to the earlier
_HEADER_CHARACTERS = 2**20  # of long lines, no more are searched for the header,
_FEWEST_LINES = 6  # as long as there are this many

# Patterns for one cell, in which Q is the quotation mark and S the separator.
_CLOSED_CELL = r" *Q(?:[^Q]|QQ)*Q(?:[^QS\n][^S\n]*)?| *(?:[^Q S\n][^S\n]*)?"
_PLAIN_CELL = r"Q(?:[^Q\n]|QQ)*Q|[^QS\n]*"


@dataclass(frozen=True)
class Layout:
    separator: str
    quote: str  # empty if the file does not quote
    aligned: bool = False  # whether a run of spaces is one separator
    names: list[str] = field(default_factory=list)
    skip: int = 0  # lines above the first row

    def tidied(self, text: str) -> str:
        """With one separator between cells, and none at the ends of a line."""
        if not self.aligned or not ("  " in text or " \n" in text or "\n " in "\n" + text):
            return text
        quoted = f"{self.quote}[^{self.quote}]*{self.quote}" if self.quote else r"\z"
        spare = rf"(?m)^ +| +$|({quoted})|( ) +"
        return pl.Series([text]).str.replace_all(spare, "${1}${2}").item()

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
class _Split:
    """The first records under one separator, and the best header among them."""

    layout: Layout  # as yet with no names
    candidates: list[Candidate]

    @cached_property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda each: (each.merit, -each.line))

    @property
    def merit(self) -> tuple[object, ...]:
        # Spaces also pad cells and separate words, so any other separator that fits comes first.
        return self.best.merit, self.layout.separator != " ", -self.best.line, len(self.best.cells)

    @property
    def is_table(self) -> bool:
        """Sentences split at their spaces are not."""
        return self.best.filled > 1 and (self.best.regular or self.best.row_names)


def find_layout(
    file: DataFile, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str]
) -> Layout:
    """`wanted` names find the header. A file with no header may lack the `optional` columns."""
    splits = _splits(file, read, wanted)
    split = max(splits, key=lambda each: each.merit)
    best, names = split.best, read.names
    if names is None and not read.header:
        return replace(split.layout, names=numbered_names(len(best.cells)))

    # With read.names, a record is a header only if it has every wanted name and comes first.
    has_every_name = best.wanted_names == len({fold(name, read.case_sensitive) for name in wanted})
    comes_first = best is split.candidates[0]
    if names is None or (wanted and has_every_name and comes_first):
        refuse_rows_above(best, split.candidates, file.name)
        return replace(split.layout, names=best.names(), skip=best.line)

    for offered in name_lists(names, optional):
        votes = [sum(len(c.cells) == len(offered) for c in each.candidates) for each in splits]
        if any(votes):
            return replace(splits[votes.index(max(votes))].layout, names=unique_names(offered))
    raise DataError(
        f"{file.name} has {count(len(best.cells), 'column')}, but read.names has {len(names)}."
    )


@shared
@contextmanager
def long_cells() -> Iterator[None]:
    """Let the csv module read cells up to our own limit."""
    previous = csv.field_size_limit(limits.CELL_CHARACTERS)  # process-wide, so put it back
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _splits(file: DataFile, read: ReadOptions, wanted: Sequence[str]) -> list[_Split]:
    lines = _first_lines(file, read)
    separators = read.separator or _SEPARATORS
    layouts = [Layout(separator, read.quote, aligned=separator == " ") for separator in separators]
    if read.separator == " ":  # where two spaces may also enclose an empty cell
        layouts.insert(0, Layout(" ", read.quote))
    splits = []
    for layout in layouts:
        records = _filled_records(layout, lines, file.name)
        split = _Split(layout, candidates(records, wanted, read.case_sensitive))
        if records and (split.is_table or read.separator or not layout.aligned):
            splits.append(split)
    if not splits:
        raise DataError(f"{file.name} is empty.")
    return splits


def _first_lines(file: DataFile, read: ReadOptions) -> list[str]:
    with file.open() as stream:
        formats.require_delimited(stream.read(formats.SIGNATURE_BYTES), file.name)
    lines = []
    size = 0
    with open_text(file, read) as text:
        for line in itertools.islice(text.lines(), HEADER_LINES + len(read.skip or ())):
            lines.append(line)
            size += len(line)
            if size > _HEADER_CHARACTERS and len(lines) >= _FEWEST_LINES:
                break
    return lines


def _filled_records(layout: Layout, lines: list[str], source: str) -> list[Record]:
    """The records that are not blank, each with the line on which it ends."""
    reader = layout.reader(map(layout.tidied, lines), strict=False)
    records: list[Record] = []
    with long_cells(), suppress(csv.Error):  # parsing the rows will name the fault
        for cells in reader:
            if len(cells) > limits.COLUMNS and not layout.aligned:
                raise DataError(
                    f"{source}, line {reader.line_num} has {len(cells):,} columns; "
                    f"the limit is {limits.COLUMNS:,}."
                )
            if layout.aligned and cells[:1] == ["#"] and not records:  # as NumPy writes a header
                cells = cells[1:]
            if not is_blank(cells):
                records.append((reader.line_num, cells))
    return records
