"""A sheet of a workbook as a table."""

import datetime
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import fastexcel
import polars as pl

from torchlogit import limits
from torchlogit.errors import DataError, listing, quote, suggest
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources import header
from torchlogit.sources.cells import fold, unambiguous
from torchlogit.sources.data_file import UNPACKING_FAULTS, DataFile
from torchlogit.sources.frames import frame_table
from torchlogit.sources.stray_rows import without_stray_rows
from torchlogit.sources.table import Block, Table, unique_names

_AS_NUMBERS_ARE_SHOWN = (
    r"^-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?$"  # so 007 and 1.200 were typed as text
)
# A workbook keeps a time of day or a duration as a date in its first weeks.
_DAY_ZERO = datetime.datetime(1899, 12, 31)
_DURATION = r"^(1899-12-31|1900-0[12]-[0-9]{2}) [0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?$"
_EXTENT = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,8})"')
_EXTENT_BYTES = 4096  # it comes at the start of a sheet
_LETTERS = 26
_FAULTS = (*UNPACKING_FAULTS, UnicodeError, fastexcel.FastExcelError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class _Sheet:
    name: str
    texts: pl.DataFrame
    candidates: list[header.Candidate]

    @property
    def best(self) -> header.Candidate:
        return max(self.candidates, key=lambda each: (each.merit, -each.line))

    @property
    def merit(self) -> tuple[int, bool]:
        """A codebook has the columns' names too, but under rows of its own."""
        return self.best.wanted_names, header.row_above(self.best, self.candidates) is None


def read_workbook(
    file: DataFile, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> Table:
    """`wanted` names find the sheet and its header. With none, `optional` columns may be absent."""
    with _readable(file):
        _check_size(file)
        book = fastexcel.read_excel(file.path)
        sheet = _chosen_sheet(book, file.name, read, wanted)
        numbers = _load(book, sheet.name, "float")

    best, names = sheet.best, read.names
    has_header = read.header if names is None else best.wanted_names >= len(set(wanted)) > 0
    if has_header:
        header.refuse_rows_above(best, sheet.candidates, file.name)
        names = best.names()
    elif names is None:
        names = header.numbered_names(sheet.texts.width)
        read = replace(read, names=names)
    else:
        offered = header.name_lists(names, optional)
        names = next((each for each in offered if len(each) == sheet.texts.width), names)
    if len(names) != sheet.texts.width:
        raise DataError(
            f"{file.name} has {sheet.texts.width:,} columns, but read.names has {len(names):,}."
        )

    skip = best.line if has_header else sheet.candidates[0].line - 1
    pairs = zip(unique_names(names), sheet.texts[skip:], numbers[skip:], strict=True)
    frame = pl.DataFrame({name: _cells(texts, values) for name, texts, values in pairs})
    block = Block(frame, 0, file.name, range(skip + 1, skip + 1 + frame.height), "row")
    block = without_stray_rows(block, has_header=has_header, whole=True)
    return replace(frame_table(block, read, ranks), typed=False)


def _chosen_sheet(
    book: fastexcel.ExcelReader, source: str, read: ReadOptions, wanted: Sequence[str]
) -> _Sheet:
    """The one that `read.sheet` names, or else the only one that has the wanted columns."""
    names = book.sheet_names
    if read.sheet is not None:
        names = [name for name in names if fold(name) == fold(read.sheet)]
        if not names:
            hint = suggest(read.sheet, book.sheet_names)
            raise DataError(f"{source} has no sheet {quote(read.sheet)} (read.sheet). {hint}")
    sheets = [_sheet(book, name, read, wanted) for name in names]
    sheets = [sheet for sheet in sheets if sheet.candidates]
    if not sheets:
        raise DataError(f"{source} is empty.")
    most = max(sheet.merit for sheet in sheets)
    fitting = [sheet for sheet in sheets if sheet.merit == most]
    if len(fitting) > 1:
        raise DataError(
            f"{source} has the sheets {listing(sheet.name for sheet in fitting)}. "
            "Choose one with read.sheet."
        )
    return fitting[0]


def _sheet(
    book: fastexcel.ExcelReader, name: str, read: ReadOptions, wanted: Sequence[str]
) -> _Sheet:
    texts = _load(book, name, "string")
    rows = enumerate(texts.head(header.HEADER_LINES).iter_rows(), 1)
    records = [(line, [cell or "" for cell in row]) for line, row in rows]
    records = [(line, cells) for line, cells in records if not header.is_blank(cells)]
    return _Sheet(name, texts, header.candidates(records, wanted, read.case_sensitive))


def _load(book: fastexcel.ExcelReader, sheet: str, dtype: fastexcel.DType) -> pl.DataFrame:
    """Every cell from the sheet's first row, so that rows keep their numbers."""
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()


def _cells(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """Numbers if all are, or else text. A number's text is rounded, so it is written anew."""
    are_numbers = texts.str.contains(_AS_NUMBERS_ARE_SHOWN) & numbers.is_not_null()
    if (are_numbers | texts.is_null()).all():
        wholes = numbers.cast(pl.Int64, strict=False)
        return wholes if wholes.eq_missing(numbers).all() else numbers
    if (texts.str.contains(_DURATION) | texts.is_null()).all():
        return texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f") - _DAY_ZERO
    rounded = texts.cast(pl.Float64, strict=False) != numbers
    places = (are_numbers & (rounded | (numbers % 1 != 0))).arg_true()
    written = [unambiguous(number) for number in numbers.gather(places)]
    return texts.clone().scatter(places, written) if written else texts


def _check_size(file: DataFile) -> None:
    """A sheet is held whole, with every empty cell up to its furthest one."""
    if not zipfile.is_zipfile(file.path):
        return
    with zipfile.ZipFile(file.path) as archive:
        file.check_expansion(sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            with archive.open(member) as part:
                extent = _EXTENT.search(part.read(_EXTENT_BYTES))
            if extent and _column_number(extent[1]) * int(extent[2]) > limits.SHEET_CELLS:
                corner = (extent[1] + extent[2]).decode()
                raise DataError(
                    f"{file.name} has a sheet that reaches cell {corner}, "
                    f"over the limit of {limits.SHEET_CELLS:,} cells. Save the table as CSV."
                )


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = _LETTERS * number + letter - ord("A") + 1
    return number


@contextmanager
def _readable(file: DataFile) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{file.name} cannot be read as an Excel workbook: {cause}") from None
