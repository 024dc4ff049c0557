"""Lines of a text file or a sheet that are not data: empty ones, the header again, a total."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from torchlogit.data.sources.cells import is_total
from torchlogit.data.sources.table import ROW_NAMES, UNNAMED, Block
from torchlogit.errors import DataWarning, count, warn

_FEWEST_SUMMED = 3  # rows; among fewer, a cell can equal the others' sum by chance
_SUM_ROUNDING = 1e-3  # relative: a total is often rounded, or summed before its cells were


def without_stray_rows(block: Block, *, has_header: bool, whole: bool) -> Block:
    """`whole` says that the block is the entire table, so that a total can be checked."""
    block = _without(block, _rows_where(block, lambda _: ""), "empty row")
    # In a lone column, a cell that equals the header may well be data.
    if has_header and block.frame.width > 1:
        block = _without(block, _rows_where(block, _heading), "repeated header")
    if has_header and block.index == 0 and _starts_with_dashes(block):
        block = _without(block, block.rows == 0, "row of dashes under the header")
    if whole and _ends_with_total(block):
        block = _without(block, block.rows == block.frame.height - 1, "row of totals")
    return block


def _heading(column: str) -> str:
    return "" if column.startswith(UNNAMED) or column == ROW_NAMES else column.strip()


def _rows_where(block: Block, expected: Callable[[str], str]) -> np.ndarray:
    """The rows in which each column's trimmed cell is as `expected` for that column."""
    rows = np.ones(block.frame.height, bool)
    for column in block.frame.columns:
        cells = block.cells(column)
        if cells.dtype == pl.Duration:  # which has no text
            cells = cells.to_physical()
        cells = cells.cast(pl.String).str.strip_chars(" \t\xa0\ufeff").fill_null("")
        rows &= (cells == expected(column)).to_numpy()
        if not rows.any():
            break
    return rows


def _starts_with_dashes(block: Block) -> bool:
    """As a rule under the header does, or a row of units where no column has one."""
    if block.frame.height < 2 or block.frame.width < 2:
        return False
    return all(cell is None or not str(cell).strip(" -=") for cell in block.frame.row(0))


def _ends_with_total(block: Block) -> bool:
    """Whether the last row calls itself a total, and holds the sum of some column."""
    if block.frame.height <= _FEWEST_SUMMED:
        return False
    if not any(isinstance(cell, str) and is_total(cell) for cell in block.frame.row(-1)):
        return False
    for cells in block.frame:
        numbers = cells.cast(pl.Float64, strict=False)
        above = numbers.head(-1)
        adds_several = (above != 0).sum() > 1
        if (
            adds_several
            and numbers[-1]
            and math.isclose(numbers[-1], above.sum(), rel_tol=_SUM_ROUNDING)
        ):
            return True
    return False


def _without(block: Block, stray: np.ndarray, noun: str) -> Block:
    if not stray.any():
        return block
    lines = np.asarray(block.numbers)[stray]
    warn(
        DataWarning,
        f"{block.source}: skipped {count(len(lines), noun)}, from {block.unit} {lines[0]}.",
    )
    return block.filter(~stray)
