"""The common case, quickly: columns whose every cell is a number that can be read in one way."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.data.columns.parsing.stacking import any_in_each, present, stacks
from torchlogit.data.sources.table import Block

_FIRST_ROWS = 50  # these alone tell most columns of words, and prove most decimal points
# A point that cannot mark thousands: three digits do not follow it, or 1 to 999 does not lead.
_DECIMAL_POINT = (
    r"[0-9]\.[0-9]{0,2}(?:$|[^0-9])|\.[0-9]{4}|\.[0-9]+[eE]|(?:^|[^0-9])0?\.[0-9]|[0-9]{4}\."
)
_MORE_THAN_DIGITS = r"^\s*(?:0[0-9]|\+)|[0-9][.eE]|\.[0-9]"


class Plain(NamedTuple):
    values: np.ndarray  # NaN where missing
    has_point: bool  # whether the cells show that the decimal mark is a point; else all are whole


def plain_numbers(block: Block, columns: Sequence[str]) -> list[Plain | None]:
    """For each column of text, its numbers. None for one that needs a closer look."""
    return block.derived_together(columns, _plain_numbers)


def _plain_numbers(block: Block, columns: list[str]) -> list[Plain | None]:
    numeric, pointed = columns, set[str]()
    if block.frame.height > _FIRST_ROWS:
        first_rows = block.slice(0, _FIRST_ROWS)
        numeric = [name for name, _ in _numbers(first_rows, columns)]
        pointed = _matching(first_rows, numeric, _DECIMAL_POINT)
    numbers = dict(_numbers(block, numeric))
    doubtful = _matching(block, [n for n in numbers if n not in pointed], _MORE_THAN_DIGITS)
    pointed |= _matching(block, list(doubtful), _DECIMAL_POINT)
    certain = numbers.keys() - (doubtful - pointed)
    return [Plain(numbers[name], name in pointed) if name in certain else None for name in columns]


def _numbers(block: Block, columns: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Those of the columns that hold only numbers such as 1234.5, and marks for missing ones."""
    for names, cells in stacks(block, columns):
        numbers = cells.cast(pl.Float64, strict=False)
        faulty = np.zeros(len(names), bool)
        if numbers.null_count() > cells.null_count():
            unread = (numbers.is_null() & cells.is_not_null()).arg_true()
            tidied = present(cells.gather(unread))
            retried = tidied.cast(pl.Float64, strict=False)
            numbers = numbers.scatter(unread, retried)
            words = unread.filter(retried.is_null() & tidied.is_not_null()).to_numpy()
            faulty[words // block.frame.height] = True
        # A leading zero before other digits may mark a code, and only a closer look can tell.
        faulty |= any_in_each(cells.str.starts_with("0") & (numbers >= 1), len(names))
        values = numbers.to_numpy().reshape(len(names), -1)
        yield from ((names[at], values[at]) for at in np.flatnonzero(~faulty).tolist())


def _matching(block: Block, columns: Sequence[str], pattern: str) -> set[str]:
    """Those of the columns in which some cell matches."""
    found: set[str] = set()
    for names, cells in stacks(block, columns):
        found.update(compress(names, any_in_each(cells.str.contains(pattern), len(names))))
    return found
