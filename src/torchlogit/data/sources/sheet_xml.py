"""What calamine does not say of an .xlsx file: how far it reaches, and which formulas never ran."""

import re
import zipfile
from collections.abc import Iterable
from xml.etree import ElementTree

from torchlogit import limits
from torchlogit.data.sources.data_file import DataFile
from torchlogit.errors import DataError

_CELL = rb'<c r="([A-Z]{1,3})([0-9]{1,8})"'
_FILLED = re.compile(_CELL + rb"[^>/]*>\s*<(?!/c)")
# The empty result of a formula that did run is marked as a string.
_FORMULA = re.compile(
    _CELL + rb'(?![^>]*t="str")[^>]*>\s*<f[^>]*(?:/>|>[^<]*</f>)\s*(?:<v\s*/>|<v>([^<]*)</v>)?'
)
_NEVER_RAN = b'fullCalcOnLoad="1"'  # as XlsxWriter notes, which saves 0 for each formula
_EXTENT = re.compile(rb'<dimension ref="[A-Z0-9]+:([A-Z]{1,3})([0-9]{1,8})"')
_EXTENT_BYTES = 4096  # it comes at the start of a sheet
_LETTERS = 26
_BOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"


def check_size(file: DataFile) -> None:
    """A sheet is held whole, with every empty cell up to the furthest that has a value."""
    if not zipfile.is_zipfile(file.path):
        return
    with zipfile.ZipFile(file.path) as archive:
        file.check_expansion(sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            with archive.open(member) as part:
                stated = _EXTENT.findall(part.read(_EXTENT_BYTES))
            if _cells_up_to(stated) <= limits.SHEET_CELLS:
                continue
            # The stated extent takes in cells that only have a format.
            filled = (match.groups() for match in _FILLED.finditer(archive.read(member)))
            if _cells_up_to(filled) > limits.SHEET_CELLS:
                raise DataError(
                    f"{file.name} has a sheet that reaches cell {b''.join(stated[0]).decode()}, "
                    f"over the limit of {limits.SHEET_CELLS:,} cells. Save the table as CSV."
                )


def unsaved_formulas(file: DataFile, sheet: str) -> dict[int, list[int]]:
    """Return by column the rows whose formulas have no value, as a script leaves them. From 1."""
    if not zipfile.is_zipfile(file.path):
        return {}
    with zipfile.ZipFile(file.path) as archive:
        if (member := _member_of(archive, sheet)) is None:
            return {}
        text, never_ran = archive.read(member), _NEVER_RAN in archive.read(_BOOK)
    by_column: dict[int, dict[int, bytes]] = {}
    for letters, row, value in _FORMULA.findall(text) if b"<f" in text else ():
        by_column.setdefault(_column_number(letters), {})[int(row)] = value
    return {
        column: [*values]
        if never_ran and {*values.values()} == {b"0"}
        else [row for row, value in values.items() if not value]
        for column, values in by_column.items()
    }


def _member_of(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """Return the file that holds a sheet's XML, or None in any other format."""
    if not {_BOOK, _LINKS} <= {*archive.namelist()}:
        return None
    sheets, links = (ElementTree.fromstring(archive.read(name)) for name in (_BOOK, _LINKS))
    own = [each.attrib for each in sheets.iterfind(".//{*}sheet") if each.get("name") == sheet]
    ids = [value for each in own for key, value in each.items() if key.endswith("}id")]
    targets = tuple(each.get("Target", "").lstrip("/") for each in links if each.get("Id") in ids)
    return next((name for name in archive.namelist() if name.endswith(targets)), None)


def _cells_up_to(cells: Iterable[tuple[bytes, ...]]) -> int:
    columns, rows = set(), 0
    for letters, row in cells:
        columns.add(letters)
        rows = max(rows, int(row))
    return rows * max(map(_column_number, columns), default=0)


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = _LETTERS * number + letter - ord("A") + 1
    return number
