"""Tables for a terminal or a spreadsheet, in which a user's text stays text."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table

from torchlogit.errors import printable
from torchlogit.tools.report.model_wording import cell_text

MOST_ROWS = 200  # of any table; more would scroll everything else away
# Characters of a user's text that are shown in each place.
_CELL_WIDTH = 120
_LINE_WIDTH = 1000
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"  # how a cell that a spreadsheet would run begins
_SIGNED_NUMBER = r"^\s*[+-]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*$"
_CONTROL_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"  # which a terminal would obey


def line(text: str) -> None:
    print("\n".join(printable(part, _LINE_WIDTH) for part in text.split("\n")))


def show(
    heading: Sequence[str], rows: Iterable[Sequence[object]], *, left: int, stderr: bool = False
) -> None:
    """The first `left` columns hold text, and the rest numbers."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, name in enumerate(heading):
        table.add_column(
            printable(name, _CELL_WIDTH),
            justify="left" if place < left else "right",
            overflow="fold",
        )
    for row in rows[:MOST_ROWS]:
        table.add_row(*(printable(cell, _CELL_WIDTH) for cell in row))
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a log has no right margin
        console.width = _LINE_WIDTH
    console.print()
    console.print(table)
    if len(rows) > MOST_ROWS:
        console.print(f"... and {len(rows) - MOST_ROWS:,} more")
    if stderr:
        console.print()


def show_frame(table: pl.DataFrame, *, left: int, stderr: bool = False) -> None:
    rows = ([*map(cell_text, row)] for row in table.iter_rows())
    show(table.columns, rows, left=left, stderr=stderr)


def write_table(table: pl.DataFrame, file: BinaryIO) -> None:
    columns = {}
    for cells in table:
        columns[cells.name] = inert(cells) if cells.dtype == pl.String else cells
    file.write(pl.DataFrame(columns).write_csv().encode())


def inert(cells: pl.Series) -> pl.Series:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    runs = cells.str.contains(_FORMULA) & ~cells.str.contains(_SIGNED_NUMBER)
    cells = ("'" + cells).zip_with(runs.fill_null(False), cells)
    return cells.str.replace_all(_CONTROL_CHARACTER, "\N{REPLACEMENT CHARACTER}")
