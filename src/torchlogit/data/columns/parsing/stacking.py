"""Many columns as one long one, so that a wide table costs no more calls than a narrow one."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from torchlogit.data.sources.cells import MISSING_NUMBER
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError, quote
from torchlogit.runtime.process import require_polars_threads

_STACKED_CELLS = 2**19  # enough that the cost of each call no longer matters
_NOT_TEXT = (pl.List, pl.Array, pl.Struct, pl.Object, pl.Binary, pl.Duration)


def as_text(block: Block, column: str) -> pl.Series:
    return _text(block, column).alias("cells")


def _text(block: Block, column: str) -> pl.Series:
    cells = block.stored[column]
    dtype = cells.dtype
    if isinstance(dtype, pl.String):
        return cells
    if isinstance(dtype, _NOT_TEXT):
        raise DataError(
            f"{block.source}, column {quote(column)} holds {dtype.base_type()} values. "
            "Turn it into plain columns, or list it in ignore."
        )
    return cells.cast(pl.String)


def present(cells: pl.Series) -> pl.Series:
    """Trimmed text, with null for the marks that stand for a missing number or date."""
    text = pl.col("cells").cast(pl.String).str.strip_chars()
    kept = pl.when(~text.str.to_lowercase().is_in(sorted(MISSING_NUMBER))).then(text)
    return cells.to_frame("cells").select(kept).to_series()


def groups(block: Block, columns: Sequence[str]) -> Iterator[Sequence[str]]:
    """As many of the columns at a time as are worth stacking."""
    step = max(1, _STACKED_CELLS // max(1, block.frame.height))
    return (columns[at : at + step] for at in range(0, len(columns), step))


def stacks(block: Block, columns: Sequence[str]) -> Iterator[tuple[Sequence[str], pl.Series]]:
    """Some of the columns at a time, with their texts end to end."""
    for names in groups(block, columns):
        require_polars_threads()
        parts = [_text(block, name) for name in names]
        stack = pl.concat(parts, rechunk=True) if len(parts) > 1 else parts[0]
        yield names, stack.alias("cells")


def any_in_each(flags: pl.Series, columns: int) -> np.ndarray:
    """For each column of a stack, whether any of its cells is flagged."""
    return np.any(flags.fill_null(False).to_numpy().reshape(columns, -1), axis=1)
