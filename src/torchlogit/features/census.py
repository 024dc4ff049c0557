"""What each column of a table holds, from every row on every rank.

A census adds up over blocks, so a column's kind never depends on the order of the rows or files, or
on where they were cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.features.field import Kind
from torchlogit.features.spelling import forms
from torchlogit.features.spelling.forms import Forms
from torchlogit.features.spelling.parsing import typed_days, typed_numbers
from torchlogit.features.spelling.plain import plain_numbers
from torchlogit.features.spelling.stacking import stacks
from torchlogit.features.tokens import WORD
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.table import Block, Table

_COUNTED_VALUES = 2**16  # of more, those with the lowest hashes are a fair sample
_FIRST_CELLS = 20  # show at once that most columns of measurements are not whole
_COUNTED_CHARACTERS = 100  # of a text, enough to tell a sentence from a name


class Counts(NamedTuple):
    """A column's different texts, in the order of their hashes (Bar-Yossef and others, 2002)."""

    hashes: np.ndarray = np.zeros(0, np.uint64)
    rows: np.ndarray = np.zeros(0, np.int64)
    words: np.ndarray = np.zeros(0, np.int64)
    total: int = 0  # rows, with those of the texts that were not kept

    @property
    def share(self) -> float:
        """Of the different texts, about how many were kept."""
        return 1.0 if len(self.hashes) < _COUNTED_VALUES else float(self.hashes[-1]) / 2**64

    def joined(self, other: "Counts") -> "Counts":
        if not (self.total and other.total):
            return self if self.total else other
        both = np.concatenate([self.hashes, other.hashes])
        hashes, first, codes = np.unique(both, return_index=True, return_inverse=True)
        rows = np.bincount(codes, np.concatenate([self.rows, other.rows])).astype(np.int64)
        words = np.concatenate([self.words, other.words])[first]
        kept = slice(_COUNTED_VALUES)
        return Counts(hashes[kept], rows[kept], words[kept], self.total + other.total)


class Wholes(NamedTuple):
    """Of a column of whole numbers."""

    low: float = np.inf
    high: float = -np.inf
    total: float = 0.0
    squares: float = 0.0

    def joined(self, other: "Wholes") -> "Wholes":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Wholes(low, high, self.total + other.total, self.squares + other.squares)


@dataclass(frozen=True)
class Census:
    forms: Forms = field(default_factory=dict)
    declared: frozenset[Kind] = frozenset()  # by the column's own type, where that settles it
    wholes: Wholes | None = Wholes()  # None if any cell is something else
    counts: Counts = Counts()  # plain numbers are left out of these, to save time

    @property
    def rows(self) -> int:
        """That are not missing."""
        return sum(form.rows for form in self.forms.values())

    def joined(self, other: "Census") -> "Census":
        return Census(
            forms.joined(self.forms, other.forms),
            self.declared | other.declared,
            self.wholes and other.wholes and self.wholes.joined(other.wholes),
            self.counts.joined(other.counts),
        )


def take_census(table: Table, columns: Sequence[str], *, as_text: bool = False) -> list[Census]:
    """One pass. `as_text` takes no short cut for numbers, and so counts their values too."""
    own = [Census() for _ in columns]
    survey = _survey_texts if as_text else _survey
    for number, block in enumerate(table.blocks() if columns else ()):
        found = dict(survey(block, columns, table.read))
        own = [
            earlier.joined(found[name]) if number else found[name]
            for earlier, name in zip(own, columns, strict=True)
        ]
    return [reduce(Census.joined, parts) for parts in zip(*table.ranks.gather(own), strict=True)]


def _survey(
    block: Block, columns: Sequence[str], read: ReadOptions
) -> Iterator[tuple[str, Census]]:
    written = []
    for column in columns:
        if (census := _survey_typed(block, column)) is not None:
            yield column, census
        else:
            written.append(column)
    others = []
    for column, plain in zip(written, plain_numbers(block, written), strict=True):
        if plain is None:
            others.append(column)
        else:
            traits = forms.POINTED_NUMBER if plain.has_point else forms.WHOLE_NUMBER
            yield column, _survey_numbers(block, column, plain.values, traits)
    yield from _survey_texts(block, others, read)


def _survey_typed(block: Block, column: str) -> Census | None:
    """None for a column of text."""
    cells = block.cells(column)
    dtype = cells.dtype
    if cells.null_count() == len(cells):
        return Census()
    if isinstance(dtype, pl.String):
        return None
    if isinstance(dtype, pl.Boolean | pl.Categorical | pl.Enum):
        return Census(declared=frozenset({"category"}))
    if isinstance(dtype, pl.List | pl.Array):
        if dtype.inner == pl.Null:
            return Census()
        numeric = dtype.inner.is_numeric() or dtype.inner == pl.Boolean
        return Census(declared=frozenset({"vector" if numeric else "tags"}))
    if (numbers := typed_numbers(cells)) is not None:
        # A typed number says nothing about how the file's other columns are written.
        return _survey_numbers(block, column, numbers, forms.WHOLE_NUMBER)
    if (days := typed_days(cells)) is not None:
        return Census(forms.form_of_values(block, column, days, forms.PLAIN_DATE), wholes=None)
    return None


def _survey_numbers(block: Block, column: str, values: np.ndarray, traits: forms.Traits) -> Census:
    return Census(forms.form_of_values(block, column, values, traits), wholes=_wholes(values))


def _wholes(values: np.ndarray) -> Wholes | None:
    if any(value % 1 > 0 for value in values[:_FIRST_CELLS].tolist()):
        return None
    there = values[np.isfinite(values)].astype(np.float64, copy=False)
    if not len(there):
        return Wholes()
    if (there != there.round()).any():
        return None
    return Wholes(there.min(), there.max(), there.sum(), np.einsum("i,i", there, there))


def _survey_texts(
    block: Block, columns: Sequence[str], read: ReadOptions
) -> Iterator[tuple[str, Census]]:
    for names, cells in stacks(block, columns):
        different = forms.distinct_cells(cells, len(names))
        found = forms.forms_of(block, names, forms.with_readings(different, read))
        for name, own, counts in zip(names, found, _counts(different, len(names)), strict=True):
            yield name, Census(own, wholes=None if own else Wholes(), counts=counts)


def _counts(different: pl.DataFrame, columns: int) -> Iterator[Counts]:
    text = pl.col("text")
    counted = (
        different.group_by("column", hash=text.hash())
        .agg(pl.col("rows").sum().cast(pl.Int64), text.first())
        .sort("column", "hash")
    )
    starts = np.searchsorted(counted["column"].to_numpy(), np.arange(columns + 1))
    totals = np.concatenate([[0], counted["rows"].to_numpy().cumsum()])[starts]
    within = np.arange(counted.height) - np.repeat(starts[:-1], np.diff(starts))
    counted = counted.filter(within < _COUNTED_VALUES)
    words = counted["text"].str.head(_COUNTED_CHARACTERS).str.count_matches(WORD)
    arrays = [each.to_numpy() for each in (counted["hash"], counted["rows"], words)]
    starts = np.searchsorted(counted["column"].to_numpy(), np.arange(columns + 1))
    for at in range(columns):
        hashes, rows, lengths = (array[starts[at] : starts[at + 1]] for array in arrays)
        yield Counts(hashes, rows, lengths, int(totals[at + 1] - totals[at]))
