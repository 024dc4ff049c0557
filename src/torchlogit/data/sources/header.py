"""Which of a file's first records is the header, and what the columns are called."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchlogit.data.sources.cells import fold
from torchlogit.data.sources.table import ROW_NAMES, unique_names
from torchlogit.errors import DataError

HEADER_LINES = 100  # searched for the header: titles and notes above it are far shorter
_RECORDS_COMPARED = 10  # a header is as wide as most of this many records, counted from itself
_LEAST_NAMES = 2  # a line with fewer filled cells may be a title
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,]*\s*")

Record = tuple[int, list[str]]  # the line on which it ends, and its cells


@dataclass(frozen=True)
class Candidate:
    """One of the first records, as a possible header."""

    cells: list[str]
    line: int
    wanted_names: int  # how many of them it has
    regular: bool  # whether it is as wide as most records just below
    row_names: bool  # whether those instead start with a name of their own, as R writes them

    @cached_property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @cached_property
    def numeric(self) -> set[int]:
        """The places of the cells that look like numbers."""
        return {at for at, cell in enumerate(self.cells) if _NUMBER.fullmatch(cell)}

    def is_as_full_as(self, header: "Candidate") -> bool:
        return self.filled >= max(_LEAST_NAMES, header.filled)

    @property
    def merit(self) -> tuple[int, bool, int]:
        """What makes a header, the weightiest first."""
        more_than_a_title = min(self.filled, _LEAST_NAMES)
        return self.wanted_names, self.regular or self.row_names, more_than_a_title

    def names(self) -> list[str]:
        names = unique_names([cell.strip() for cell in self.cells])
        return unique_names([ROW_NAMES, *names]) if self.row_names else names


def candidates(
    records: Sequence[Record], wanted: Sequence[str], case_sensitive: bool
) -> list[Candidate]:
    """Of records that are not blank."""
    keys = {fold(name, case_sensitive) for name in wanted}
    found = []
    for at, (line, cells) in enumerate(records):
        names = {fold(cell, case_sensitive) for cell in set(cells)}
        nearby = [other for _, other in records[at : at + _RECORDS_COMPARED]]
        alike = sum(len(other) == len(cells) for other in nearby)
        has_all = bool(keys) and keys <= names  # a title can be one cell short too
        row_names = has_all and _have_row_names(nearby[1:], cells)
        found.append(Candidate(cells, line, len(keys & names), 2 * alike > len(nearby), row_names))
    return found


def numbered_names(width: int) -> list[str]:
    return [f"c{at}" for at in range(1, width + 1)]


def name_lists(names: list[str], optional: Sequence[str]) -> list[list[str]]:
    """What a file with no header may hold: every column, or all but the `optional` ones."""
    dispensable = {fold(name) for name in optional}
    return [names, [name for name in names if fold(name) not in dispensable]]


def is_blank(cells: Iterable[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def refuse_rows_above(header: Candidate, others: Sequence[Candidate], source: str) -> None:
    """Titles and comments above a header are skipped, but a row means that this is no header."""
    below = [each for each in others if each.line > header.line][:_RECORDS_COMPARED]
    numeric = {at for each in below for at in each.numeric} - header.numeric
    for other in others:
        if other.line >= header.line or other.cells[0].startswith("#"):
            continue
        alike = len(other.cells) == len(header.cells) + header.row_names
        has_numbers = other.numeric & numeric if alike else len(other.numeric) > 1
        if other.is_as_full_as(header) and (has_numbers or not numeric):
            raise DataError(
                f"{source}: line {header.line} looks like the header, but line {other.line} above "
                "it looks like a row. Skip what is above the header with read.skip or, if there is "
                "no header, give read.names or set read.header to false."
            )


def _have_row_names(rows: Sequence[list[str]], header: list[str]) -> bool:
    """Whether each row has one more cell than the header, and starts with a different one."""
    one_more = all(len(row) == len(header) + 1 for row in rows)
    only_trailing = is_blank(row[-1] for row in rows)
    all_differ = len({row[0] for row in rows}) == len(rows)
    header_again = any(set(header) <= set(row) for row in rows)  # then this was a title
    return one_more and all_differ and not (only_trailing or header_again)
