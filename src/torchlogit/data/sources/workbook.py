"""A sheet of a workbook as a table. The cells come with their own types, from calamine."""

import datetime
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import polars as pl
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from torchlogit.data.sources import header, sheet_xml
from torchlogit.data.sources.cells import MISSING, fold, unambiguous
from torchlogit.data.sources.data_file import UNPACKING_FAULTS, DataFile
from torchlogit.data.sources.frames import frame_table
from torchlogit.data.sources.stray_rows import without_stray_rows
from torchlogit.data.sources.table import Block, Table, unique_names
from torchlogit.errors import DataError, listing, quote, suggest
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

Cell: TypeAlias = (
    float | str | bool | datetime.date | datetime.time | datetime.timedelta | CellError | None
)
Area: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # its first and last row and column

_DATE_IN_NUMBERS = re.compile(r"\s*[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2}")
_MONTHS = 12
_NEARLY_ALL = 0.8  # of the dates; by chance, two in five are on a day that could be a month
_KINDS: dict[type, str] = {
    **dict.fromkeys((int, float), "a number"),
    **dict.fromkeys((datetime.date, datetime.datetime), "a date"),
    **dict.fromkeys((datetime.time, datetime.timedelta), "a time"),
}
_DAY_ZERO = datetime.datetime(1899, 12, 31)
_FAULTS = (*UNPACKING_FAULTS, UnicodeError, SyntaxError, OverflowError, CalamineError)


@dataclass(frozen=True)
class _Sheet:
    name: str
    rows: list[list[Cell]]  # from the sheet's first row and column, so that they keep their numbers
    first_column: int  # that has a value, from 0
    merged: list[Area]
    candidates: list[header.Candidate]

    @property
    def best(self) -> header.Candidate:
        return max(self.candidates, key=lambda each: (each.merit, -each.line))

    @property
    def merit(self) -> tuple[int, bool]:
        """A codebook has the columns' names too, but under rows of its own."""
        best = self.best
        above = (each for each in self.candidates if each.line < best.line)
        return best.wanted_names, not any(each.is_as_full_as(best) for each in above)


def read_workbook(
    file: DataFile, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> Table:
    """`wanted` names find the sheet and its header. With none, `optional` columns may be absent."""
    with _readable(file):
        sheet_xml.check_size(file)
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = _chosen_sheet(book, file.name, read, wanted)
        unsaved = sheet_xml.unsaved_formulas(file, sheet.name)

    best, names = sheet.best, read.names
    has_header = read.header if names is None else best.wanted_names >= len(set(wanted)) > 0
    first, width = sheet.first_column, len(best.cells)
    if has_header:
        header.refuse_rows_above(best, sheet.candidates, file.name)
        names = best.names()
    elif names is None:
        names = header.numbered_names(width)
        read = replace(read, names=names)
    else:
        offered = header.name_lists(names, optional)
        names = next((each for each in offered if len(each) == width), names)
    if len(names) != width:
        raise DataError(f"{file.name} has {width:,} columns, but read.names has {len(names):,}.")

    above = best.line if has_header else sheet.candidates[0].line - 1
    _fill(sheet.rows, [area for area in sheet.merged if area[0][0] >= above])
    skipped = set(read.skip or ())
    numbers = [at for at in range(above + 1, len(sheet.rows) + 1) if at not in skipped]
    by_column = list(zip(*(sheet.rows[at - 1] for at in numbers), strict=True))[first:]
    cells = dict(zip(unique_names(names), by_column or [()] * width, strict=True))
    frame = pl.DataFrame({name: _column(own, read) for name, own in cells.items()})
    block = Block(frame, 0, file.name, numbers, "row")

    table = frame_table(without_stray_rows(block, has_header=has_header, whole=True), read, ranks)
    for place, (name, own) in enumerate(cells.items(), first + 1):
        if rows := [row for row in unsaved.get(place, ()) if row > above and row not in skipped]:
            table.faults[name] = (
                f"{file.name}, row {rows[0]}, column {quote(name)} has a formula with no saved "
                "value. Open the workbook in a spreadsheet program, and save it again."
            )
        elif frame[name].dtype == pl.String and (fault := _fault(own, read)):
            table.faults[name] = f"{block.place(fault[0], name)}: {fault[1]}"
    return replace(table, typed=False)


def _chosen_sheet(
    book: CalamineWorkbook, source: str, read: ReadOptions, wanted: Sequence[str]
) -> _Sheet:
    """Return the one that `read.sheet` names, or else the only visible one with the columns."""
    listed = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = [each.name for each in listed if each.visible == SheetVisibleEnum.Visible]
    if read.sheet is not None:
        names = [each.name for each in listed if fold(each.name) == fold(read.sheet)]
        if not names:
            hint = suggest(read.sheet, book.sheet_names)
            raise DataError(f"{source} has no sheet {quote(read.sheet)} (read.sheet). {hint}")
    sheets = [_sheet(book, name, read, wanted) for name in names]
    sheets = [sheet for sheet in sheets if sheet.candidates]
    if not sheets:
        advice = " To read a hidden sheet, name it in read.sheet." * (len(names) < len(listed))
        raise DataError(f"{source} is empty.{'' if read.sheet else advice}")
    most = max(sheet.merit for sheet in sheets)
    fitting = [sheet for sheet in sheets if sheet.merit == most]
    if len(fitting) > 1:
        raise DataError(
            f"{source} has the sheets {listing(each.name for each in fitting)}. "
            "Choose one with read.sheet."
        )
    return fitting[0]


def _sheet(book: CalamineWorkbook, name: str, read: ReadOptions, wanted: Sequence[str]) -> _Sheet:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # as in .ods
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    rows: list[list[Cell]] = sheet.to_python(
        skip_empty_area=False, preserve_errors=True, empty_as_none=True
    )
    skipped, first = set(read.skip or ()), sheet.start[1] if sheet.start else 0
    # One that spans the whole table is a title or a note, and stays one cell.
    merged = [(a, b) for a, b in merged if a[1] == b[1] or a[1] > first or b[1] < sheet.total_width]
    _fill(rows, [(a, (b[0], a[1])) for a, b in merged])  # only downward, until the header is known
    kept = ((line, row) for line, row in enumerate(rows, 1) if line not in skipped)
    records = [
        (
            line,
            [
                f"{cell:.15g}" if type(cell) is float else _text(cell, read) or ""
                for cell in row[first:]
            ],
        )
        for line, row in itertools.islice(kept, header.HEADER_LINES)
    ]
    records = [(line, cells) for line, cells in records if not header.is_blank(cells)]
    return _Sheet(
        name, rows, first, merged, header.candidates(records, wanted, read.case_sensitive)
    )


def _fill(rows: list[list[Cell]], areas: list[Area]) -> None:
    """Give each area the value of its first cell, as far as the sheet has cells."""
    for (top, left), (bottom, right) in areas:
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = rows[top][left : left + 1] * len(row[left : right + 1])


def _column(cells: Sequence[Any], read: ReadOptions) -> pl.Series:
    """Return cells of one type as that type, and any others as the text that a CSV would have."""
    types = set(map(type, cells)) - {type(None)}
    if types <= {int, float}:
        numbers = pl.Series(cells, dtype=pl.Float64, strict=False)
        wholes = numbers.cast(pl.Int64, strict=False)
        return wholes if wholes.eq_missing(numbers).all() else numbers
    if types in ({str}, {bool}):
        return pl.Series(cells)
    if types <= {datetime.date, datetime.datetime}:
        return pl.Series(cells, dtype=pl.Datetime, strict=False)
    if datetime.time in types:  # of which one past 24 hours is shown as a date in the first weeks
        cells = [_as_duration(cell) for cell in cells]
    return pl.Series([_text(cell, read) for cell in cells], dtype=pl.String)


def _as_duration(cell: Cell) -> Cell:
    if not isinstance(cell, datetime.date) or cell.year != _DAY_ZERO.year + 1:
        return cell
    return datetime.datetime.fromisoformat(cell.isoformat()) - _DAY_ZERO


def _text(cell: Cell, read: ReadOptions) -> str | None:
    """A time of day and a duration are seconds. A number has the decimal mark of the texts."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, bool | datetime.date):
        return str(cell)
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
    number = cell.total_seconds() if isinstance(cell, datetime.timedelta) else float(cell)
    return unambiguous(number).removesuffix(".0").replace(".", read.decimal or ".")


def _fault(cells: Sequence[Cell], read: ReadOptions) -> tuple[int, str] | None:
    """Return the place of the first cell that spoils a column of mixed types, and the reason."""
    missing = MISSING | {fold(mark) for mark in read.missing or ()}
    days = [cell.day for cell in cells if isinstance(cell, datetime.date)]
    # A program that expects the month first makes dates only of the texts that it can so misread.
    all_swappable = sum(day <= _MONTHS for day in days) > _NEARLY_ALL * len(days)
    has_times = any(isinstance(cell, datetime.time) for cell in cells)
    kinds = [_KINDS.get(type(_as_duration(cell) if has_times else cell)) for cell in cells]
    usual = next(iter(Counter(filter(None, kinds)).most_common()), (None,))[0]
    for at, cell in enumerate(cells):
        if isinstance(cell, CellError) and fold(cell.value) not in missing:
            return at, f"{cell.value} is an error. Correct it, or add it to read.missing."
        if kinds[at] not in (None, usual):
            return (
                at,
                f"{cell} is {kinds[at]}, where the usual cell is {usual}. Give them one format.",
            )
        if all_swappable and isinstance(cell, str) and _DATE_IN_NUMBERS.match(cell):
            return at, (
                f"{quote(cell)} is text, among dates that may have had their days and months "
                "swapped on import. Import the column again, as text."
            )
    return None


@contextmanager
def _readable(file: DataFile) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in Rust is no `Exception`, and its class cannot be imported.
        if not isinstance(error, _FAULTS) and type(error).__name__ != "PanicException":
            raise
        cause = str(error).partition("\n")[0]
        raise DataError(f"{file.name} cannot be read as an Excel workbook: {cause}") from None
